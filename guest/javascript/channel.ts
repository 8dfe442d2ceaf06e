import { writeSync } from 'node:fs';
import { Socket } from 'node:net';
import { GUEST_FD, MAX_GUEST_LINE_BYTES } from '../../src/common/guest-messages.ts';
import type { DaemonMessage, Evaluation, EvaluationResult } from '../../src/common/guest-messages.ts';
import { splitLines } from '../../src/common/protocol/line-splitter.ts';
import type { JobError } from '../../src/common/protocol/results.ts';
import type { Json } from '../../src/common/protocol/wire.ts';
import { createJobError } from './errors.ts';
import { createToolError } from './tools.ts';
import { createTooLargeError } from './values.ts';

/** How an evaluation ended. `value` is JSON text. */
export type EvaluationOutcome =
  { type: 'exited'; value: string } | { type: EvaluationResult['outcome']; error: JobError };

export interface Guest {
  evaluateRequest(request: Evaluation): void;
  interruptCall(): void;
}

const SLEEP_BUFFER = new Int32Array(new SharedArrayBuffer(4));

/** Blocks until all of `text` is written, even if `fd` is non-blocking. */
export function writeFully(fd: number, text: string): void {
  const bytes = Buffer.from(text);
  for (let offset = 0; offset < bytes.length;) {
    try {
      offset += writeSync(fd, bytes, offset);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== 'EAGAIN') throw error;
      Atomics.wait(SLEEP_BUFFER, 0, 0, 0.2);
    }
  }
}

function sendLine(line: string): boolean {
  if (Buffer.byteLength(line) >= MAX_GUEST_LINE_BYTES) return false;
  writeFully(GUEST_FD, `${line}\n`);
  return true;
}

/** The guest side of the control protocol. */
export class Channel {
  readonly #socket = new Socket({ fd: GUEST_FD, readable: true, writable: false });
  readonly #pendingCalls = new Map<number, { resolve(value: Json): void; reject(error: Error): void }>();
  /** Never reset, so that a late tool result cannot match a call of the next evaluation. */
  #lastCallId = 0;
  #startCpuUsage: NodeJS.CpuUsage | undefined;
  #shouldKeepProcessAlive = true;

  serveRequests(guest: Guest): void {
    const onLine = (text: string): void => this.#handleMessage(JSON.parse(text) as DaemonMessage, guest);
    this.#socket.on('data', splitLines(Infinity, { onLine, onOverflow: () => undefined }));
    this.#socket.on('error', () => process.exit(1)).on('end', () => process.exit());
    sendLine('{"type":"ready"}');
  }

  /** Unrefs the socket, so that it keeps the process alive only while a tool call is pending. */
  unrefSocket(): void {
    this.#shouldKeepProcessAlive = false;
    this.#socket.unref();
  }

  callTool(name: string, args: string): Promise<Json> {
    return new Promise((resolve, reject) => {
      if (!this.#startCpuUsage) throw createToolError(`Cannot call tools.${name}: no evaluation is in progress.`);
      const callId = ++this.#lastCallId;
      const line = `{"type":"tool","call":${callId},"name":${JSON.stringify(name)},"args":${args}}`;
      if (!sendLine(line)) throw createTooLargeError("The tool's argument");
      this.#pendingCalls.set(callId, { resolve, reject });
      this.#socket.ref();
    });
  }

  sendOutcome(
    outcome: EvaluationOutcome,
    details: Pick<EvaluationResult, 'reusable' | 'exitCode'> & { peakMemory?: number },
  ): void {
    const { user, system } = process.cpuUsage(this.#startCpuUsage);
    const fields: Omit<EvaluationResult, 'value'> = {
      type: 'done',
      outcome: outcome.type,
      error: 'error' in outcome ? outcome.error : null,
      images: [],
      cpuTime: (user + system) / 1000,
      ...details,
      peakMemory: details.peakMemory ?? process.resourceUsage().maxRSS * 1024,
    };
    if (!sendLine(`${JSON.stringify(fields).slice(0, -1)},"value":${'value' in outcome ? outcome.value : 'null'}}`)) {
      const { name, message } = createTooLargeError('The value');
      this.sendOutcome({ type: 'threw', error: createJobError(name, message) }, { ...details, exitCode: undefined });
    }
    this.#startCpuUsage = undefined;
    for (const call of this.#pendingCalls.values())
      call.reject(createToolError('The call ended before the tool returned a result.'));
    this.#pendingCalls.clear();
  }

  #handleMessage(message: DaemonMessage, guest: Guest): void {
    if (message.type === 'eval') {
      this.#startCpuUsage = process.cpuUsage();
      guest.evaluateRequest(message);
    } else if (message.type === 'interrupt') {
      guest.interruptCall();
    } else {
      const call = this.#pendingCalls.get(message.call);
      this.#pendingCalls.delete(message.call);
      if (this.#pendingCalls.size === 0 && !this.#shouldKeepProcessAlive) this.#socket.unref();
      if (message.error === undefined) call?.resolve(message.value ?? null);
      else call?.reject(createToolError(message.error));
    }
  }
}
