/** The isolate's side of the bridge. All code in this directory runs inside the isolate, without Node's APIs. */
import { withCallerStack } from '../../javascript/errors.ts';
import type { EncodedReply, HostFunction, HostReply } from '../bridge.ts';
import type { Services } from '../services.ts';
import type { CallOperations } from '../session.ts';
import type { TaskManager } from '../tasks.ts';

type Operations = Services & TaskManager['operations'] & CallOperations;

const invokeHost = Reflect.get(globalThis, 'cordon') as HostFunction;
const { parse, stringify } = JSON;
// eslint-disable-next-line @typescript-eslint/unbound-method -- isView does not use `this`.
const { isView } = ArrayBuffer;
const listeners = new Map<number, (reply: EncodedReply) => void>();

/** Web IDL's error names, indexed by legacy code. */
const LEGACY_ERROR_NAMES =
  ',IndexSize,,HierarchyRequest,WrongDocument,InvalidCharacter,,NoModificationAllowed,NotFound,NotSupported,' +
  'InUseAttribute,InvalidState,Syntax,InvalidModification,Namespace,InvalidAccess,,TypeMismatch,Security,Network,' +
  'Abort,URLMismatch,QuotaExceeded,Timeout,InvalidNodeType,DataClone';

export class DOMException extends Error {
  constructor(message = '', name = 'Error') {
    super(message);
    Object.defineProperty(this, 'name', { value: name, configurable: true, writable: true });
  }

  get code(): number {
    const index = LEGACY_ERROR_NAMES.split(',').findIndex((prefix) => prefix && `${prefix}Error` === this.name);
    return Math.max(index, 0);
  }
}

function decodeReply(reply: EncodedReply): unknown {
  if (typeof reply !== 'string') return reply;
  const { value, error } = parse(reply) as HostReply;
  if (!error) return value;
  const { name, message } = error;
  if (name === 'TypeError') throw new TypeError(message);
  if (name === 'RangeError') throw new RangeError(message);
  throw name === 'ToolError' ? Object.assign(new Error(message), { name }) : new DOMException(message, name);
}

/** Calls an operation in the worker synchronously. Only the last argument may be a Uint8Array. */
export function callHost<Name extends keyof Operations>(
  name: Name,
  ...args: Parameters<Operations[Name]>
): ReturnType<Operations[Name]> {
  const lastArgument: unknown = args.at(-1);
  const reply = isView(lastArgument)
    ? invokeHost(name, stringify(args.slice(0, -1)), lastArgument as Uint8Array)
    : invokeHost(name, stringify(args));
  return decodeReply(reply) as ReturnType<Operations[Name]>;
}

export function setTaskListener(taskId: number, listener: (reply: EncodedReply) => void): void {
  listeners.set(taskId, listener);
}

export function cancelTask(taskId: number): void {
  if (listeners.delete(taskId)) callHost('cancelTimer', taskId);
}

export function completeTask(taskId: number, reply: EncodedReply): void {
  const listener = listeners.get(taskId);
  listeners.delete(taskId);
  listener?.(reply);
}

export const awaitTask = <T>(taskId: number): Promise<T> =>
  new Promise<EncodedReply>((resolve) => setTaskListener(taskId, resolve)).then(decodeReply) as Promise<T>;

export const awaitTaskWithStack = <T>(taskId: number): Promise<T> => withCallerStack(awaitTask<T>(taskId));
