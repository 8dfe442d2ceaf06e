import { once } from 'node:events';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { DaemonError } from '../../client/daemon-error.ts';
import { getErrorCode, getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import type { ErrorInfo } from './api.ts';

const MAX_BODY_BYTES = 64 * 2 ** 10;

const CSP_DIRECTIVES = [
  ...["default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'", "connect-src 'self'"],
  ...["base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"],
  // With no Trusted Types policy allowed, no string can be converted to markup or script.
  ...["require-trusted-types-for 'script'", "trusted-types 'none'"],
];

const SECURITY_HEADERS = new Map([
  ['content-security-policy', CSP_DIRECTIVES.join('; ')],
  ['cross-origin-opener-policy', 'same-origin'],
  ['cross-origin-resource-policy', 'same-origin'],
  ['x-content-type-options', 'nosniff'],
  ['cache-control', 'no-store'],
]);

export class HttpError extends Error {
  readonly status: number;
  readonly code: string;

  constructor(status: number, code: string, message: string) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/**
 * Checks Host against DNS rebinding, and Origin against cross-site requests. The origin must match exactly, because a
 * job can serve a page on another loopback port, which a browser treats as the same site.
 */
function assertSameOrigin({ headers: { host = '', origin }, method }: IncomingMessage, port: number): void {
  const allowedUrls = ['127.0.0.1', 'localhost'].map((name) => new URL(`http://${name}:${port}`));
  const requestedUrl = allowedUrls.find((url) => url.host === host);
  if (!requestedUrl)
    throw new HttpError(403, 'FORBIDDEN', `Host must be 127.0.0.1:${port} or localhost:${port}, got "${host}".`);
  if (origin === requestedUrl.origin || (origin === undefined && method !== 'POST')) return;
  throw new HttpError(403, 'FORBIDDEN', `The Origin header must be ${requestedUrl.origin}, got ${origin ?? 'none'}.`);
}

export const getBearerToken = ({ headers }: IncomingMessage): string =>
  /^Bearer (.+)$/.exec(headers.authorization ?? '')?.[1] ?? '';

export async function readJsonBody(request: IncomingMessage): Promise<unknown> {
  const contentLength = request.headers['content-length'] ?? 'none';
  if (!(Number(contentLength) <= MAX_BODY_BYTES))
    throw new HttpError(413, 'TOO_LARGE', `Content-Length must be at most ${MAX_BODY_BYTES}, got ${contentLength}.`);
  try {
    return JSON.parse(await text(request));
  } catch {
    throw new HttpError(400, 'INVALID_REQUEST', 'The request body is not JSON.');
  }
}

export function sendResponse(response: ServerResponse, status: number, mimeType: string, body: string | Buffer): void {
  response.writeHead(status, { 'content-type': mimeType }).end(body);
}

export const sendJson = (response: ServerResponse, status: number, value: unknown): void =>
  sendResponse(response, status, 'application/json', JSON.stringify(value));

export const toErrorInfo = (error: unknown): ErrorInfo => ({
  code: getErrorCode(error) ?? 'FAILED',
  message: getErrorMessage(error),
});

function getHttpStatus(error: unknown): number {
  if (error instanceof HttpError) return error.status;
  if (error instanceof DaemonError) return 503;
  return error instanceof Refusal ? 400 : 500;
}

type RequestHandler = (request: IncomingMessage, response: ServerResponse) => Promise<void>;

/** Listens on 127.0.0.1, and returns the port. Only same-origin requests reach `handleRequest`. */
export async function listenOnLoopback(requestedPort: number, handleRequest: RequestHandler): Promise<number> {
  const getPort = (): number => (server.address() as AddressInfo).port;
  async function handleSameOriginRequest(request: IncomingMessage, response: ServerResponse): Promise<void> {
    try {
      response.setHeaders(SECURITY_HEADERS);
      assertSameOrigin(request, getPort());
      await handleRequest(request, response);
    } catch (error) {
      if (response.headersSent) response.destroy();
      else sendJson(response, getHttpStatus(error), toErrorInfo(error));
    }
  }
  const server = createServer((request, response) => void handleSameOriginRequest(request, response));
  await once(server.listen(requestedPort, '127.0.0.1'), 'listening').catch((error: unknown) => {
    if (getErrorCode(error) !== 'EADDRINUSE') throw error;
    throw new Refusal('BUSY', `port ${requestedPort} is in use. Choose another port, or omit --port`);
  });
  return getPort();
}
