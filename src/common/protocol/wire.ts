export const PROTOCOL_VERSION = 1;

/** The longest line that the daemon reads. Larger input is sent in chunks, with `run.stdin` or `files.upload`. */
export const MAX_REQUEST_BYTES = 32 * 2 ** 20;

/** The maximum nesting depth of a JSON value in a request or a result. */
export const MAX_JSON_DEPTH = 200;

/** The maximum size of a secret's value, in bytes. */
export const MAX_SECRET_BYTES = 64 * 1024;

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };

export type RequestId = string | number;
