import { z } from 'zod';
import { assertValueCount } from '../common/protocol/json-breadth.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import { type Method, type Request, schemasByMethod } from '../common/protocol/requests.ts';
import { findInvalidText } from '../common/protocol/unicode.ts';
import { type Problem, quoteText, formatSuggestion, validateInput } from '../common/protocol/validation.ts';
import type { RequestId } from '../common/protocol/wire.ts';
import { accessMethods } from './methods/access.ts';
import { cacheMethods } from './methods/caches.ts';
import { daemonMethods } from './methods/daemon.ts';
import { fileMethods } from './methods/files.ts';
import { monitoringMethods } from './methods/monitoring.ts';
import { runMethods } from './methods/runs.ts';
import { sandboxMethods } from './methods/sandboxes.ts';
import { toolMethods } from './methods/tools.ts';
import { workspaceMethods } from './methods/workspace.ts';
import type { MethodHandlers, RequestContext } from './request-context.ts';
import { MalformedRequestError, RPC_ERROR_CODES } from './rpc/messages.ts';

const METHOD_HANDLERS: MethodHandlers = {
  ...daemonMethods,
  ...monitoringMethods,
  ...runMethods,
  ...toolMethods,
  ...accessMethods,
  ...sandboxMethods,
  ...fileMethods,
  ...workspaceMethods,
  ...cacheMethods,
};

/** Compiling a schema takes milliseconds, so only that of `run`, the most frequent method, is compiled. */
const REQUEST_SCHEMAS = { ...schemasByMethod, run: z.compile(schemasByMethod.run) };

export function parseMethodName(name: string): Method {
  if (Object.hasOwn(schemasByMethod, name)) return name as Method;
  const suggestion = formatSuggestion(name, Object.keys(schemasByMethod));
  throw new MalformedRequestError(RPC_ERROR_CODES.method, `Unknown method ${quoteText(name)}.${suggestion}`);
}

export function parseRequest<M extends Method>(method: M, params: unknown): Request<M> {
  const schema = REQUEST_SCHEMAS[method] as unknown as z.ZodType<Request<M>>;
  const input = Array.isArray(params) && params.length === 0 ? {} : (params ?? {});
  assertValueCount(input);
  const createRefusal = ({ message }: Problem): Refusal => new Refusal('INVALID_REQUEST', `${method}: ${message}`);
  const request = validateInput(schema, input, createRefusal);
  const problem = findInvalidText(method, request);
  if (problem) throw createRefusal(problem);
  return request;
}

export const invokeMethod = <M extends keyof MethodHandlers>(
  context: RequestContext,
  method: M,
  request: Request<M>,
  id: RequestId,
): unknown => METHOD_HANDLERS[method](context, request, id);
