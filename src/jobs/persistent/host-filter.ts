import { Transform, type TransformCallback } from 'node:stream';
import { MAX_HEADER_BYTES } from '../../network/http/http1-wire.ts';
import { type checkRequest, RequestChecker } from '../../network/http/request-checker.ts';
import { isLoopback } from '../../policy/network/address-classes.ts';
import { parseTarget, type Target } from '../../policy/network/destination.ts';

/** A browser script can set the HTTP method to any token of any length. */
const METHOD_PATTERN = /^[\w!#$%&'*+.^`|~-]+/.source;
const PARTIAL_METHOD_PATTERN = new RegExp(`${METHOD_PATTERN} ?$`);
const PARTIAL_REQUEST_LINE_PATTERN = new RegExp(`${METHOD_PATTERN} /[^ \\r\\n]*( [HTP/.01]{0,8}\\r?)?$`);
const REQUEST_LINE_PATTERN = new RegExp(`${METHOD_PATTERN} [^ \\r\\n]+ HTTP/1\\.[01]\\r\\n`);

export class ForbiddenHostError extends Error {
  readonly host: string;

  constructor(host: string) {
    super(`the Host header ${JSON.stringify(host.slice(0, 256))} is neither localhost nor a loopback address`);
    this.host = host.slice(0, 256);
  }
}

/** Allows names under `.localhost`: browsers resolve them without DNS, so DNS rebinding does not apply. */
const checkHostHeaders: typeof checkRequest = (target, _method, _path, headerValues) => {
  for (const value of headerValues) {
    const host = parseTarget(value, target.port)?.host ?? '';
    if (!isLoopback(host) && !host.endsWith('.localhost')) throw new ForbiddenHostError(value);
  }
};

/**
 * Passes a client's bytes unchanged, and fails at an HTTP/1 request that is malformed or whose Host is not loopback.
 * A stream that does not start with a request line is another protocol, which no web page can send, and is not inspected.
 */
export class HostFilter extends Transform {
  readonly #target: Target;
  #protocol: RequestChecker | 'unknown' | 'non-http' = 'unknown';
  /** While the protocol is unknown: the start of a possible request line, in latin1. */
  #prefix = '';
  /** The number of leading bytes of `#prefix`, and later of the checker's output, that were already forwarded. */
  #forwardedBytes = 0;

  constructor(target: Target) {
    super();
    this.#target = target;
  }

  override _transform(chunk: Buffer, _encoding: string, callback: TransformCallback): void {
    try {
      for (let remainingBytes = chunk; remainingBytes.length > 0;) remainingBytes = this.#consumeBytes(remainingBytes);
    } catch (error) {
      callback(error as Error);
      return;
    }
    callback();
  }

  override _flush(callback: TransformCallback): void {
    callback(null, Buffer.from(this.#prefix.slice(this.#forwardedBytes), 'latin1'));
  }

  /** Returns the bytes that must be consumed again, after a change of protocol. */
  #consumeBytes(bytes: Buffer): Buffer {
    if (this.#protocol === 'unknown') return this.#detectProtocol(bytes);
    if (this.#protocol === 'non-http') {
      this.#pushBytes(bytes);
      return Buffer.alloc(0);
    }
    this.#pushBytes(this.#protocol.push(bytes));
    const { upgradeBytes } = this.#protocol;
    if (!upgradeBytes) return Buffer.alloc(0);
    // The server may decline the upgrade, so the bytes after the headers are either HTTP or the new protocol.
    const headLength = upgradeBytes.indexOf('\r\n\r\n') + 4;
    this.#pushBytes(upgradeBytes.subarray(0, headLength));
    this.#protocol = 'unknown';
    return upgradeBytes.subarray(headLength);
  }

  #detectProtocol(bytes: Buffer): Buffer {
    const text = this.#prefix + bytes.toString('latin1');
    if (PARTIAL_METHOD_PATTERN.test(text)) {
      // In a non-HTTP protocol, `bytes` could be a complete message that awaits a reply, so it is not buffered.
      this.push(bytes);
      this.#prefix = text.slice(-2);
      this.#forwardedBytes = this.#prefix.length;
    } else if (PARTIAL_REQUEST_LINE_PATTERN.test(text)) {
      if (text.length > MAX_HEADER_BYTES) throw new Error(`the request line exceeds ${MAX_HEADER_BYTES} bytes`);
      this.#prefix = text;
    } else {
      const isHttp = REQUEST_LINE_PATTERN.test(text);
      this.#protocol = isHttp ? new RequestChecker(this.#target, () => undefined, checkHostHeaders) : 'non-http';
      this.#prefix = '';
      return Buffer.from(text, 'latin1');
    }
    return Buffer.alloc(0);
  }

  #pushBytes(bytes: Buffer): void {
    const skippedBytes = Math.min(this.#forwardedBytes, bytes.length);
    this.#forwardedBytes -= skippedBytes;
    if (bytes.length > skippedBytes) this.push(bytes.subarray(skippedBytes));
  }
}
