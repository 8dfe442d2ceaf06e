import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { join, normalize } from 'node:path';

/** The port is fixed, because lock files record it. It is free, because the network namespace is new. */
export const REGISTRY_URL = 'http://127.0.0.1:4873';

const INDEX_CONTENT_TYPES = { npm: 'application/json', python: 'text/html' };

/**
 * Serves `directory`, with the file `.index` for a subdirectory. `takeCounts()` returns and resets the counts, in which
 * a download is a package's archive, as opposed to its metadata.
 */
export async function startRegistry(directory) {
  const createCounts = () => ({ requestCount: 0, downloadCount: 0, byteCount: 0, authorizedCount: 0 });
  let counts = createCounts();
  const server = createServer(async (request, response) => {
    const path = normalize(decodeURIComponent(new URL(request.url, REGISTRY_URL).pathname));
    const readBody = (name) => readFile(join(directory, path, name)).catch(() => undefined);
    const indexBody = await readBody('.index');
    const body = indexBody ?? (await readBody(''));
    counts.requestCount++;
    if (request.headers.authorization) counts.authorizedCount++;
    if (body && request.method === 'GET') {
      counts.byteCount += body.length;
      if (/\.(tgz|whl|crate|zip|jar)$/.test(path) && !indexBody) counts.downloadCount++;
    }
    response.writeHead(body ? 200 : 404, {
      'content-type': indexBody ? INDEX_CONTENT_TYPES[path.split('/')[1]] : 'application/octet-stream',
      'content-length': body?.length ?? 0,
      // The lifetimes that public registries give to metadata and to archives.
      'cache-control': indexBody ? 'public, max-age=300' : 'public, max-age=31557600, immutable',
    });
    response.end(body);
  });
  const { hostname, port } = new URL(REGISTRY_URL);
  await once(server.listen(port, hostname), 'listening');
  return {
    takeCounts() {
      const takenCounts = counts;
      counts = createCounts();
      return takenCounts;
    },
    async [Symbol.asyncDispose]() {
      server.close().closeAllConnections();
      await once(server, 'close');
    },
  };
}
