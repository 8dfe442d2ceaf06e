import type { Socket } from 'node:net';

/** Aborts `socket`. Unlike FIN, a TCP RST signals to the peer that the stream is incomplete. */
export function resetSocket(socket: Socket): void {
  if (socket.destroyed) return;
  // resetAndDestroy() requires a plain TCP socket that is not shutting down.
  if ('encrypted' in socket || socket.remoteFamily === undefined || socket.writableEnded) socket.destroy();
  else socket.resetAndDestroy();
}
