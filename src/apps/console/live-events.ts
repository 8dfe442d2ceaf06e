import type { ServerResponse } from 'node:http';
import { connect } from '../../client/cordon.ts';
import type { LiveEvent } from './api.ts';
import { toErrorInfo } from './http.ts';

/**
 * Streams the daemon's watch updates to one page as NDJSON. Backpressure from the page propagates to the daemon, which
 * then drops updates, so nothing is buffered here.
 */
export async function streamLiveEvents(response: ServerResponse, socket: string): Promise<void> {
  const disconnectController = new AbortController();
  response.on('close', () => disconnectController.abort()).writeHead(200, { 'content-type': 'application/x-ndjson' });
  const sendEvent = (event: LiveEvent): Promise<void> | undefined =>
    response.write(`${JSON.stringify(event)}\n`)
      ? undefined
      : new Promise((resolve) => response.once('drain', resolve));
  try {
    await using cordon = await connect({ socket, autostart: false });
    const [identity, { daemon }] = await Promise.all([cordon.call('hello', {}), cordon.call('version', {})]);
    void sendEvent({ type: 'connected', identity, version: daemon });
    await cordon.watch((update) => sendEvent({ type: 'update', ...update }), { signal: disconnectController.signal });
    void sendEvent({ type: 'offline', code: 'NO_DAEMON', message: 'the daemon has stopped' });
  } catch (error) {
    void sendEvent({ type: 'offline', ...toErrorInfo(error) });
  }
  response.end();
}
