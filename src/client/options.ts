import type { WatchUpdate } from '../common/protocol/monitoring.ts';
import type { Params } from '../common/protocol/requests.ts';
import type { Denial } from '../common/protocol/results.ts';
import type { Source } from './chunks.ts';

/** If it returns a promise, the next chunk waits for it, which eventually applies backpressure to the job. */
export type OutputHandler = (chunk: Buffer) => unknown;

/** A function that the job's code calls as `tools.name(args)`. `args` is untrusted JSON: validate it before use. */
export type Tool = (args: never) => unknown;

export interface RunOptions extends Omit<Params<'run'>, 'stdin' | 'tools' | 'stream' | 'stdinOpen'> {
  stdin?: Source;
  /** Cancels the job. Its result then has the outcome `cancelled`. */
  signal?: AbortSignal;
  /** Receives all of standard output, which is then omitted from the result's `stdout`. */
  onStdout?: OutputHandler;
  onStderr?: OutputHandler;
  /** With `session`, receives each denial as it occurs. The result lists it too. */
  onDenial?: (denial: Denial) => void;
  tools?: Readonly<Record<string, Tool>>;
}

export interface JobOptions extends RunOptions {
  /** Keeps standard input open for `job.write` until `job.end`. */
  stdinOpen?: boolean;
}

export type EvalOptions = Omit<RunOptions, 'code' | 'argv' | 'shell'>;

/** Omits the options that are fixed when a sandbox is opened. */
export type InSandbox<Options> = Omit<
  Options,
  'sandbox' | 'policy' | 'workspace' | 'backend' | 'caller' | 'session' | 'onDenial'
>;

export interface ToolCallOptions extends Omit<Params<'tools.call'>, 'name' | 'arguments' | 'notify'> {
  /** Cancels the job, or withdraws its request for approval. Its result then has the outcome `cancelled`. */
  signal?: AbortSignal;
  /** Called with the reasons if the call must wait for an approver. */
  onApproval?: (reasons: readonly string[]) => void;
  /** Called when its job starts. */
  onStart?: () => void;
}

/** If it returns a promise, reading pauses until that settles, and the daemon may drop updates. Jobs never block. */
export type WatchHandler = (update: WatchUpdate) => unknown;
