import { AgentSession, type AgentSessionOptions } from './agent-session.ts';
import { createInvalidRequestError } from './edit.ts';
import { sanitizeData } from './render.ts';
import { createChangeTools } from './tools/changes.ts';
import { createCheckpointTools } from './tools/checkpoints.ts';
import { createFileTools } from './tools/files.ts';
import { createForkTools } from './tools/forks.ts';
import { createHistoryTools } from './tools/history.ts';
import { createDeclaredTool, createJobTools } from './tools/jobs.ts';
import { createProcessTools } from './tools/processes.ts';
import type { ModelTool, Reply } from './tools/tool.ts';

export interface ToolboxOptions extends AgentSessionOptions {
  /** With `writes: 'staged'`, lets the model apply its own changes. Default: only the operator can. */
  allowApply?: boolean;
  /** Offers the daemon's declared tools and nothing else, so no sandbox is opened. */
  declaredOnly?: boolean;
}

async function createTools(session: AgentSession, options: ToolboxOptions): Promise<ModelTool[]> {
  const { writes, allowApply = false, declaredOnly } = options;
  const { workspace } = session.options;
  const isStaged = writes === 'staged';
  const builtInTools: ModelTool[] = [];
  if (!declaredOnly) {
    builtInTools.push(...createJobTools(session), ...createProcessTools(session), ...createFileTools(session));
    if (isStaged) builtInTools.push(...createChangeTools(session, allowApply), ...createForkTools(session));
    // Only the Linux backends record a history. An undo writes to the host, so it would bypass a stage.
    if (workspace && process.platform === 'linux')
      builtInTools.push(...createCheckpointTools(session), ...(isStaged ? [] : createHistoryTools(session, workspace)));
  }
  // A declared tool runs in its own sandbox, so its writes would bypass the stage.
  const declaredTools = (await session.cordon.tools()).filter(
    ({ sideEffects }) => !isStaged || allowApply || sideEffects === 'none',
  );
  for (const { name } of declaredTools)
    if (builtInTools.some((tool) => tool.name === name))
      throw createInvalidRequestError(`The declared tool "${name}" has the name of a built-in tool. Rename it.`);
  if (declaredOnly && declaredTools.length === 0)
    throw createInvalidRequestError('The daemon declares no tool that this principal may call.');
  return [...builtInTools, ...declaredTools.map((info) => createDeclaredTool(session, info))];
}

/** Some MCP hosts pass `data` to the model instead of `text`. */
const sanitizeReply = (reply: Reply): Reply => ({ ...reply, data: sanitizeData(reply.data) });

/** Opens a session, and returns the framework-independent tools to offer to a model. */
export async function openToolbox(options: ToolboxOptions): Promise<{ session: AgentSession; tools: ModelTool[] }> {
  if (options.allowApply && options.writes !== 'staged')
    throw createInvalidRequestError('allowApply (--allow-apply) requires staged writes (--staged).');
  const session = await AgentSession.open(options, !options.declaredOnly);
  try {
    const tools = (await createTools(session, options)).map<ModelTool>((tool) => ({
      ...tool,
      call: (...args) =>
        session.catchRefusal(
          async () => sanitizeReply(await tool.call(...args)),
          (text) => ({ text, failed: true }),
        ),
    }));
    return { session, tools };
  } catch (error) {
    await session.close();
    throw error;
  }
}
