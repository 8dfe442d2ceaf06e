/** Maps each refusal code to its JSON-RPC error number. */
export const REFUSAL_CODES = {
  INVALID_REQUEST: -32602,
  INVALID_POLICY: -32001,
  NO_BACKEND: -32002,
  UNENFORCEABLE: -32003,
  FORBIDDEN: -32004,
  APPROVAL_DENIED: -32005,
  BUDGET_EXCEEDED: -32006,
  BUSY: -32007,
  NOT_FOUND: -32008,
  TOO_LARGE: -32009,
  AUDIT_UNAVAILABLE: -32010,
} as const;

export type RefusalCode = keyof typeof REFUSAL_CODES;

/** A rejected request. The message names the cause and, if there is one, the fix. */
export class Refusal extends Error {
  override readonly name = 'Refusal';
  readonly code: RefusalCode;
  /** Sent with `code` in the JSON-RPC error's `data`. */
  readonly details: Readonly<Record<string, unknown>>;

  constructor(code: RefusalCode, message: string, details: Record<string, unknown> = {}) {
    super(message);
    this.code = code;
    this.details = details;
  }
}

/** A refusal whose message describes the daemon's own files or secrets. Only an owner receives the message. */
export class PrivateRefusal extends Refusal {
  /** The message for other callers, if they can correct the cause themselves. It must contain no host path. */
  readonly publicMessage: string | undefined;

  constructor(code: RefusalCode, message: string, details?: Record<string, unknown>, publicMessage?: string) {
    super(code, message, details);
    this.publicMessage = publicMessage;
  }
}

export const getErrorMessage = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** The `code` of a system error, such as ENOENT. */
export const getErrorCode = (error: unknown): string | undefined =>
  error instanceof Error && 'code' in error && typeof error.code === 'string' ? error.code : undefined;

/** Returns the result of the synchronous `operation`, or undefined if it throws. */
export function ignoreError<T>(operation: () => T): T | undefined {
  try {
    return operation();
  } catch {
    return undefined;
  }
}
