import type { JobError } from '../../src/common/protocol/results.ts';
import { SCOPE_IDENTIFIER } from './edits.ts';

export type Inspect = (value: unknown) => string;

const MAX_ERROR_CHARACTERS = 2 ** 16;
/**
 * Matches a frame of the guest, Node, isolated-vm or V8. A `<code>` frame with no line number is the compiled prologue.
 */
const INTERNAL_FRAME = /[( ](?:node:|cordon:|<isolated-vm)|<(?:anonymous|code|call \d+)>\)?(?: \{)?$/;

export const isError = (value: unknown): value is Error =>
  value instanceof Error || Object.prototype.toString.call(value) === '[object Error]';

/** Removes internal frames. `guestFile` is the path of the guest's own script. */
export const cleanStack = (stack: string, guestFile = 'cordon:'): string =>
  stack.replace(/\n +at .*/g, (frame) => {
    if (!INTERNAL_FRAME.test(frame) && !frame.includes(guestFile)) return frame.replace(SCOPE_IDENTIFIER, '');
    // In util.inspect() output, the last frame ends with the brace that opens the error's properties.
    return frame.endsWith(' {') ? ' {' : '';
  });

const truncateText = (text: string): string =>
  text.length > MAX_ERROR_CHARACTERS
    ? `${text.slice(0, MAX_ERROR_CHARACTERS / 2)}…${text.slice(-MAX_ERROR_CHARACTERS / 2)}`
    : text;

export const createJobError = (name: string, message: string): JobError => ({
  name,
  message: truncateText(message),
  stack: truncateText(`${name}: ${message}`),
});

export const UNSETTLED_PROMISE_ERROR = createJobError(
  'Error',
  'The code awaits a promise that can never settle: the event loop is empty.',
);
export const INTERRUPTED_ERROR = createJobError('Interrupted', 'The call was interrupted.');

export function describeError(thrownValue: unknown, inspect: Inspect, guestFile?: string): JobError {
  try {
    if (!isError(thrownValue))
      return createJobError('Error', `The code threw a value that is not an Error: ${inspect(thrownValue)}`);
    const { name, message, stack, cause } = thrownValue as Record<keyof Error, unknown>;
    const error = createJobError(String(name), String(message));
    const causeSuffix =
      cause === undefined ? '' : `\nCaused by: ${isError(cause) ? String(cause.stack) : inspect(cause)}`;
    const trace = (typeof stack === 'string' ? stack : error.stack) + causeSuffix;
    return { ...error, stack: cleanStack(truncateText(trace), guestFile) };
  } catch {
    return createJobError('Error', 'The code threw a value whose properties cannot be read.');
  }
}

/** Appends `frames`, or the caller's stack, to the rejection of `promise`, whose stack lacks the call site. */
export function withCallerStack<T>(promise: Promise<T>, frames?: string): Promise<T> {
  const callSite = new Error();
  return promise.catch((error: unknown) => {
    if (isError(error)) Reflect.set(error, 'stack', `${error.stack ?? ''}${frames ?? callSite.stack?.slice(5) ?? ''}`);
    throw error;
  });
}
