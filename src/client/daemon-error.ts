export type DaemonErrorCode =
  'NO_DAEMON' | 'START_FAILED' | 'UNTRUSTED_SOCKET' | 'PROTOCOL_MISMATCH' | 'CONNECTION_LOST' | 'DAEMON_FAILED';

/** The daemon is unreachable or has failed. A request that it rejects throws `Refusal` instead. */
export class DaemonError extends Error {
  override readonly name = 'DaemonError';
  readonly code: DaemonErrorCode;

  constructor(code: DaemonErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** The connection was lost before the request was completely written, so a retry is safe. */
export class UndeliveredRequestError extends DaemonError {}
