import http from 'node:http';
import type net from 'node:net';
import { pipeline } from 'node:stream/promises';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { DeniedError } from '../connection-tracker.ts';
import { createByteMeter, Exchange, type RelayContext } from './exchange.ts';
import { type HeaderList, omitHeaders, parseRawHeaders } from './headers.ts';
import { respondAndClose, createHttpParser, encodeResponseHead, MAX_HEADER_BYTES } from './http1-wire.ts';
import { FrameRedactor } from './websocket.ts';

/** Node parses pipelined requests without back-pressure, and each queued request uses memory. */
const MAX_PIPELINED_REQUESTS = 128;

const UPGRADE_HEADERS: HeaderList = [
  ['Connection', 'Upgrade'],
  ['Upgrade', 'websocket'],
];

/** Forwards the half-close of `client` to the socket of `serverRequest`. The server may still respond. */
function propagateHalfClose(client: net.Socket, serverRequest: http.ClientRequest): void {
  if (client.readableEnded) return void serverRequest.socket?.end();
  const endSocket = (): void => void serverRequest.socket?.end();
  client.once('end', endSocket);
  serverRequest.once('close', () => client.off('end', endSocket));
}

/**
 * Node's HTTP client treats unread bytes in a connected socket's receive queue as a stale response, and fails the
 * request with "socket hang up". TLS 1.3 session tickets are such bytes, and arrive at any time after the handshake.
 * Node exempts a socket that is still connecting; this extends the exemption to one that has not sent a request yet.
 */
function deferStaleResponseCheck(socket: net.Socket): void {
  const { _handle: handle } = socket as { _handle?: { hasPendingRead?: () => boolean } | null };
  const hasPendingRead = handle?.hasPendingRead?.bind(handle);
  if (handle && hasPendingRead) handle.hasPendingRead = () => socket.bytesWritten > 0 && hasPendingRead();
}

async function relayResponse(exchange: Exchange, serverResponse: http.IncomingMessage, response: http.ServerResponse) {
  const { statusCode = 502, statusMessage = '', rawHeaders } = serverResponse;
  const method = response.req.method ?? '';
  const { headers, transforms } = exchange.prepareResponse(method, statusCode, parseRawHeaders(rawHeaders));
  response.sendDate = false;
  // Node throws on a Trailer header in a response that is not chunked.
  response.writeHead(statusCode, exchange.injector.redactText(statusMessage), omitHeaders(headers, ['trailer']).flat());
  if (!serverResponse.headers['content-length']) response.flushHeaders();
  await pipeline([serverResponse, ...transforms, response], { end: false });
  response.addTrailers(exchange.redactHeaders(parseRawHeaders(serverResponse.rawTrailers)));
  response.end();
}

/** Relays HTTP/1 requests to one server, over one connection at a time. */
export class Http1Relay {
  readonly #context: RelayContext;
  readonly #agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
  #pendingCount = 0;
  #isClosed = false;

  constructor(context: RelayContext, dialServer: () => Promise<net.Socket>) {
    this.#context = context;
    const connectToServer = async (): Promise<net.Socket> => {
      const socket = this.#isClosed ? undefined : await dialServer();
      if (socket && !this.#isClosed) {
        deferStaleResponseCheck(socket);
        // A socket tunnelled through the upstream proxy starts paused.
        return Object.assign(socket.resume(), { allowHalfOpen: false });
      }
      socket?.destroy();
      throw new Error('cannot connect to the server: the client connection is closed');
    };
    this.#agent.createConnection = (_options, callback) => {
      const onConnect = callback as (error: unknown, socket?: net.Socket) => void;
      connectToServer().then((socket) => onConnect(null, socket), onConnect);
      return undefined;
    };
  }

  serveConnection(client: net.Socket): void {
    createHttpParser()
      .on('request', (request, response) => this.forwardRequest(request, response))
      .on('upgrade', (request, _socket, head) => this.forwardUpgrade(request, head))
      .on('connect', (request, _socket, head) => this.forwardUpgrade(request, head))
      .emit('connection', client);
    client.once('close', () => this.close()).resume();
  }

  close(): void {
    this.#isClosed = true;
    this.#agent.destroy();
  }

  forwardRequest(request: http.IncomingMessage, response: http.ServerResponse): void {
    const { tracker, target } = this.#context;
    const client = request.socket;
    if (++this.#pendingCount > MAX_PIPELINED_REQUESTS) return void client.destroy();
    response.once('close', () => this.#pendingCount--);
    const handleError = (error: unknown): void => {
      if (response.writableEnded || (client.destroyed && !(error instanceof DeniedError))) return;
      const { status, text } = tracker.reportError(target, error);
      const headers = { 'content-type': 'text/plain', connection: 'close' };
      if (response.headersSent) response.destroy();
      else response.writeHead(status, http.STATUS_CODES[status], headers).end(text);
    };
    try {
      const transferEncoding = request.headers['transfer-encoding'];
      const framingHeaders: HeaderList = transferEncoding ? [['Transfer-Encoding', transferEncoding]] : [];
      const { serverRequest, exchange } = this.#sendRequest(request, framingHeaders);
      const body = request.pipe(createByteMeter(tracker)).on('error', handleError);
      body.on('end', () => serverRequest.addTrailers(parseRawHeaders(request.rawTrailers))).pipe(serverRequest);
      if (transferEncoding) serverRequest.flushHeaders();
      response.once('close', () => response.writableFinished || serverRequest.destroy());
      serverRequest.on('finish', () => propagateHalfClose(client, serverRequest));
      serverRequest.on('response', (serverResponse) => {
        relayResponse(exchange, serverResponse, response).catch((error: unknown) => {
          serverResponse.destroy();
          handleError(error);
        });
      });
      serverRequest.on('error', (error) => {
        if (response.headersSent) return;
        // The server closed an idle connection. Clients retry after a closed connection, but not after a 502.
        if (serverRequest.reusedSocket && getErrorCode(error) === 'ECONNRESET') response.destroy();
        else handleError(error);
      });
      serverRequest.on('close', () => {
        body.unpipe(serverRequest).resume();
        if (!response.headersSent) handleError(new Error('the server closed the connection without a response'));
      });
    } catch (error) {
      handleError(error);
    }
  }

  forwardUpgrade(request: http.IncomingMessage, head: Buffer): void {
    const { tracker, target } = this.#context;
    const client = request.socket;
    let hasResponded = false;
    const handleError = (error: unknown): void => {
      const errorResponse = tracker.reportError(target, error);
      if (hasResponded) client.destroy();
      else respondAndClose(client, errorResponse);
    };
    const forwardRejection = async (response: http.IncomingMessage, exchange: Exchange): Promise<void> => {
      const { statusCode = 502, rawHeaders } = response;
      const { headers, transforms } = exchange.prepareResponse('GET', statusCode, parseRawHeaders(rawHeaders));
      hasResponded = true;
      // pipeline() adds enough listeners to trigger MaxListenersExceededWarning.
      client.setMaxListeners(0);
      client.resume().write(encodeResponseHead(statusCode, [...headers, ['Connection', 'close']]));
      await pipeline([response, ...transforms, client]);
      client.destroy();
    };
    try {
      const { serverRequest, exchange } = this.#sendRequest(request, UPGRADE_HEADERS, ['content-length']);
      serverRequest.on('error', handleError);
      serverRequest.on('response', (response) => void forwardRejection(response, exchange).catch(handleError));
      serverRequest.on('upgrade', (serverResponse, server, serverHead) => {
        hasResponded = true;
        client.write(encodeResponseHead(101, exchange.redactHeaders(parseRawHeaders(serverResponse.rawHeaders))));
        client.once('close', () => server.destroy()).unshift(head);
        server.once('close', () => server.readableEnded || client.destroy()).unshift(serverHead);
        client.pipe(createByteMeter(tracker).on('error', handleError)).pipe(server);
        let frames = server.pipe(createByteMeter(tracker).on('error', handleError));
        const { isActive, redaction } = exchange.injector;
        if (isActive) frames = frames.pipe(new FrameRedactor(redaction).on('error', handleError));
        frames.pipe(client);
        client.once('finish', () => client.destroy());
      });
      serverRequest.end();
    } catch (error) {
      handleError(error);
    }
  }

  #sendRequest(request: http.IncomingMessage, extraHeaders: HeaderList, omittedNames: string[] = []) {
    const { method = '', url: path = '' } = request;
    const clientHeaders = omitHeaders(parseRawHeaders(request.rawHeaders), omittedNames);
    const exchange = new Exchange(this.#context, method, path, clientHeaders);
    const requestHeaders = [...omitHeaders(exchange.requestHeaders, ['trailer']), ...extraHeaders];
    // Validates first: an exception after http.request() would leave a request with no error listener.
    for (const [name, value] of requestHeaders) http.validateHeaderValue(name, value);
    const options = { agent: this.#agent, method, path, setHost: false, maxHeaderSize: MAX_HEADER_BYTES };
    const serverRequest = http.request(options);
    serverRequest.maxHeadersCount = 0;
    for (const [name, value] of requestHeaders) serverRequest.appendHeader(name, value);
    return { serverRequest, exchange };
  }
}
