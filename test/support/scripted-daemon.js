import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { schemasByMethod } from '../../src/common/protocol/requests.ts';
import { PROTOCOL_VERSION } from '../../src/common/protocol/wire.ts';

export const RUN_RESULT = {
  ...{ runId: 'r1', outcome: 'exited', exitCode: 0, signal: null, stdout: '', stderr: '', truncated: false },
  ...{ value: null, error: null, denials: [], backend: 'bubblewrap', policyHash: 'h' },
  usage: { wallTime: 1, cpuTime: 1, peakMemory: 1 },
};

export const waitForever = () => new Promise(() => {});

/**
 * A fake daemon, for conditions that the real one cannot produce on demand. It validates each request against the
 * protocol, records it, and responds with `script[method](params, peer)`.
 */
export async function startScriptedDaemon(t, script = {}) {
  const directory = mkdtempSync(join(tmpdir(), 'cordon-scripted-'));
  const socket = join(directory, 'cordon.sock');
  const methods = {
    version: () => ({ protocol: PROTOCOL_VERSION, daemon: '0.0.0', build: 'scripted' }),
    'policy.passes': () => ({ pattern: '^PASSED_' }),
    run: () => RUN_RESULT,
    ...script,
  };
  const receivedRequests = [];
  const peers = new Set();
  const server = createServer((peer) => {
    peers.add(peer);
    const sendMessage = (message) => peer.write(`${JSON.stringify({ jsonrpc: '2.0', ...message })}\n`);
    const lines = createInterface({ input: peer }).on('error', () => {});
    peer.on('error', () => {});
    lines.on('line', async (line) => {
      const { id, method, params } = JSON.parse(line);
      schemasByMethod[method].parse(params);
      receivedRequests.push({ method, params });
      const sendNotification = (name, fields) => sendMessage({ method: name, params: { id, runId: 'r1', ...fields } });
      try {
        sendMessage({ id, result: (await methods[method]?.(params, { sendNotification, socket: peer })) ?? {} });
      } catch ({ message, data }) {
        sendMessage({ id, error: { code: -32000, message, data } });
      }
    });
  });
  await once(server.listen(socket), 'listening');
  const disconnectPeers = () => peers.forEach((peer) => peer.destroy());
  t.teardown(() => {
    disconnectPeers();
    server.close();
    rmSync(directory, { recursive: true });
  });
  const getRequests = (name) => receivedRequests.filter(({ method }) => method === name).map(({ params }) => params);
  return { socket, directory, getRequests, disconnectPeers };
}
