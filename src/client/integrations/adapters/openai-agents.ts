/** `cordon/openai-agents`: the shell and the editor of the OpenAI Agents SDK. */
import type { ApplyPatchResult, Editor, Shell, ShellAction, ShellOutputResult, Tool } from '@openai/agents';
import { applyDiff, applyPatchTool, shellTool } from '@openai/agents';
import { getErrorMessage, Refusal } from '../../../common/protocol/refusal.ts';
import type { RunResult } from '../../../common/protocol/results.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import { AgentSession, type AgentSessionOptions, SessionHandle } from '../agent-session.ts';
import { createInvalidRequestError, readUtf8, rewriteFile } from '../edit.ts';
import { MIN_RENDER_LENGTH, renderResult } from '../render.ts';

export type { AgentSessionOptions as Options };

export interface CordonTools extends SessionHandle {
  /** `shellTool` and `applyPatchTool`. For options such as `needsApproval`, create them from `shell` and `editor`. */
  readonly tools: Tool[];
  readonly shell: Shell;
  readonly editor: Editor;
}

function createShell(session: AgentSession): Shell {
  const { task, maxLength: sessionMaxLength } = session.options;
  const runCommand = (shell: string, { timeoutMs, maxOutputLength }: ShellAction): Promise<ShellOutputResult> =>
    session.catchRefusal<ShellOutputResult>(
      async () => {
        const result = await session.runWithTimeout({ shell, task }, timeoutMs);
        const maxLength = Math.max(MIN_RENDER_LENGTH, Math.min(sessionMaxLength, maxOutputLength ?? Infinity));
        return {
          stdout: renderResult(result, { source: shell, maxLength }),
          stderr: '',
          outcome: result.outcome === 'wallTime' ? { type: 'timeout' } : { type: 'exit', exitCode: result.exitCode },
        };
      },
      (stderr) => ({ stdout: '', stderr, outcome: { type: 'exit', exitCode: null } }),
    );
  return {
    async run(action) {
      const output = [];
      for (const command of action.commands) output.push(await runCommand(command, action));
      // The API requires the model's `maxOutputLength` to be echoed.
      return { output, maxOutputLength: action.maxOutputLength };
    },
  };
}

function applyPatch(text: string, diff: string, mode?: 'create'): string {
  try {
    return applyDiff(text, diff, mode);
  } catch (error) {
    throw createInvalidRequestError(`The patch does not apply: ${getErrorMessage(error)}`);
  }
}

/** Creates the empty file $1. `set -C` opens with O_EXCL, but accepts an existing FIFO or device, hence the test. */
const CREATE_EXCLUSIVE_SCRIPT = `
  if [ -e "$1" ] || [ -L "$1" ]; then echo 'File already exists.' >&2; exit 1; fi
  mkdir -p -- "$(dirname -- "$1")" && set -C && : > "$1"`;

function createEditor(session: AgentSession): Editor {
  const runEdit = (operation: () => Promise<void>): Promise<ApplyPatchResult> =>
    session.catchRefusal<ApplyPatchResult>(
      () => operation().then(() => ({ status: 'completed' })),
      (output) => ({ status: 'failed', output }),
    );
  const runScript = (script: string, ...args: string[]): Promise<RunResult> =>
    session.withSandbox((sandbox) =>
      sandbox.run({ argv: ['sh', '-c', script, 'sh', ...args], task: session.options.task }),
    );

  async function createFile(path: string, diff: string): Promise<void> {
    const content = applyPatch('', diff, 'create');
    const { exitCode, outcome, stderr, denials } = await runScript(CREATE_EXCLUSIVE_SCRIPT, path);
    if (exitCode !== 0) {
      const reason = [stderr.trim() || outcome, ...denials.map(({ hint }) => hint)].join('\n');
      const code = denials.length > 0 ? 'FORBIDDEN' : 'INVALID_REQUEST';
      throw new Refusal(code, `Cannot create ${quoteText(path)}: ${reason}`);
    }
    await session.withSandbox(async ({ files }) => {
      try {
        await files.write(path, content);
      } catch (error) {
        // The empty file would make a retry fail. A guard may have removed it already.
        await Promise.allSettled([files.remove(path)]);
        throw error;
      }
    });
  }

  /** As in the SDK's editors, this replaces a file at `destination`, and removes `source` only after that write. */
  async function moveFile(source: string, destination: string, diff: string): Promise<void> {
    await session.withSandbox(async ({ files }) => {
      const content = applyPatch(await readUtf8(files, source), diff);
      const { type, mode } = await files.stat(source);
      await files.write(destination, content, { mode: type === 'file' ? mode & 0o777 : undefined });
    });
    // Two different paths can name one file.
    const { exitCode, outcome } = await runScript('[ "$1" -ef "$2" ]', source, destination);
    if (exitCode === 1) await session.withSandbox(({ files }) => files.remove(source));
    else if (exitCode !== 0)
      throw createInvalidRequestError(
        `Wrote ${quoteText(destination)}, but did not remove ${quoteText(source)}: ${outcome}.`,
      );
  }

  const deleteFile = (path: string): Promise<void> =>
    session.withSandbox(async ({ files }) => {
      if ((await files.stat(path)).type === 'directory')
        throw createInvalidRequestError(`${quoteText(path)} is a directory.`);
      await files.remove(path);
    });

  return {
    createFile: ({ path, diff }) => runEdit(() => session.withEditLock(() => createFile(path, diff))),
    updateFile: ({ path, diff, moveTo }) =>
      runEdit(() =>
        moveTo && moveTo !== path
          ? session.withEditLock(() => moveFile(path, moveTo, diff))
          : rewriteFile(session, path, (text) => applyPatch(text, diff)),
      ),
    deleteFile: ({ path }) => runEdit(() => session.withEditLock(() => deleteFile(path))),
  };
}

/** Opens a sandbox, and returns Agents SDK tools that execute in it. */
export async function cordonTools(options: AgentSessionOptions = {}): Promise<CordonTools> {
  const session = await AgentSession.open(options);
  const [shell, editor] = [createShell(session), createEditor(session)];
  const tools = [shellTool({ shell }), applyPatchTool({ editor })];
  return Object.assign(new SessionHandle(session), { shell, editor, tools });
}
