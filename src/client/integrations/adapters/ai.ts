/** `cordon/ai`: tools for the Vercel AI SDK. */
import { jsonSchema, type Tool, tool } from 'ai';
import { SessionHandle } from '../agent-session.ts';
import { openToolbox, type ToolboxOptions } from '../toolbox.ts';
import type { ModelTool, Reply } from '../tools/tool.ts';

export type { Reply, ToolboxOptions as Options };

export interface CordonTools extends SessionHandle {
  readonly tools: Record<string, Tool<unknown, Reply>>;
}

const toAiTool = (modelTool: ModelTool): Tool<unknown, Reply> =>
  tool({
    description: modelTool.description,
    inputSchema: jsonSchema(modelTool.arguments),
    execute: (args, { abortSignal }) => modelTool.call(args, { signal: abortSignal }),
    toModelOutput({ output: { text, images = [], failed } }) {
      if (images.length === 0) return { type: failed ? 'error-text' : 'text', value: text };
      const files = images.map(({ mimeType, data }) => ({
        type: 'file' as const,
        mediaType: mimeType,
        data: { type: 'data' as const, data },
      }));
      const value = [{ type: 'text' as const, text }, ...files];
      return { type: 'content', value };
    },
  });

/** Opens a sandbox, and returns AI SDK tools that execute in it. */
export async function cordonTools(options: ToolboxOptions = {}): Promise<CordonTools> {
  const { session, tools } = await openToolbox(options);
  return Object.assign(new SessionHandle(session), {
    tools: Object.fromEntries(tools.map((modelTool) => [modelTool.name, toAiTool(modelTool)])),
  });
}
