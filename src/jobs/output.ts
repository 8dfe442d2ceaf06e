import { StringDecoder } from 'node:string_decoder';
import type { RunResult, StreamName } from '../common/protocol/results.ts';
import { OutputBuffer, truncateOutput } from '../sandbox/stdio/output-buffer.ts';

export type Encoding = 'utf8' | 'base64';

/** The destination of a run's stdout and stderr. */
export interface Output {
  /** Returns a promise to signal backpressure. The caller must not write again until that promise resolves. */
  write(stream: StreamName, chunk: Buffer): Promise<void> | undefined;
  finish(): Pick<RunResult, 'stdout' | 'stderr' | 'truncated'>;
}

export const EMPTY_OUTPUT = { stdout: '', stderr: '', truncated: false };

export function createBufferedOutput(maxBytes: number, encoding: Encoding): Output {
  const buffers = { stdout: new OutputBuffer(maxBytes), stderr: new OutputBuffer(maxBytes) };
  return {
    write(stream, chunk) {
      buffers[stream].append(chunk);
      return undefined;
    },
    finish() {
      const { stdout, stderr, truncated } = truncateOutput(buffers.stdout, buffers.stderr, maxBytes);
      return { stdout: stdout.toString(encoding), stderr: stderr.toString(encoding), truncated };
    },
  };
}

/** Passes each chunk to `sendData` immediately. A UTF-8 character is never split across two calls. */
export function createStreamedOutput(
  sendData: (stream: StreamName, data: string) => Promise<void> | undefined,
  encoding: Encoding,
): Output {
  const decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };
  const sendNonEmptyData = (stream: StreamName, data: string): Promise<void> | undefined =>
    data ? sendData(stream, data) : undefined;
  return {
    write: (stream, chunk) =>
      sendNonEmptyData(stream, encoding === 'utf8' ? decoders[stream].write(chunk) : chunk.toString(encoding)),
    finish() {
      for (const stream of ['stdout', 'stderr'] as const) void sendNonEmptyData(stream, decoders[stream].end());
      return EMPTY_OUTPUT;
    },
  };
}
