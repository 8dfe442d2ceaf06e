import { Transform, type TransformCallback } from 'node:stream';
import type { Redaction, StreamRedactor } from '../../common/redaction/redactor.ts';

const [FIN_BIT, RSV_BITS, CONTROL_BIT, MASK_BIT] = [0x80, 0x70, 0x08, 0x80];
/** Frames are queued only while the redactor buffers a possible prefix of a secret. */
const MAX_QUEUED_FRAMES = 2 ** 17;

function parseFrameHeader(data: Buffer): { headerBytes: number; flags: number; payloadBytes: number } | undefined {
  if (data.length < 2) return undefined;
  const [flags, lengthByte] = [data.readUInt8(0), data.readUInt8(1)];
  if (flags & RSV_BITS || lengthByte & MASK_BIT || (flags & CONTROL_BIT && lengthByte > 125)) {
    throw new Error(`cannot redact secrets in an unsupported WebSocket frame (header 0x${data.toString('hex', 0, 2)})`);
  }
  if (lengthByte < 126) return { headerBytes: 2, flags, payloadBytes: lengthByte };
  const headerBytes = lengthByte === 126 ? 4 : 10;
  if (data.length < headerBytes) return undefined;
  const payloadBytes = lengthByte === 126 ? data.readUInt16BE(2) : Number(data.readBigUInt64BE(2));
  return { headerBytes, flags, payloadBytes };
}

/**
 * Redacts secrets in a server's WebSocket frames. A match may span the fragments of a message, and no data is buffered
 * past the end of a message. Redaction preserves length, so the frame headers are unchanged.
 */
export class FrameRedactor extends Transform {
  readonly #redaction: Redaction;
  readonly #redactor: StreamRedactor;
  /** Partly emitted frames. `prefix` precedes the payload, and `#redactor` has yet to return `pendingBytes` of it. */
  readonly #frameQueue: { prefix: Buffer | undefined; pendingBytes: number }[] = [];
  #unreadBytes: Buffer = Buffer.alloc(0);
  #currentFrame: { isFinal: boolean; remainingBytes: number } | undefined;

  constructor(redaction: Redaction) {
    super();
    this.#redaction = redaction;
    this.#redactor = redaction.createStream();
  }

  override _transform(chunk: Buffer, _encoding: string, done: TransformCallback): void {
    this.#unreadBytes = this.#unreadBytes.length > 0 ? Buffer.concat([this.#unreadBytes, chunk]) : chunk;
    try {
      while (this.#currentFrame ? this.#readPayload(this.#currentFrame) : this.#readHeader());
    } catch (error) {
      done(error as Error);
      return;
    }
    done();
  }

  #readBytes(length: number): Buffer {
    const bytes = this.#unreadBytes.subarray(0, length);
    this.#unreadBytes = this.#unreadBytes.subarray(length);
    return bytes;
  }

  #readHeader(): boolean {
    const header = parseFrameHeader(this.#unreadBytes);
    if (!header) return false;
    if (this.#frameQueue.length > MAX_QUEUED_FRAMES)
      throw new Error(`the server sent over ${MAX_QUEUED_FRAMES} WebSocket fragments within a possible secret`);
    const { headerBytes, flags, payloadBytes } = header;
    if (flags & CONTROL_BIT) {
      if (this.#unreadBytes.length < headerBytes + payloadBytes) return false;
      const frameParts = [this.#readBytes(headerBytes), this.#redaction.redactBytes(this.#readBytes(payloadBytes))];
      this.#frameQueue.push({ prefix: Buffer.concat(frameParts), pendingBytes: 0 });
      this.#emitFrames(Buffer.alloc(0));
    } else {
      this.#frameQueue.push({ prefix: this.#readBytes(headerBytes), pendingBytes: payloadBytes });
      this.#currentFrame = { isFinal: (flags & FIN_BIT) !== 0, remainingBytes: payloadBytes };
    }
    return true;
  }

  #readPayload(frame: { isFinal: boolean; remainingBytes: number }): boolean {
    const payload = this.#readBytes(frame.remainingBytes);
    frame.remainingBytes -= payload.length;
    this.#emitFrames(this.#redactor.push(payload));
    if (frame.remainingBytes > 0) return false;
    if (frame.isFinal) this.#emitFrames(this.#redactor.end());
    this.#currentFrame = undefined;
    return true;
  }

  #emitFrames(redactedBytes: Buffer): void {
    for (let frame = this.#frameQueue[0]; frame; frame = this.#frameQueue[0]) {
      const payload = redactedBytes.subarray(0, frame.pendingBytes);
      redactedBytes = redactedBytes.subarray(payload.length);
      if (frame.prefix) this.push(frame.prefix);
      if (payload.length > 0) this.push(payload);
      frame.prefix = undefined;
      frame.pendingBytes -= payload.length;
      if (frame.pendingBytes > 0) return;
      this.#frameQueue.shift();
    }
  }
}
