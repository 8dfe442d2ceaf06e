/** `cordon/deepagents`: a sandbox backend for LangChain's deepagents. */
import { AsyncLocalStorage } from 'node:async_hooks';
import type * as DeepAgents from 'deepagents';
import { BaseSandbox, type ExecuteResponse, type FileOperationError } from 'deepagents';
import { Refusal } from '../../../common/protocol/refusal.ts';
import type { RunResult } from '../../../common/protocol/results.ts';
import { assertWellFormed } from '../../chunks.ts';
import { AgentSession, type AgentSessionOptions, SessionHandle } from '../agent-session.ts';
import { createInvalidRequestError, ReplacementError, replaceText } from '../edit.ts';
import { renderResult } from '../render.ts';

type Middleware = NonNullable<DeepAgents.CreateDeepAgentParams['middleware']>[number];

interface Backend extends Required<DeepAgents.SandboxBackendProtocolV2> {
  /** For `createDeepAgent({ middleware })`. Marks a command's output as untrusted in the tool message, and adds denials. */
  readonly middleware: Middleware;
}

export type { AgentSessionOptions as Options };
export type CordonBackend = SessionHandle & Backend;

/** deepagents offloads long results and old messages to these top-level directories, which no job can write. */
const OFFLOAD_PATH = /^\/(?:large_tool_results|conversation_history)(?:\/|$)/;

/** Matches a quoted word, which is kept, or a redirection that discards the errors of anything but a feature probe. */
const STDERR_REDIRECTION = /('[^']*'|\\')| 2>\/dev\/null(?!; then)/g;
/** Diagnostics of grep and find that do not mean that a result is missing. */
const BENIGN_DIAGNOSTIC = /binary file matches$|file system loop detected|too many levels of symbolic links$/i;

/**
 * One file operation. BaseSandbox runs a command and parses its output, but ignores timeouts, errors and truncation, so
 * this class records them.
 */
class FileOperation extends BaseSandbox {
  readonly id = 'file-operation';
  /** Whether the command's output exceeded `limits.output`. */
  isTruncated = false;
  /** The command's diagnostics, such as an unreadable directory. */
  errors: string[] = [];
  output = '';
  readonly #session: AgentSession;

  constructor(session: AgentSession) {
    super();
    this.#session = session;
  }

  async execute(command: string): Promise<ExecuteResponse> {
    const { task } = this.#session.options;
    const shell = command.replace(STDERR_REDIRECTION, '$1');
    const result = await this.#session.withSandbox((sandbox) => sandbox.run({ shell, task }));
    const { stdout, stderr, outcome, exitCode, truncated } = result;
    if (outcome !== 'exited')
      throw createInvalidRequestError(`The operation did not finish: ${describeTermination(result)}`);
    this.isTruncated = truncated;
    this.errors = stderr.split('\n').filter((line) => line !== '' && !BENIGN_DIAGNOSTIC.test(line));
    if (exitCode !== 0) throw createInvalidRequestError(`The operation failed with exit code ${exitCode}: ${stderr}`);
    // A partial last line would parse as an incorrect path or match.
    this.output = truncated ? stdout.slice(0, stdout.lastIndexOf('\n') + 1) : stdout;
    return { output: this.output, exitCode, truncated };
  }

  get isIncomplete(): boolean {
    return this.isTruncated || this.errors.length > 0;
  }

  /** `uploadFiles` and `downloadFiles` throw a refusal, because BaseSandbox drops the reason of a returned error. */
  async uploadFiles(files: [string, Uint8Array][]): Promise<DeepAgents.FileUploadResponse[]> {
    for (const [path, bytes] of files) await this.#session.writeFile(path, bytes);
    return files.map(([path]) => ({ path, error: null }));
  }

  downloadFiles(paths: string[]): Promise<DeepAgents.FileDownloadResponse[]> {
    return Promise.all(paths.map(async (path) => ({ path, content: await this.#session.readFile(path), error: null })));
  }
}

type PathCallback<T> = (operation: FileOperation, resolvedPath: string) => Promise<T>;

const ERROR_CODES: Partial<Record<Refusal['code'], FileOperationError>> = {
  INVALID_REQUEST: 'invalid_path',
  FORBIDDEN: 'permission_denied',
};

/** BaseSandbox adds this to the result of a write, to indicate that the files are not stored in the agent's state. */
const EXTERNAL_STORAGE_FIELDS = { filesUpdate: null };

const isNotFound = ({ details }: Refusal): boolean => details.errno === 'ENOENT' || details.errno === 'ENOTDIR';
const isNotRegularFile = ({ code, message }: Refusal): boolean =>
  code === 'INVALID_REQUEST' && message.endsWith('is not a regular file.');

/** Returns `text` for a refusal with no deepagents code, such as TOO_LARGE or BUSY. deepagents prints it verbatim. */
function toFileOperationError(text: string, refusal: Refusal): FileOperationError {
  if (isNotFound(refusal)) return 'file_not_found';
  if (isNotRegularFile(refusal)) return 'is_directory';
  return ERROR_CODES[refusal.code] ?? (text as FileOperationError);
}

/** Returns BaseSandbox's result for a refused operation on `path`, or false if it has no equivalent. */
type RefusalTranslator<T = never> = (refusal: Refusal, path: string, text: string) => T | { error: string } | false;

const isMissingFile = (refusal: Refusal): boolean => isNotFound(refusal) || isNotRegularFile(refusal);

const translateReadRefusal: RefusalTranslator = (refusal, path) =>
  isMissingFile(refusal) && { error: `File '${path}' not found` };

const translateWriteRefusal: RefusalTranslator = (refusal, path, text) => {
  const code = toFileOperationError(text, refusal);
  return { error: `Failed to write to ${path}: ${code}${code === text ? '' : `\n${text}`}` };
};

const translateEditRefusal: RefusalTranslator = (refusal, path) => {
  const messages = {
    empty: 'oldString must not be empty unless the file is empty',
    absent: `String not found in file '${path}'`,
    ambiguous: `Multiple occurrences found in '${path}'. Use replaceAll=true to replace all.`,
  };
  if (refusal instanceof ReplacementError) return { error: messages[refusal.reason] };
  return isMissingFile(refusal) && { error: `Error: File '${path}' not found` };
};

const translateDeleteRefusal: RefusalTranslator = (refusal, path, text) => ({
  error: isNotFound(refusal) ? `Error: '${path}' not found` : `Error deleting file '${path}': ${text}`,
});

function describeTermination({ outcome, signal, usage }: RunResult): string {
  return outcome === 'wallTime'
    ? `Command timed out after ${(usage.wallTime / 1000).toFixed(1)} seconds.`
    : `Command was terminated (${outcome === 'signaled' ? signal : outcome}).`;
}

/** Formats `result` like deepagents' LangSmithSandbox, and a timeout like its LocalShellBackend. */
function toExecuteResponse(result: RunResult): ExecuteResponse {
  const { stdout, stderr, outcome, exitCode, truncated } = result;
  const outputs = [stdout, stderr, outcome === 'exited' ? '' : `Error: ${describeTermination(result)}`];
  const output = outputs.filter(Boolean).join('\n');
  return { output, exitCode: outcome === 'wallTime' ? 124 : (exitCode ?? 1), truncated };
}

function createBackend(session: AgentSession): Backend {
  const { task, maxLength, workspace = '.' } = session.options;
  /** Carries the rendered result from `execute` to the middleware around the same tool call. */
  const toolCallStorage = new AsyncLocalStorage<{ message?: string }>();
  /** Redirects offloaded files to the scratch directory, whose path depends on the backend. */
  const resolvePath = async (path: string): Promise<string> =>
    OFFLOAD_PATH.test(path)
      ? `${(await new FileOperation(session).execute('printf %s "${TMPDIR:-/tmp}"')).output}${path}`
      : path;
  const runOperation = <T>(path: string, translateRefusal: RefusalTranslator<NoInfer<T>>, callback: PathCallback<T>) =>
    session.catchRefusal<T | { error: string }>(
      async () => callback(new FileOperation(session), await resolvePath(path)),
      (error, refusal) => translateRefusal(refusal, path, error) || { error },
    );
  /** "/" means the workspace. `files.stat` reports a hidden path, which appears empty or missing to a command. */
  const runSearch = <T>(path: string | null | undefined, emptyResult: NoInfer<T>, callback: PathCallback<T>) =>
    runOperation<T>(
      !path || path === '/' ? workspace : path,
      (refusal) => isNotFound(refusal) && emptyResult,
      async (operation, resolvedPath) => {
        await session.withSandbox(({ files }) => files.stat(resolvedPath));
        return callback(operation, resolvedPath);
      },
    );
  const uploadFile = ([path, bytes]: [string, Uint8Array]) =>
    session.catchRefusal<DeepAgents.FileUploadResponse>(
      async () => {
        await session.writeFile(await resolvePath(path), bytes);
        return { path, error: null };
      },
      (text, refusal) => ({ path, error: toFileOperationError(text, refusal) }),
    );
  const downloadFile = (path: string) =>
    session.catchRefusal<DeepAgents.FileDownloadResponse>(
      async () => ({ path, content: await session.readFile(await resolvePath(path)), error: null }),
      (text, refusal) => ({ path, content: null, error: toFileOperationError(text, refusal) }),
    );

  return {
    id: session.sandbox.id,
    supportsGrepIgnoreCase: true,
    middleware: {
      name: 'CordonMiddleware',
      async wrapToolCall(request, handler) {
        if (request.toolCall.name !== 'execute') return handler(request);
        const context: { message?: string } = {};
        const response = await toolCallStorage.run(context, () => handler(request));
        if (context.message !== undefined && 'content' in response) response.content = context.message;
        return response;
      },
    },
    execute: (shell) =>
      session.catchRefusal<ExecuteResponse>(
        async () => {
          const result = await session.withSandbox((sandbox) => sandbox.run({ shell, task }));
          const context = toolCallStorage.getStore();
          if (context) context.message = renderResult(result, { source: shell, maxLength });
          return toExecuteResponse(result);
        },
        (text) => ({ output: `Error executing command: ${text}`, exitCode: 1, truncated: false }),
      ),
    ls: (path) =>
      runSearch(path, { files: [] }, async (operation, resolvedPath) => {
        const result = await operation.ls(resolvedPath);
        // LsResult has no `truncated`.
        if (operation.isTruncated) throw new Refusal('TOO_LARGE', 'The listing exceeds limits.output. Use glob.');
        if (operation.isIncomplete && operation.output === '')
          throw createInvalidRequestError(operation.errors.join('\n'));
        return result;
      }),
    glob: (pattern, path) =>
      runSearch(path, { files: [], truncated: false }, async (operation, resolvedPath) => {
        const result = await operation.glob(pattern, resolvedPath);
        return operation.isIncomplete ? { ...result, truncated: true } : result;
      }),
    grep: (pattern, path, ...grepOptions) =>
      runSearch(path, { matches: [] }, async (operation, resolvedPath) => {
        const result = await operation.grep(pattern, resolvedPath, ...grepOptions);
        // BaseSandbox drops a match whose path contains a colon.
        const hasUnparsedLine = operation.output.split('\n').some((line) => line !== '' && !/^[^:]*:\d+:/.test(line));
        return operation.isIncomplete || hasUnparsedLine ? { ...result, truncated: true } : result;
      }),
    read: (path, ...pageOptions) =>
      runOperation(path, translateReadRefusal, async (operation, resolvedPath) => {
        await session.withSandbox(({ files }) => files.read(resolvedPath, { length: 0 }));
        const result = await operation.read(resolvedPath, ...pageOptions);
        if (operation.isTruncated) throw new Refusal('TOO_LARGE', 'The page exceeds limits.output. Lower `limit`.');
        return result;
      }),
    readRaw: (path) =>
      runOperation(path, translateReadRefusal, (operation, resolvedPath) => operation.readRaw(resolvedPath)),
    write: (path, content) =>
      runOperation(path, translateWriteRefusal, (operation, resolvedPath) => {
        // BaseSandbox encodes `content` itself.
        assertWellFormed(content, 'content');
        return operation.write(resolvedPath, content);
      }),
    edit: (path, oldText, newText, replacesAll) =>
      runOperation<DeepAgents.EditResult>(path, translateEditRefusal, async (_, resolvedPath) => {
        const matchCount = await replaceText(session, resolvedPath, { oldText, newText, all: replacesAll });
        return { path, ...EXTERNAL_STORAGE_FIELDS, occurrences: oldText === '' && newText === '' ? 0 : matchCount };
      }),
    delete: (path) =>
      runOperation<DeepAgents.DeleteResult>(path, translateDeleteRefusal, async (_, resolvedPath) => {
        await session.withSandbox(({ files }) => files.remove(resolvedPath, { recursive: true }));
        return { path, ...EXTERNAL_STORAGE_FIELDS };
      }),
    uploadFiles: (files) => Promise.all(files.map(uploadFile)),
    downloadFiles: (paths) => Promise.all(paths.map(downloadFile)),
  };
}

/** Opens a sandbox, as the `backend` of `createDeepAgent`. */
export async function cordonBackend(options: AgentSessionOptions = {}): Promise<CordonBackend> {
  const session = await AgentSession.open(options);
  return Object.assign(new SessionHandle(session), createBackend(session));
}
