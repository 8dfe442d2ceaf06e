/** W3C Trace Context. A version after 00 may add fields, and ids of all zeros are invalid. */
export const TRACEPARENT_PATTERN =
  /^(?!ff|00.{53}.)[\da-f]{2}-(?!0{32})([\da-f]{32})-(?!0{16})([\da-f]{16})-[\da-f]{2}(?:-\S{0,200})?$/;

export interface Trace {
  traceId?: string;
  /** The caller's span. */
  spanId?: string;
}

/** Returns undefined for a malformed `traceparent`, which W3C Trace Context forbids propagating. */
export const sanitizeTraceparent = (traceparent: unknown): string | undefined =>
  typeof traceparent === 'string' ? TRACEPARENT_PATTERN.exec(traceparent)?.[0] : undefined;

export function parseTraceparent(traceparent: unknown): Trace | undefined {
  const match = typeof traceparent === 'string' ? TRACEPARENT_PATTERN.exec(traceparent) : null;
  return match ? { traceId: match[1], spanId: match[2] } : undefined;
}
