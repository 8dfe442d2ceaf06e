/** JSON-RPC 2.0 message types, envelope validation and response serialization. */
import { setImmediate as yieldToEventLoop } from 'node:timers/promises';
import { z } from 'zod';
import { getErrorMessage, Refusal, REFUSAL_CODES } from '../../common/protocol/refusal.ts';
import type { RunResult } from '../../common/protocol/results.ts';
import { type Problem, validateInput } from '../../common/protocol/validation.ts';
import type { RequestId } from '../../common/protocol/wire.ts';

/** The error codes that JSON-RPC 2.0 predefines. */
export const RPC_ERROR_CODES = { parse: -32700, envelope: -32600, method: -32601, internal: -32603 };
const SLICE_CHARACTERS = 2 ** 17;

export interface Call {
  readonly method: string;
  readonly params: unknown;
  /** Undefined for a notification, which gets no response. */
  readonly id: RequestId | undefined;
}

/** A refusal with one of JSON-RPC's predefined error codes. */
export class MalformedRequestError extends Refusal {
  readonly rpcCode: number;

  constructor(rpcCode: number, message: string) {
    super('INVALID_REQUEST', message);
    this.rpcCode = rpcCode;
  }
}

export interface RpcResponse {
  readonly jsonrpc: '2.0';
  readonly id: RequestId | null;
  readonly result?: unknown;
  /** Replaces `result`, if that is already serialized as JSON. */
  readonly resultParts?: readonly Buffer[];
  readonly error?: object;
}

const idSchema = z.union([z.string(), z.number()]);
const envelopeSchema = z.compile(
  z.object({ jsonrpc: z.literal('2.0'), id: idSchema.nullish(), method: z.string(), params: z.unknown().optional() }),
);

export function parseEnvelope(value: unknown): z.output<typeof envelopeSchema> {
  const createError = ({ message }: Problem): Refusal =>
    new MalformedRequestError(RPC_ERROR_CODES.envelope, `Not a JSON-RPC 2.0 request: ${message}`);
  return validateInput(envelopeSchema, value, createError);
}

/** Returns the id of `value`, which may be an invalid request. */
export const getRequestId = (value: unknown): RequestId | null =>
  z.object({ id: idSchema }).safeParse(value).data?.id ?? null;

function toRpcError(error: unknown): object {
  if (!(error instanceof Refusal))
    return { code: RPC_ERROR_CODES.internal, message: `Internal error: ${getErrorMessage(error)}` };
  const code = error instanceof MalformedRequestError ? error.rpcCode : REFUSAL_CODES[error.code];
  return { code, message: error.message, data: { ...error.details, code: error.code } };
}

export function createErrorResponse(id: RequestId | null, error: unknown): RpcResponse {
  return { jsonrpc: '2.0', id, error: toRpcError(error) };
}

/** Returns the id of an unparsable request, if it precedes the parameters. */
export function parseIdFromPrefix(prefix: string): RequestId | null {
  const [, id] = /^\s*\{[^{[]*?"id"\s*:\s*(-?\d+|"[^"\\]*")\s*,/.exec(prefix) ?? [];
  if (id === undefined) return null;
  return id.startsWith('"') ? id.slice(1, -1) : Number(id);
}

export function hasLongOutput(result: unknown): result is RunResult {
  const { runId, stdout, stderr } = result as Partial<RunResult>;
  return runId !== undefined && (stdout?.length ?? 0) + (stderr?.length ?? 0) > SLICE_CHARACTERS;
}

/** Escapes a job's output one slice per event loop iteration, so that other jobs are not blocked. */
export async function serializeResultInSlices({ stdout, stderr, ...metadata }: RunResult): Promise<Buffer[]> {
  const parts = [Buffer.from(JSON.stringify(metadata).slice(0, -1))];
  for (const [name, text] of Object.entries({ stdout, stderr })) {
    parts.push(Buffer.from(`,"${name}":"`));
    // A surrogate pair that spans two slices becomes two escape sequences, which a JSON parser recombines.
    for (let offset = 0; offset < text.length; offset += SLICE_CHARACTERS) {
      await yieldToEventLoop();
      parts.push(Buffer.from(JSON.stringify(text.slice(offset, offset + SLICE_CHARACTERS)).slice(1, -1)));
    }
    parts.push(Buffer.from('"'));
  }
  return [...parts, Buffer.from('}')];
}

export function serializeResponse(response: RpcResponse, suffix: string): Buffer {
  if (!response.resultParts) return Buffer.from(JSON.stringify(response) + suffix);
  const prefix = `{"jsonrpc":"2.0","id":${JSON.stringify(response.id)},"result":`;
  return Buffer.concat([Buffer.from(prefix), ...response.resultParts, Buffer.from(`}${suffix}`)]);
}
