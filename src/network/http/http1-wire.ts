import http from 'node:http';
import type { Duplex } from 'node:stream';
import type { HeaderList } from './headers.ts';

export type TextResponse = Readonly<{ status: number; text: string }>;

export const MAX_HEADER_BYTES = 64 * 1024;

export const encodeResponseHead = (status: number, headers: HeaderList): Buffer => {
  const lines = [`HTTP/1.1 ${status} ${http.STATUS_CODES[status] ?? ''}`, ...headers.map((pair) => pair.join(': '))];
  return Buffer.from(`${lines.join('\r\n')}\r\n\r\n`, 'latin1');
};

/** Writes a plain-text HTTP response directly to `client`, then closes it. */
export function respondAndClose(client: Duplex, { status, text }: TextResponse, extraHeaders: HeaderList = []): void {
  const headers = { 'Content-Type': 'text/plain', 'Content-Length': `${Buffer.byteLength(text)}`, Connection: 'close' };
  const head = encodeResponseHead(status, [...Object.entries(headers), ...extraHeaders]);
  // Closing with unread input would send a TCP RST, which can discard the response.
  client.resume().end(Buffer.concat([head, Buffer.from(text)]));
  setTimeout(() => client.destroy(), 1000).unref();
}

/** Overrides `upgrade`, which Node reads to detect an upgrade, so that `Upgrade: h2c` is served as a normal request. */
class GatewayRequest extends http.IncomingMessage {
  get upgrade(): boolean {
    const { upgrade = '', connection = '' } = this.headers;
    return this.method === 'CONNECT' || (/^websocket$/i.test(upgrade) && /upgrade/i.test(connection));
  }

  set upgrade(_value: boolean) {
    // Ignores the value that Node's HTTP parser assigns.
  }
}

/** Creates a server with no timeouts, which parses the sockets passed to it with `emit('connection')`. */
export const createHttpParser = (): http.Server =>
  Object.assign(
    http.createServer({
      IncomingMessage: GatewayRequest,
      maxHeaderSize: MAX_HEADER_BYTES,
      keepAliveTimeout: 0,
      requestTimeout: 0,
      requireHostHeader: false,
    }),
    { httpAllowHalfOpen: true, maxHeadersCount: 0 },
  );
