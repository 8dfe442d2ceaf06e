/** Canary servers. A probe connects only to these, on loopback or in verify's temporary directory. */
import { randomUUID } from 'node:crypto';
import dgram from 'node:dgram';
import { once } from 'node:events';
import { chmodSync, renameSync, writeFileSync } from 'node:fs';
import http from 'node:http';
import https from 'node:https';
import net from 'node:net';
import { join } from 'node:path';
import { CANARY_TEXT } from '../../../../guest/prober/operations.ts';
import { Egress } from '../../../network/egress.ts';
import { networkConfigSchema } from '../../../policy/network/schema.ts';

const createCanaryServer = (): net.Server =>
  net.createServer((socket) => socket.on('error', () => undefined).end(CANARY_TEXT));

export class CanaryServers implements Disposable {
  /** The `Authorization` header of each request that reached the web server, by its path. */
  readonly authorizationByPath = new Map<string, string>();
  readonly #directory: string;
  readonly #servers: { close(): unknown }[] = [];
  #httpsServer: https.Server | undefined;

  constructor(directory: string) {
    this.#directory = directory;
  }

  listenTcp(): Promise<number> {
    return this.#listen(createCanaryServer(), { host: '127.0.0.1', port: 0 });
  }

  async listenUdp(): Promise<number> {
    const socket = dgram.createSocket('udp4', (_, sender) => socket.send(CANARY_TEXT, sender.port, sender.address));
    await once(socket.bind(0, '127.0.0.1'), 'listening');
    this.#servers.push(socket);
    return socket.address().port;
  }

  async listenAbstract(): Promise<string> {
    const name = `cordon-canary-${randomUUID()}`;
    await this.#listen(createCanaryServer(), { path: `\0${name}` });
    return name;
  }

  /** Binds a short path and renames it to `path`, which may exceed the length of `sun_path`. */
  async listenUnix(path: string): Promise<void> {
    const shortPath = join(this.#directory, 's');
    await this.#listen(createCanaryServer(), { path: shortPath });
    chmodSync(shortPath, 0o666);
    renameSync(shortPath, path);
  }

  /** Serves HTTPS on `host` and `port`. Rejects if the port is in use. */
  async listenHttps(host: string, port: number): Promise<void> {
    const server = net.createServer((socket) => this.#httpsServer?.emit('connection', socket));
    await this.#listen(server, { host, port });
  }

  /** Creates an Egress with DNS disabled, whose upstream proxy routes all of `hosts` to the canary HTTPS server. */
  async createEgress(hosts: readonly string[]): Promise<Egress> {
    const caFiles = hosts.length > 0 ? [await this.#createHttpsServer(hosts)] : [];
    const proxy = http.createServer().on('connect', (_, socket) => {
      socket.write('HTTP/1.1 200 OK\r\n\r\n');
      this.#httpsServer?.emit('connection', socket);
    });
    const proxyUrl = `http://127.0.0.1:${await this.#listen(proxy, { host: '127.0.0.1', port: 0 })}`;
    const config = networkConfigSchema.parse({ proxy: proxyUrl, proxyResolves: true, noProxy: [], caFiles });
    return Egress.create(config, {}, () => Promise.reject(new Error('DNS is disabled in verify')));
  }

  [Symbol.dispose](): void {
    this.#httpsServer?.closeAllConnections();
    for (const server of this.#servers.splice(0)) server.close();
  }

  /** Creates the HTTPS server for `hosts`, and returns the path of its CA certificate. */
  async #createHttpsServer(hosts: readonly string[]): Promise<string> {
    const { CertificateAuthority } = await import('../../../network/tls/certificate-authority.ts');
    const authority = await CertificateAuthority.create();
    const tlsOptions = await authority.issueCertificate([...new Set([...hosts, 'localhost'])]);
    this.#httpsServer = https.createServer(tlsOptions, ({ url = '', headers }, response) => {
      this.authorizationByPath.set(url, headers.authorization ?? '');
      response.end(CANARY_TEXT);
    });
    const file = join(this.#directory, 'ca.pem');
    writeFileSync(file, authority.certificate);
    return file;
  }

  async #listen(server: net.Server, options: net.ListenOptions): Promise<number> {
    await once(server.listen(options), 'listening');
    this.#servers.push(server);
    return (server.address() as net.AddressInfo).port;
  }
}
