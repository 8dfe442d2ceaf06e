import type net from 'node:net';

/** The protocol that a client's first bytes indicate. */
export type DetectedProtocol =
  | { readonly kind: 'tls'; readonly serverName: string | undefined; readonly protocols: readonly string[] }
  | { readonly kind: 'http' | 'http2' | 'other' | 'malformed' | 'empty' };

const MAX_SNIFF_BYTES = 64 * 1024;
const [TLS_HANDSHAKE, CLIENT_HELLO, SNI_EXTENSION, ALPN_EXTENSION] = [22, 1, 0, 16];

/** Reads length-prefixed TLS vectors. Throws RangeError if the input is truncated. */
class VectorReader {
  #remainingBytes: Buffer;

  constructor(bytes: Buffer) {
    this.#remainingBytes = bytes;
  }

  get isEmpty(): boolean {
    return this.#remainingBytes.length === 0;
  }

  readBytes(length: number): Buffer {
    if (length > this.#remainingBytes.length)
      throw new RangeError(`cannot read ${length} bytes: ${this.#remainingBytes.length} remain`);
    const bytes = this.#remainingBytes.subarray(0, length);
    this.#remainingBytes = this.#remainingBytes.subarray(length);
    return bytes;
  }

  readVector(prefixLength: number): Buffer {
    return this.readBytes(this.readBytes(prefixLength).readUIntBE(0, prefixLength));
  }
}

function parseClientHello(body: Buffer): DetectedProtocol {
  const clientHello = new VectorReader(body);
  clientHello.readBytes(2 + 32); // version, random
  for (const prefixLength of [1, 2, 1]) clientHello.readVector(prefixLength); // session, ciphers, compression
  const extensions = new VectorReader(clientHello.isEmpty ? Buffer.alloc(0) : clientHello.readVector(2));
  const serverNames: string[] = [];
  const protocols: string[] = [];
  while (!extensions.isEmpty) {
    const type = extensions.readBytes(2).readUInt16BE();
    const data = extensions.readVector(2);
    if (type !== SNI_EXTENSION && type !== ALPN_EXTENSION) continue;
    for (const list = new VectorReader(new VectorReader(data).readVector(2)); !list.isEmpty;) {
      if (type === SNI_EXTENSION) list.readBytes(1); // name_type
      const name = list.readVector(type === ALPN_EXTENSION ? 1 : 2).toString('latin1');
      (type === ALPN_EXTENSION ? protocols : serverNames).push(name);
    }
  }
  // With two server names, the server might use the one that was not checked.
  return serverNames.length > 1 ? { kind: 'malformed' } : { kind: 'tls', serverName: serverNames[0], protocols };
}

/** Reassembles a ClientHello, which may span any number of TLS records. */
function reassembleClientHello(bytes: Buffer): DetectedProtocol | undefined {
  const fragments: Buffer[] = [];
  let offset = 0;
  while (offset + 5 <= bytes.length && bytes[offset] === TLS_HANDSHAKE) {
    const endOffset = offset + 5 + bytes.readUInt16BE(offset + 3);
    if (endOffset > bytes.length) break;
    fragments.push(bytes.subarray(offset + 5, endOffset));
    offset = endOffset;
  }
  const message = Buffer.concat(fragments);
  if (message.length < 4 || message.length < 4 + message.readUIntBE(1, 3)) {
    return offset < bytes.length && bytes[offset] !== TLS_HANDSHAKE ? { kind: 'malformed' } : undefined;
  }
  try {
    if (message[0] !== CLIENT_HELLO) return { kind: 'malformed' };
    return parseClientHello(new VectorReader(message.subarray(1)).readVector(3));
  } catch {
    return { kind: 'malformed' };
  }
}

/**
 * Returns undefined if more bytes are needed. A partial request line counts as incomplete only if `isHttpOrTlsOnly`, since
 * in another protocol it could be a complete message.
 */
export function sniffProtocol(bytes: Buffer, isHttpOrTlsOnly: boolean): DetectedProtocol | undefined {
  if (bytes[0] === TLS_HANDSHAKE && (bytes[1] ?? 3) === 3) return reassembleClientHello(bytes);
  const lineEndOffset = bytes.indexOf('\n');
  const line = bytes.toString('latin1', 0, lineEndOffset === -1 ? 32 : lineEndOffset);
  if (lineEndOffset === -1) return isHttpOrTlsOnly && /^[A-Z_-]+( |$)/i.test(line) ? undefined : { kind: 'other' };
  if (line === 'PRI * HTTP/2.0\r') return { kind: 'http2' };
  return { kind: /^\S+ \S+ HTTP\/1\.[01]\r?$/.test(line) ? 'http' : 'other' };
}

/** Leaves `client` paused with its data unconsumed. The kind is `empty` if EOF or `cancellation` precedes any data. */
export function detectProtocol(
  client: net.Socket,
  isHttpOrTlsOnly: boolean,
  cancellation?: Promise<unknown>,
): Promise<DetectedProtocol> {
  return new Promise((resolve) => {
    let bytes: Buffer = Buffer.alloc(0);
    let readCount = 0;
    let isDone = false;
    const finishDetection = (protocol: DetectedProtocol): void => {
      if (isDone) return;
      isDone = true;
      client.off('data', onData).off('end', onEnd).off('close', onEnd).pause();
      if (!client.readableEnded) client.unshift(bytes);
      resolve(protocol);
    };
    const onEnd = (): void => finishDetection({ kind: bytes.length === 0 ? 'empty' : 'malformed' });
    const onData = (chunk: Buffer): void => {
      bytes = bytes.length > 0 ? Buffer.concat([bytes, chunk]) : chunk;
      // Each read parses from offset 0, so the read count is bounded too.
      const exceedsLimit = bytes.length > MAX_SNIFF_BYTES || ++readCount > 2048;
      const protocol = sniffProtocol(bytes, isHttpOrTlsOnly) ?? (exceedsLimit ? { kind: 'malformed' } : undefined);
      if (protocol) finishDetection(protocol);
    };
    client.on('data', onData).on('end', onEnd).on('close', onEnd).resume();
    if (client.readableEnded || client.destroyed) onEnd();
    void cancellation?.then(() => {
      if (bytes.length === 0) onEnd();
    });
  });
}
