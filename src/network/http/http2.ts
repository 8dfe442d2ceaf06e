import http2 from 'node:http2';
import type net from 'node:net';
import { pipeline } from 'node:stream/promises';
import { formatTarget } from '../../policy/network/destination.ts';
import { DeniedError } from '../connection-tracker.ts';
import { createByteMeter, Exchange, type RelayContext } from './exchange.ts';
import { getHeadersSize, type HeaderList } from './headers.ts';

const { NGHTTP2_FLAG_END_STREAM, NGHTTP2_INTERNAL_ERROR } = http2.constants;
const H2_SETTINGS = { enablePush: false, maxConcurrentStreams: 100, initialWindowSize: 2 ** 20 };

const toHeaderPairs = (headers: http2.IncomingHttpHeaders): HeaderList =>
  Object.entries(headers).flatMap(([name, values = []]) =>
    [values].flat().map((value: string | number): HeaderList[number] => [name, String(value)]),
  );

function toHeaderObject(headers: HeaderList): http2.OutgoingHttpHeaders {
  const pairsByName = [...Map.groupBy(headers, ([name]) => name)];
  return Object.fromEntries(
    pairsByName.map(([name, pairs]) => [name, pairs.length > 1 ? pairs.map(([, value]) => value) : pairs[0]?.[1]]),
  );
}

function forwardTrailers(
  source: http2.Http2Stream,
  destination: http2.Http2Stream,
  transformTrailers: (trailers: HeaderList) => HeaderList,
): void {
  let trailers: HeaderList = [];
  source.once('trailers', (headers: http2.IncomingHttpHeaders) => (trailers = toHeaderPairs(headers)));
  destination.once('wantTrailers', () => {
    try {
      destination.sendTrailers(toHeaderObject(transformTrailers(trailers)));
    } catch (error) {
      destination.destroy(error as Error);
    }
  });
}

/** Forwards one request from the job's `stream` to a new stream on `serverSession`. */
function forwardStream(
  context: RelayContext,
  serverSession: http2.ClientHttp2Session,
  stream: http2.ServerHttp2Stream,
  request: http2.IncomingHttpHeaders,
): void {
  const { tracker, target } = context;
  const { ':method': method = '', ':path': path = '' } = request;
  const handleError = (error: unknown): void => {
    if (stream.destroyed && !(error instanceof DeniedError)) return;
    const { status, text } = tracker.reportError(target, error);
    if (stream.headersSent || stream.closed || stream.destroyed) return void stream.destroy(error as Error);
    stream.respond({ ':status': status, 'content-type': 'text/plain' });
    stream.end(text);
  };
  stream.on('error', () => undefined);
  try {
    const exchange = new Exchange(context, method, path, toHeaderPairs(request));
    const hasNoBody = stream.endAfterHeaders;
    const abortController = new AbortController();
    const options = { endStream: hasNoBody, waitForTrailers: !hasNoBody, signal: abortController.signal };
    const serverStream = serverSession.request(toHeaderObject(exchange.requestHeaders), options);
    const forwardResponse = async (response: http2.IncomingHttpHeaders, isEndStream: boolean): Promise<void> => {
      const status = Number(response[':status']);
      const { headers, transforms } = exchange.prepareResponse(method, status, toHeaderPairs(response), isEndStream);
      stream.respond(toHeaderObject(headers), { endStream: isEndStream, waitForTrailers: !isEndStream });
      if (stream.writableEnded) return void serverStream.resume();
      await pipeline([serverStream, ...transforms, stream], { end: false });
      // Node emits `end` for a cancelled stream too, so only `rstCode` shows that the body is incomplete.
      if (serverStream.rstCode) throw new Error(`the server reset the stream with code ${serverStream.rstCode}`);
      stream.end();
    };
    let hasResponse = false;
    stream.once('aborted', () => abortController.abort()).once('close', () => abortController.abort());
    serverStream.on('error', () => undefined);
    serverStream.once('close', () => hasResponse || handleError(new Error('the stream closed without a response')));
    serverStream.once('response', (responseHeaders, flags) => {
      hasResponse = true;
      const isEndStream = (flags & NGHTTP2_FLAG_END_STREAM) !== 0;
      forwardResponse(responseHeaders, isEndStream).catch(handleError);
    });
    forwardTrailers(serverStream, stream, (trailers) => exchange.redactHeaders(trailers));
    forwardTrailers(stream, serverStream, (trailers) => {
      tracker.countBytes(getHeadersSize(trailers));
      return trailers;
    });
    if (hasNoBody) return;
    const body = stream.pipe(createByteMeter(tracker)).on('error', handleError);
    // A server may respond without reading the whole request, and the job must still be able to finish sending.
    body.pipe(serverStream).once('close', () => body.unpipe(serverStream).resume());
  } catch (error) {
    handleError(error);
  }
}

/** Relays the streams of the HTTP/2 connection on `client` over `serverSocket`. */
export function relayHttp2(context: RelayContext, client: net.Socket, serverSocket: net.Socket): void {
  if (client.destroyed || serverSocket.destroyed || serverSocket.readableEnded) {
    for (const socket of [client, serverSocket]) socket.destroy();
    return;
  }
  const origin = `${context.isSecure ? 'https' : 'http'}://${formatTarget(context.target)}`;
  for (const socket of [client, serverSocket]) socket.allowHalfOpen = false;
  const serverSession = http2.connect(origin, { createConnection: () => serverSocket, settings: H2_SETTINGS });
  const clientSession = http2.performServerHandshake(client, { settings: { ...H2_SETTINGS, enablePush: undefined } });
  serverSession.once('connect', () => serverSession.destroyed || serverSession.setLocalWindowSize(4 * 2 ** 20));
  clientSession.on('stream', (stream, request) => forwardStream(context, serverSession, stream, request));
  clientSession.on('error', () => undefined).once('close', () => serverSession.destroy());
  serverSession.on('error', () => clientSession.destroy(undefined, NGHTTP2_INTERNAL_ERROR));
  serverSession.once('goaway', () => clientSession.close()).once('close', () => clientSession.close());
}
