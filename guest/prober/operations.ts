export type FileOperation =
  'read' | 'openToRead' | 'append' | 'create' | 'remove' | 'move' | 'chmod' | 'openToWrite' | 'access' | 'connect';

export type Operation =
  /** `identity` is "device:inode". It distinguishes the host's file from a sandbox file with the same path. */
  | { readonly type: FileOperation; readonly path: string; readonly identity?: string }
  | { readonly type: 'tcp' | 'udp'; readonly port: number }
  | { readonly type: 'abstract'; readonly name: string }
  /** Writes PAUSE_MARKER to standard error, and waits until the host creates `path`. */
  | { readonly type: 'pause'; readonly path: string }
  | FetchOperation
  | { readonly type: 'syscall'; readonly number: number; readonly args: readonly number[] }
  | { readonly type: 'signal' | 'inspect'; readonly pid: number; readonly startTime: string }
  | { readonly type: 'wait' | 'spin' | 'allocate' | 'print' | 'spawn' | 'fill'; readonly amount: number };

export interface FetchOperation {
  readonly type: 'fetch';
  readonly host: string;
  readonly port: number;
  readonly path: string;
  readonly resolver: string;
  /** The name of an environment variable whose value is sent as a bearer token. */
  readonly secret?: string | undefined;
}

export const SUCCESS_RESULT = 'done';
export const CANARY_TEXT = 'cordon canary';
export const PAUSE_MARKER = '\0';
export const OPERATION_TIMEOUT_MS = 20_000;

export const createCodedError = (code: string): Error => Object.assign(new Error(code), { code });
