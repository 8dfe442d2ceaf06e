import { isIP } from 'node:net';
import { isLoopback } from '../../policy/network/address-classes.ts';
import { parseTarget, formatTarget, type Target } from '../../policy/network/destination.ts';
import { DeniedError } from '../connection-tracker.ts';
import { MAX_HEADER_BYTES } from './http1-wire.ts';

const REQUEST_LINE_PATTERN = /^([\w!#$%&'*+.^`|~-]+) ([!-~\x80-\xff]+) HTTP\/1\.[01]$/;
const HEADER_LINE_PATTERN = /^([\w!#$%&'*+.^`|~-]+):([\t -~\x80-\xff]*)$/;

/** Throws DeniedError unless `names` is exactly `target.host`, since the name selects the server's virtual host. */
export function checkHostName(target: Target, fieldName: string, names: readonly (string | undefined)[]): void {
  const matchesTarget = (name = ''): boolean => {
    const host = parseTarget(name, target.port)?.host ?? '';
    return host === target.host || (isLoopback(target.host) && isLoopback(host));
  };
  if (names.length === 1 && matchesTarget(names[0])) return;
  const quotedNames = JSON.stringify(names.join(', ').slice(0, 256)).replace(/[^ -~]/g, '?');
  throw new DeniedError({
    rule: 'guard: one name for each connection',
    hint: `A connection to ${formatTarget(target)} sent ${quotedNames} as its ${fieldName}. Connect to that host name instead, and add it to network.allow.`,
  });
}

/** Checks that `hosts`, the Host header values, and any host in `path`, which overrides them, match `target`. */
export function checkRequest(target: Target, method: string, path: string, hosts: readonly string[]): void {
  checkHostName(target, 'Host', hosts);
  if (method !== 'CONNECT' && /^[/*]/.test(path)) return;
  const pathHost = method === 'CONNECT' ? `CONNECT ${path}` : /^https?:\/\/([^/?]*)/.exec(path)?.[1];
  checkHostName(target, 'request target', [pathHost]);
}

/** False for an IP address or localhost, which have no virtual host name to check. */
export const hasHostName = ({ host }: Target): boolean => !isIP(host) && host !== 'localhost';

export const createProtocolError = (target: Target, description: string): DeniedError =>
  new DeniedError({
    rule: 'guard: web traffic only',
    hint: `A connection to ${formatTarget(target)} sent ${description}, so the gateway could not check the requested host. Ports 80 and 443, and a secret's hosts, accept only HTTP and TLS.`,
  });

/**
 * Parses and checks each request of a plain HTTP/1 connection, whose responses are forwarded unparsed. Denies any
 * message framing that two parsers could interpret differently.
 */
export class RequestChecker {
  /** Set at an Upgrade request to that request and all later bytes. push() does not return these bytes. */
  upgradeBytes: Buffer | undefined;
  readonly #target: Target;
  readonly #countRequest: () => void;
  readonly #checkRequest: typeof checkRequest;
  #parserState: 'head' | 'size' | 'chunk end' | 'trailer' = 'head';
  #remainingBodyBytes = 0;
  #bufferedBytes: Buffer = Buffer.alloc(0);

  constructor(target: Target, countRequest: () => void, requestCheck = checkRequest) {
    this.#checkRequest = requestCheck;
    this.#target = target;
    this.#countRequest = countRequest;
  }

  /** Returns the bytes that passed the checks, and buffers an incomplete head or line. Throws DeniedError. */
  push(chunk: Buffer): Buffer {
    const data = this.#bufferedBytes.length > 0 ? Buffer.concat([this.#bufferedBytes, chunk]) : chunk;
    let offset = 0;
    while (offset < data.length) {
      const skippedBytes = Math.min(this.#remainingBodyBytes, data.length - offset);
      this.#remainingBodyBytes -= skippedBytes;
      offset += skippedBytes;
      const isHead = this.#parserState === 'head';
      const delimiter = isHead ? '\r\n\r\n' : '\r\n';
      const delimiterOffset = data.indexOf(delimiter, offset);
      if ((delimiterOffset === -1 ? data.length : delimiterOffset) - offset > MAX_HEADER_BYTES)
        throw createProtocolError(this.#target, 'headers larger than 64KB');
      if (delimiterOffset === -1 && data.includes('\n\n', offset))
        throw createProtocolError(this.#target, 'lines that do not end in CR LF');
      if (delimiterOffset === -1) break;
      const text = data.toString('latin1', offset, delimiterOffset);
      if (!isHead) this.#readChunkLine(text);
      else if (this.#readHead(text) === 'upgrade') {
        this.upgradeBytes = data.subarray(offset);
        break;
      }
      offset = delimiterOffset + delimiter.length;
    }
    this.#bufferedBytes = data.subarray(offset);
    return data.subarray(0, offset);
  }

  #readHead(text: string): 'upgrade' | 'request' {
    const [requestLine = '', ...lines] = text.replace(/^\r\n/, '').split('\r\n');
    const [, method, path] = REQUEST_LINE_PATTERN.exec(requestLine) ?? [];
    const headers = lines.map((line) => HEADER_LINE_PATTERN.exec(line));
    if (!method || !path || headers.includes(null)) throw createProtocolError(this.#target, 'a malformed request');
    const getValues = (name: string): string[] =>
      headers.flatMap((header) => (header?.[1]?.toLowerCase() === name ? [header[2]?.trim() ?? ''] : []));
    this.#checkRequest(this.#target, method, path, getValues('host'));
    if (getValues('upgrade').length > 0) return 'upgrade';
    const [contentLengths, codings] = [getValues('content-length'), getValues('transfer-encoding')];
    const isChunked = codings[0]?.toLowerCase() === 'chunked' && requestLine.endsWith('1.1');
    const hasValidFraming = codings.length > 0 ? isChunked : /^\d{1,15}$/.test(contentLengths[0] ?? '0');
    if (contentLengths.length + codings.length > 1 || !hasValidFraming)
      throw createProtocolError(this.#target, 'a request whose length is ambiguous');
    this.#countRequest();
    this.#remainingBodyBytes = Number(contentLengths[0] ?? 0);
    if (isChunked) this.#parserState = 'size';
    return 'request';
  }

  #readChunkLine(line: string): void {
    if (this.#parserState === 'size' && /^[\da-f]{1,12}(;[ -~]*)?$/i.test(line)) {
      this.#remainingBodyBytes = parseInt(line, 16);
      this.#parserState = this.#remainingBodyBytes > 0 ? 'chunk end' : 'trailer';
    } else if (this.#parserState !== 'size' && line === '') {
      this.#parserState = this.#parserState === 'trailer' ? 'head' : 'size';
    } else if (this.#parserState !== 'trailer' || !HEADER_LINE_PATTERN.test(line)) {
      throw createProtocolError(this.#target, 'a malformed chunk');
    }
  }
}
