import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { Refusal } from '../../../common/protocol/refusal.ts';
import type { BackgroundProcess } from '../../process.ts';
import type { AgentSession } from '../agent-session.ts';
import { createInvalidRequestError } from '../edit.ts';
import { truncateMiddle, renderSections } from '../render.ts';
import { commandSchema, cwdSchema, jobOutputSchema, createJobReply } from './jobs.ts';
import { defineTool, type ModelTool, type Reply } from './tool.ts';

const outputSchema = jobOutputSchema.partial().extend({ process: z.string(), running: z.boolean() });
const idSchema = z.string().describe('The id that start_process returned');
const waitSchema = z.number().min(0).max(300).default(1).describe('Seconds to wait for output or process exit');
const endSchema = z.boolean().optional().describe('Closes standard input after the write');

type ProcessReply = Reply<z.output<typeof outputSchema>>;

/** The delay between SIGTERM and SIGKILL. */
const KILL_GRACE_PERIOD = '2s';
/** The timeout for a process to read the text of one `write_process` call. */
const STDIN_TIMEOUT_MS = 10_000;

async function writeStdin(handle: BackgroundProcess, text: string, closesStdin = false): Promise<void> {
  const pendingWrite = handle.write(text).then(async (isOpen) => {
    if (!isOpen) throw createInvalidRequestError(`The standard input of process ${handle.id} is closed.`);
    if (closesStdin) await handle.end();
    return true;
  });
  if (await Promise.race([pendingWrite, sleep(STDIN_TIMEOUT_MS, false, { ref: false })])) return;
  const cause = `Process ${handle.id} did not read all of "text" within ${STDIN_TIMEOUT_MS} ms`;
  throw new Refusal('BUSY', `${cause}. The remainder is queued, so do not resend it.`);
}

export function createProcessTools(session: AgentSession): ModelTool[] {
  const { task, maxLength } = session.options;
  /** The output offset that the model has read up to, by process id. */
  const offsetsById = new Map<string, number>();

  async function readNewOutput(
    handle: BackgroundProcess,
    waitSeconds = 0,
    signal?: AbortSignal,
  ): Promise<ProcessReply> {
    const { id } = handle;
    const startOffset = offsetsById.get(id) ?? 0;
    let slice = await handle.read({ offset: startOffset, wait: Math.ceil(waitSeconds * 1000) || undefined });
    // The state is queried before the final read, so that all output of an exited process is returned.
    const { result } = await handle.wait({ timeout: slice.ended ? KILL_GRACE_PERIOD : 1 });
    let [stdout, isTruncated] = [slice.data, slice.offset > startOffset];
    do {
      const offset = slice.next;
      slice = await handle.read({ offset });
      stdout += slice.data;
      isTruncated ||= slice.offset > offset;
    } while (result && !slice.ended);
    // A cancelled call must not advance the offset: its output never reaches the model.
    signal?.throwIfAborted();
    offsetsById.set(id, slice.next);
    const source = `process ${id}`;
    if (result) {
      const reply = createJobReply(session, { ...result, stdout, truncated: isTruncated }, source);
      return { ...reply, data: { ...reply.data, process: id, running: false } };
    }
    const summary = [`The process ${id} is running.${stdout ? '' : ' It has no new output.'}`];
    if (isTruncated) summary.push('Earlier output was truncated.');
    isTruncated ||= stdout.length > maxLength;
    return {
      text: renderSections(summary, [['output', stdout]], { source, maxLength }),
      data: { process: id, running: true, stdout: truncateMiddle(stdout, maxLength), truncated: isTruncated },
    };
  }

  return [
    defineTool({
      name: 'start_process',
      description: 'Starts a bash command in the background, such as a server. Later commands reach it on localhost.',
      sideEffects: 'destructive',
      runsJob: true,
      input: { command: commandSchema, cwd: cwdSchema, wait: waitSchema },
      output: outputSchema,
      call: ({ command: shell, cwd, wait }, { signal, traceparent }) =>
        session.withSandbox(async (sandbox) => {
          const handle = await sandbox.start({ shell, cwd, task, traceparent, mergeOutput: true });
          // If the call is cancelled the model never receives the process id, so the process is killed.
          return readNewOutput(handle, wait, signal).finally(() => signal?.aborted && handle.signal('SIGKILL'));
        }),
    }),
    defineTool({
      name: 'read_process',
      description:
        'Returns the output of a background process since the last read, and its exit status if it has exited.',
      sideEffects: 'none',
      input: { process: idSchema, wait: waitSchema },
      output: outputSchema,
      call: (args, { signal }) =>
        session.withSandbox((sandbox) => readNewOutput(sandbox.process(args.process), args.wait, signal)),
    }),
    defineTool({
      name: 'write_process',
      description: 'Sends text to the standard input of a background process, and returns its new output.',
      sideEffects: 'destructive',
      runsJob: true,
      input: { process: idSchema, text: z.string(), end: endSchema, wait: waitSchema },
      output: outputSchema,
      call: (args, { signal }) =>
        session.withSandbox(async (sandbox) => {
          const handle = sandbox.process(args.process);
          await writeStdin(handle, args.text, args.end);
          return readNewOutput(handle, args.wait, signal);
        }),
    }),
    defineTool({
      name: 'stop_process',
      description: 'Terminates a background process and its descendants.',
      sideEffects: 'destructive',
      input: { process: idSchema },
      output: outputSchema,
      call: (args) =>
        session.withSandbox(async (sandbox) => {
          const handle = sandbox.process(args.process);
          await handle.signal('SIGTERM');
          if ((await handle.wait({ timeout: KILL_GRACE_PERIOD })).running) await handle.signal('SIGKILL');
          await handle.wait();
          return { ...(await readNewOutput(handle)), failed: false };
        }),
    }),
    defineTool({
      name: 'list_processes',
      description: 'Lists the background processes.',
      sideEffects: 'none',
      input: {},
      output: z.object({
        processes: z.array(z.object({ process: idSchema, command: commandSchema, running: z.boolean() })),
      }),
      async call() {
        const processInfos = await session.withSandbox((sandbox) => sandbox.processes());
        const processes = processInfos.map(({ process, running, argv }) => ({
          process,
          running,
          command: truncateMiddle(argv.at(-1) ?? '', 200),
        }));
        const lines = processes.map(
          (entry) => `${entry.process} ${entry.running ? 'running' : 'ended'} ${JSON.stringify(entry.command)}`,
        );
        const summary = `Background processes: ${processes.length}.`;
        const text = renderSections([summary], [['processes', lines.join('\n')]], { maxLength });
        return { text, data: { processes } };
      },
    }),
  ];
}
