import { readFileSync } from 'node:fs';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { join } from 'node:path';
import { connect } from '../../client/cordon.ts';
import { requestHealth } from '../../client/dial.ts';
import { resolveDaemonPaths } from '../../common/daemon-paths.ts';
import { INSTALL_DIRECTORY } from '../../common/installation.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { DaemonFiles } from './files.ts';
import { getBearerToken, HttpError, listenOnLoopback, readJsonBody, sendJson, sendResponse } from './http.ts';
import { streamLiveEvents } from './live-events.ts';
import { runQuery, isQuery, type QueryContext } from './queries.ts';
import { SessionTokens } from './session-tokens.ts';

export interface ConsoleOptions {
  /** Default: an ephemeral port. */
  readonly port?: number;
  /** Serves /metrics without authentication. */
  readonly metrics?: boolean;
}

const STATIC_ASSETS = [
  ['/', 'index.html', 'text/html; charset=utf-8'],
  ['/main.js', 'main.js', 'text/javascript; charset=utf-8'],
  ['/style.css', 'style.css', 'text/css; charset=utf-8'],
  ['/icon.svg', 'icon.svg', 'image/svg+xml'],
] as const;

/** Each page keeps one connection open, and a browser allows six per server. Two are reserved for queries. */
const MAX_PAGES = 4;

/** Starts a daemon if none is running. Reconnections do not autostart, so they never undo `cordon stop`. */
async function createQueryContext(options: ConsoleOptions): Promise<QueryContext> {
  const { socket } = resolveDaemonPaths();
  await using initialClient = await connect({ socket });
  const { roles } = await initialClient.call('hello', {});
  const cordon = await connect({ socket, autostart: false });
  const files = new DaemonFiles(cordon);
  if (roles.includes('owner')) await files.authorize();
  else if (options.metrics) throw new Refusal('FORBIDDEN', "--metrics requires an owner's token in CORDON_TOKEN");
  return { socket, cordon, files };
}

/** Serves the page and its queries. It sets no cookie, because a browser shares cookies between the ports of a host. */
export async function startConsole(options: ConsoleOptions): Promise<{ port: number; createLoginUrl(): string }> {
  const context = await createQueryContext(options);
  const tokens = new SessionTokens();
  const assets = new Map<string, { type: string; body: Buffer }>(
    STATIC_ASSETS.map(([path, file, type]) => [
      path,
      { type, body: readFileSync(join(INSTALL_DIRECTORY, 'dist/console', file)) },
    ]),
  );
  let pageCount = 0;

  async function serveHealth(response: ServerResponse): Promise<void> {
    const health = await requestHealth(context.socket);
    sendJson(response, health?.ok ? 200 : 503, { running: health !== undefined, ok: false, ...health });
  }

  async function serveMetrics(response: ServerResponse): Promise<void> {
    if (!options.metrics) throw new HttpError(404, 'NOT_FOUND', 'Start the console with --metrics.');
    const { CONTENT_TYPE, formatMetrics } = await import('../prometheus.ts');
    const { metrics } = await context.cordon.call('metrics', {});
    sendResponse(response, 200, CONTENT_TYPE, await formatMetrics(metrics));
  }

  async function serveLiveEvents(response: ServerResponse): Promise<void> {
    if (pageCount >= MAX_PAGES)
      throw new HttpError(429, 'BUSY', `The limit of ${MAX_PAGES} open pages is reached. Close a page.`);
    pageCount++;
    await streamLiveEvents(response, context.socket);
    pageCount--;
  }

  async function serveApi(name: string, request: IncomingMessage, response: ServerResponse): Promise<void> {
    const token = getBearerToken(request);
    const session = name === 'session' ? tokens.redeemLoginToken(token) : tokens.hasSession(token) && token;
    if (!session)
      throw new HttpError(401, 'SIGNED_OUT', 'The token is invalid, expired or already used. Open a new console link.');
    if (name === 'session') sendJson(response, 200, { session });
    else if (name === 'live') await serveLiveEvents(response);
    else if (isQuery(name)) sendJson(response, 200, await runQuery(context, name, await readJsonBody(request)));
    else throw new HttpError(404, 'NOT_FOUND', `Unknown query "${name}".`);
  }

  const port = await listenOnLoopback(options.port ?? 0, async (request, response) => {
    const [path = ''] = (request.url ?? '').split('?', 1);
    if (request.method === 'POST' && path.startsWith('/api/')) return serveApi(path.slice(5), request, response);
    if (request.method !== 'GET' && request.method !== 'HEAD')
      throw new HttpError(405, 'INVALID_REQUEST', `Method ${String(request.method)} is not allowed: use GET.`);
    const asset = assets.get(path);
    if (asset) sendResponse(response, 200, asset.type, asset.body);
    else if (path === '/healthz') await serveHealth(response);
    else if (path === '/metrics') await serveMetrics(response);
    else throw new HttpError(404, 'NOT_FOUND', `Unknown path "${path}".`);
  });
  // The token is in the URL fragment, which a browser does not send to the server.
  return { port, createLoginUrl: () => `http://127.0.0.1:${port}/#token=${tokens.issueLoginToken()}` };
}
