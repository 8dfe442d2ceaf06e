/**
 * The messages between the daemon and a guest: one JSON value per line, on the guest's descriptor 3. A guest is the
 * program that evaluates `code` inside a sandbox. Its messages are untrusted.
 */
import type { Image, JobError } from './protocol/results.ts';
import type { Json } from './protocol/wire.ts';

export const GUEST_FD = 3;

/** The longest line that a guest may send. A larger value or tool argument is an error in the guest. */
export const MAX_GUEST_LINE_BYTES = 16 * 2 ** 20;

export function createHeapLimitError(limitMegabytes: number): JobError {
  const message = `The isolate reached its memory limit of ${Math.floor(limitMegabytes)} MB.`;
  return { name: 'RangeError', message, stack: `RangeError: ${message}` };
}

export interface Evaluation {
  type: 'eval';
  code: string;
  input: Json;
  /** The function names that the global `tools` object exposes. */
  tools: string[];
  /** If true, variables persist to the next evaluation. */
  isRepl: boolean;
  cwd: string;
  /** The complete environment. It is sent here because a guest starts before the request is known. */
  env: Record<string, string>;
  umask: number;
}

export type DaemonMessage =
  | Evaluation
  | { type: 'toolResult'; call: number; value?: Json; error?: string }
  /** Interrupts a REPL evaluation. SIGINT is also sent, for code that never yields to the event loop. */
  | { type: 'interrupt' };

export interface EvaluationResult {
  type: 'done';
  /** `memory`: the isolate reached its heap limit. `interrupted`: an `interrupt` stopped it, and variables persist. */
  outcome: 'exited' | 'threw' | 'memory' | 'interrupted';
  value: Json;
  error: JobError | null;
  images: Image[];
  /** False if the guest cannot accept another evaluation, or has lost its variables. */
  reusable: boolean;
  /** Set with the outcome `exited` if the guest is about to exit with a non-zero status. */
  exitCode?: number;
  /** The CPU time of this evaluation, in milliseconds. */
  cpuTime: number;
  /** In bytes. */
  peakMemory: number;
}

export type GuestMessage =
  /** `ready` is sent once, after the guest has initialized. */
  { type: 'ready' } | { type: 'tool'; call: number; name: string; args: Json } | EvaluationResult;
