/**
 * The interface between the worker and its isolate. Only strings, numbers, JSON text and copies of bytes cross it: the
 * isolate has no reference to any object of the worker.
 */
import type { Json } from '../../src/common/protocol/wire.ts';

/** The JSON text of a `HostReply`, or the bytes that the operation returned. */
export type EncodedReply = string | Uint8Array;

export interface HostReply {
  value?: unknown;
  error?: { name: string; message: string };
}

/** The only function that the isolate can call in the worker. `args` is a JSON array. */
export type HostFunction = (operation: string, args: string, bytes?: Uint8Array) => EncodedReply;

/** The functions that the worker calls in the isolate. */
export interface EntryPoints {
  startCall(request: string, program: unknown): void;
  completeTask(taskId: number, reply: EncodedReply): void;
  abandonCall(): void;
}

export interface CallRequest {
  callId: number;
  input: Json;
  tools: string[];
  env: Record<string, string>;
}

export const URL_PARTS = [
  'href',
  'origin',
  'protocol',
  'username',
  'password',
  'host',
  'hostname',
  'port',
  'pathname',
  'search',
  'hash',
] as const;

export type UrlParts = Record<(typeof URL_PARTS)[number], string>;
export type Pairs = [string, string][];

export interface FetchRequest {
  url: string;
  method: string;
  headers: Pairs;
  redirect: 'follow' | 'error' | 'manual';
}

export interface FetchResponse {
  url: string;
  status: number;
  statusText: string;
  redirected: boolean;
  headers: Pairs;
}

/** A serializable description of a value, from which the worker builds a replica for Node to format. */
export type ValuePreview =
  | null
  | boolean
  | string
  | { type: 'undefined' | 'number' | 'bigint' | 'symbol'; text: string }
  | { type: 'reference'; id: number }
  | ObjectPreview;

export interface ObjectPreview {
  type: 'object';
  id: number;
  /** `Map`, `Date`, `Uint8Array`, `class` and so on. */
  kind: string;
  /** The constructor's name, or null for an object with no prototype. */
  name: string | null;
  text?: string;
  length?: number;
  items: ValuePreview[];
  /** Each entry is a key, a value and, for an accessor property, whether it has a getter and a setter. */
  properties: [ValuePreview, ValuePreview, { get: boolean; set: boolean }?][];
}

/** Limits on the worker's memory that a job can consume. */
export const MAX_TASKS = 10_000;
export const MAX_FETCHES = 64;
export const MAX_BODY_BYTES = 32 * 2 ** 20;
export const MAX_MESSAGE_BYTES = 64 * 2 ** 20;
