import { z } from 'zod';
import type { ToolInfo } from '../../../common/protocol/access.ts';
import type { RunResult } from '../../../common/protocol/results.ts';
import type { Json } from '../../../common/protocol/wire.ts';
import type { InSandbox, RunOptions } from '../../options.ts';
import type { AgentSession } from '../agent-session.ts';
import { abbreviateChanges, truncateMiddle, MAX_DENIALS, renderResult } from '../render.ts';
import { defineTool, MAX_IMAGE_BYTES, type ModelTool, type Reply } from './tool.ts';

export const denialSchema = z.object({ kind: z.string(), target: z.string(), rule: z.string(), hint: z.string() });

export const changeSummarySchema = z
  .object({ added: z.array(z.string()), modified: z.array(z.string()), deleted: z.array(z.string()), omitted: z.int() })
  .describe('Untrusted. The changed paths, and the number that are not listed');

export const jobOutputSchema = z.object({
  runId: z.string(),
  outcome: z.string().describe('exited, signaled, threw, cancelled, wallTime, cpuTime or memory'),
  exitCode: z.int().nullable(),
  signal: z.string().nullable(),
  stdout: z.string().describe('Untrusted'),
  stderr: z.string().describe('Untrusted'),
  value: z.unknown().describe('Untrusted. For code, the value of its last expression'),
  error: z.string().nullable(),
  truncated: z.boolean(),
  denials: z.array(denialSchema).describe("The operations that the sandbox's policy blocked"),
  notices: z.array(z.string()),
  changes: changeSummarySchema.optional(),
});

type JobReply = Reply<z.output<typeof jobOutputSchema>>;

export const commandSchema = z.string().describe('A bash command line');
export const cwdSchema = z.string().optional().describe('The working directory, relative to the workspace');
const timeoutSchema = z.number().min(0.001).optional().describe("In seconds. Default and maximum: the policy's limit");
const stdinSchema = z.string().optional().describe('The standard input of the command');

/** Converts `result` to a reply. Like `text`, the fields of `data` are truncated according to `maxLength`. */
export function createJobReply(session: AgentSession, result: RunResult, source: string): JobReply {
  const { runId, outcome, exitCode, signal, stdout, stderr, value, error, denials, notices = [], images = [] } = result;
  const maxFieldLength = session.options.maxLength / 2;
  const json = JSON.stringify(value);
  let remainingImageLength = (MAX_IMAGE_BYTES * 4) / 3;
  const includedImages = images.filter(({ data }) => (remainingImageLength -= data.length) >= 0);
  const allNotices =
    includedImages.length < images.length ? [...notices, 'Images over the 5 MB total limit are omitted.'] : notices;
  return {
    text: renderResult({ ...result, notices: allNotices }, { source, maxLength: session.options.maxLength }),
    data: {
      ...{ runId, outcome, exitCode, signal },
      stdout: truncateMiddle(stdout, maxFieldLength),
      stderr: truncateMiddle(stderr, maxFieldLength),
      value: json.length > maxFieldLength ? truncateMiddle(json, maxFieldLength) : value,
      error: error && truncateMiddle(`${error.name}: ${error.message}`, maxFieldLength),
      truncated: result.truncated || Math.max(stdout.length, stderr.length, json.length) > maxFieldLength,
      denials: denials.slice(0, MAX_DENIALS),
      notices: allNotices,
      ...(result.changes && { changes: abbreviateChanges(result.changes) }),
    },
    images: includedImages,
    failed: outcome !== 'exited' || Boolean(exitCode),
  };
}

export function createJobTools(session: AgentSession): ModelTool[] {
  const { task, workspace } = session.options;
  const commonFields = { sideEffects: 'destructive', runsJob: true, output: jobOutputSchema } as const;
  const runJob = async (options: InSandbox<RunOptions>, source: string, timeoutSeconds = 0): Promise<JobReply> =>
    createJobReply(session, await session.runWithTimeout({ ...options, task }, timeoutSeconds * 1000), source);
  return [
    defineTool({
      ...commonFields,
      name: 'run_command',
      description:
        `Runs a bash command in a sandbox, starting in ${workspace ?? 'a scratch directory'}. Files persist between calls; ` +
        '`cd` and `export` do not. A policy that you cannot change limits its files and network, and the result ' +
        'reports what was blocked. For a server or a watcher, use start_process.',
      input: { command: commandSchema, cwd: cwdSchema, stdin: stdinSchema, timeout: timeoutSchema },
      call: ({ command: shell, cwd, stdin, timeout }, context) =>
        runJob({ shell, cwd, stdin, ...context }, shell, timeout),
    }),
    defineTool({
      ...commonFields,
      name: 'run_code',
      description:
        'Evaluates code in the sandbox, and returns its output and the value of its last expression. Variables persist ' +
        'between calls, top-level await works, and open matplotlib figures are returned as images.',
      input: {
        code: z.string(),
        runtime: z
          .enum(['isolate', 'node', 'python'])
          .default('isolate')
          .describe('isolate: JavaScript or TypeScript with no files or modules. node: the same, with both. python'),
        timeout: timeoutSchema,
      },
      call: ({ code, runtime, timeout }, context) => runJob({ code, runtime, ...context }, `${runtime} code`, timeout),
    }),
  ];
}

/** A declared tool runs in its own sandbox under its own policy. The daemon validates its arguments. */
export function createDeclaredTool(session: AgentSession, info: ToolInfo): ModelTool {
  const { task, workspace } = session.options;
  return {
    ...info,
    runsJob: true,
    output: jobOutputSchema,
    async call(args, context, onWait) {
      const onApproval = (reasons: readonly string[]): void =>
        onWait?.(`waiting for an approver, because ${reasons.join(', and ')}`);
      const callbacks = onWait && { onApproval, onStart: () => onWait(undefined) };
      const options = { workspace, task, ...context, ...callbacks };
      return createJobReply(session, await session.cordon.callTool(info.name, args as Json, options), info.name);
    },
  };
}
