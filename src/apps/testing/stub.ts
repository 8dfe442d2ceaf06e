import { once } from 'node:events';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { type AddressInfo, isIP, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { type SecureContext, TLSSocket } from 'node:tls';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import type { Json } from '../../common/protocol/wire.ts';

export interface StubRequest {
  method: string;
  url: string;
  headers: IncomingMessage['headers'];
  body: string;
}

/** A string is sent as text, a `Response` unchanged, and any other value as JSON. */
export type StubReply = Json | Response;
export type StubHosts = Readonly<Record<string, Json | ((request: StubRequest) => StubReply | Promise<StubReply>)>>;

const TLS_HANDSHAKE = 0x16;

function toResponse(reply: StubReply): Response {
  if (reply instanceof Response) return reply;
  return typeof reply === 'string' ? new Response(reply) : Response.json(reply);
}

/**
 * A stub for all upstream hosts, configured as the daemon's upstream proxy. A policy therefore needs no change for a
 * test, and allowed traffic still passes through the real gateway.
 */
export class UpstreamStub {
  readonly requests: StubRequest[] = [];
  /** The errors that the test's handlers threw. */
  readonly errors: unknown[] = [];
  readonly #hosts = new Map<string, StubHosts[string]>();
  readonly #sockets = new Set<Socket>();
  readonly #server = createServer(
    (request, response) => void this.#handleRequest(request, response).catch(() => response.destroy()),
  );

  constructor(hosts: StubHosts) {
    for (const [name, reply] of Object.entries(hosts)) {
      if (!/^[\p{L}\p{N}_.-]+$/u.test(name) || isIP(name) || name === 'localhost')
        throw new RangeError(`upstream key ${JSON.stringify(name)} must be a host name, such as api.example.com`);
      this.#hosts.set(URL.parse(`http://${name}`)?.hostname ?? name, reply);
    }
  }

  /** Returns the CA certificate that the daemon must trust, and the `network` settings that route its traffic here. */
  async listen(): Promise<{ certificate: string; network: Record<string, Json> }> {
    const certificateAuthority = await (
      await import('../../network/tls/certificate-authority.ts')
    ).CertificateAuthority.create();
    this.#server.on('connection', (socket: Socket) => {
      this.#sockets.add(socket.unref().once('close', () => this.#sockets.delete(socket)));
    });
    this.#server.on('connect', ({ url = '' }, socket: Socket) => {
      const host = url.replace(/:\d+$/, '');
      socket.on('error', () => undefined);
      if (this.#hosts.has(host))
        this.#openTunnel(socket, certificateAuthority.getSecureContext(host)).catch(() => socket.destroy());
      else socket.end('HTTP/1.1 502 No stub for this host\r\n\r\n');
    });
    await once(this.#server.listen(0, '127.0.0.1').unref(), 'listening');
    const proxy = `http://127.0.0.1:${(this.#server.address() as AddressInfo).port}`;
    const hosts = Object.fromEntries([...this.#hosts.keys()].map((name) => [name, []]));
    return {
      certificate: certificateAuthority.certificate,
      network: { proxy, proxyResolves: true, noProxy: [], hosts },
    };
  }

  close(): void {
    this.#server.close();
    for (const socket of this.#sockets) socket.destroy();
  }

  async #openTunnel(socket: Socket, contextPromise: Promise<SecureContext>): Promise<void> {
    const secureContext = await contextPromise;
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    await once(socket, 'readable');
    const firstChunk = socket.read() as Buffer;
    socket.unshift(firstChunk);
    const isTls = firstChunk[0] === TLS_HANDSHAKE;
    this.#server.emit('connection', isTls ? new TLSSocket(socket, { isServer: true, secureContext }) : socket);
  }

  async #handleRequest(message: IncomingMessage, response: ServerResponse): Promise<void> {
    const { method = '', headers, socket } = message;
    const scheme = socket instanceof TLSSocket ? 'https' : 'http';
    const url = new URL(`${scheme}://${headers.host ?? ''}${message.url ?? ''}`);
    const request = { method, url: url.href, headers, body: await text(message) };
    this.requests.push(request);
    const handler = this.#hosts.get(url.hostname) ?? null;
    let reply: StubReply;
    try {
      reply = typeof handler === 'function' ? await handler(request) : handler;
    } catch (error) {
      this.errors.push(error);
      reply = new Response(getErrorMessage(error), { status: 500 });
    }
    const { status, headers: replyHeaders, body } = toResponse(reply);
    await pipeline(body ?? [], response.writeHead(status, [...replyHeaders].flat()));
  }
}
