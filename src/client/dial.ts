import { once } from 'node:events';
import { lstatSync, statSync } from 'node:fs';
import { createConnection } from 'node:net';
import type { Health } from '../common/protocol/monitoring.ts';
import { getErrorCode, getErrorMessage } from '../common/protocol/refusal.ts';
import type { Method, Params } from '../common/protocol/requests.ts';
import type { Results } from '../common/protocol/responses.ts';
import { sanitizeTraceparent } from '../common/protocol/trace-context.ts';
import { Connection } from './connection.ts';
import { DaemonError } from './daemon-error.ts';

export interface Handshake {
  readonly connection: Connection;
  readonly version: Results['version'];
}

/** The socket is missing or stale, or the daemon exited before it responded. */
const NO_LISTENER_CODES = ['ENOENT', 'ECONNREFUSED', 'ECONNRESET', 'CONNECTION_LOST'];
const HANDSHAKE_TIMEOUT_MS = 30_000;

/** The socket's owner receives the caller's code, environment and secrets, and enforces the policy. */
function assertTrustedOwner(path: string): void {
  for (const { uid } of [lstatSync(path), statSync(path)]) {
    if (uid === 0 || uid === process.geteuid?.() || String(uid) === process.env.CORDON_DAEMON_UID) continue;
    const message = `${path} is owned by uid ${uid}; expected the current user, root or CORDON_DAEMON_UID`;
    throw new DaemonError('UNTRUSTED_SOCKET', message);
  }
}

/** Sends a handshake request, and closes `connection` if it fails. */
function sendHandshake<M extends Method>(connection: Connection, method: M, params: Params<M>): Promise<Results[M]> {
  return connection.call(method, params).catch((error: unknown) => {
    connection.close();
    throw error;
  });
}

async function performHandshake(path: string): Promise<Handshake> {
  assertTrustedOwner(path);
  const socket = createConnection({ path });
  await once(socket, 'connect');
  const connection = new Connection(socket);
  const timer = setTimeout(() => {
    const message = `the daemon at ${path} did not respond within ${HANDSHAKE_TIMEOUT_MS / 1000} seconds`;
    connection.close(new DaemonError('DAEMON_FAILED', message));
  }, HANDSHAKE_TIMEOUT_MS);
  return { connection, version: await sendHandshake(connection, 'version', {}).finally(() => clearTimeout(timer)) };
}

/** Connects to the socket at `path` and performs the handshake. Returns undefined if no daemon is listening. */
export async function dialDaemon(path: string): Promise<Handshake | undefined> {
  try {
    return await performHandshake(path);
  } catch (error) {
    if (NO_LISTENER_CODES.includes(getErrorCode(error) ?? '')) return undefined;
    if (!(error instanceof Error && 'syscall' in error)) throw error;
    throw new DaemonError('DAEMON_FAILED', `cannot connect to the daemon: ${getErrorMessage(error)}`, { cause: error });
  }
}

/** Sends `hello` with `token` and `traceparent`, omitting empty ones. Closes the connection if that fails. */
export async function sendHello(
  connection: Connection,
  token = process.env.CORDON_TOKEN,
  traceparent = sanitizeTraceparent(process.env.TRACEPARENT),
): Promise<void> {
  if (!token && !traceparent) return;
  await sendHandshake(connection, 'hello', { ...(token && { token }), ...(traceparent && { traceparent }) });
}

/** Returns undefined if no daemon is listening. Starts none, and sends no token, so it writes no audit record. */
export async function requestHealth(socket: string): Promise<Health | undefined> {
  const connection = (await dialDaemon(socket))?.connection;
  return connection?.call('health', {}).finally(() => connection.close());
}
