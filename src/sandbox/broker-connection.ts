import { closeSync } from 'node:fs';
import { constants } from 'node:os';
import { isMac } from '../common/platform.ts';
import { createMemfd, receiveDescriptor, sendPacket, createSocketPair } from '../os/ffi/descriptors.ts';
import type { Observation } from '../workspace/rules/observation.ts';
import { createErrorVerdict, type Query, type Verdict } from '../workspace/rules/query.ts';
import { encodeFrame } from './launcher/frames.ts';

/** A job can suspend its supervisor with SIGSTOP, so the wait for a sweep needs a timeout. */
const SWEEP_TIMEOUT_MS = 1000;

export interface BrokerHandler extends Disposable {
  handleQuery(query: Query): Promise<Verdict> | Verdict;
  handleObservation(observation: Observation): void;
  /** Reports the pending denials. */
  flush(): void;
}

/** The connection to one job's broker. Queries arrive on the job's channel, and verdicts use a separate socket. */
export class BrokerConnection implements Disposable {
  /** While it is undefined, every query is refused. */
  #handler: BrokerHandler | undefined;
  #isDisposed = false;
  #socketFd: number | undefined;
  #hasQueried = false;
  #pendingSweep: PromiseWithResolvers<undefined> | undefined;

  /** Appends the broker's descriptors to `supervisorFds`, which takes ownership of them and of `lockFd`. */
  constructor(supervisorFds: number[], lockFd: number | undefined) {
    // Seatbelt enforces the file rules itself.
    if (isMac) return;
    const lock = lockFd ?? createMemfd();
    supervisorFds.push(lock);
    const [socketFd, brokerFd] = createSocketPair('packets');
    supervisorFds.splice(-1, 0, brokerFd);
    this.#socketFd = socketFd;
  }

  /** Whether the job has used a path in a guarded root. On macOS that is unknown. */
  get hasUsedRules(): boolean {
    return isMac || this.#hasQueried;
  }

  /** Takes ownership of `handler`. */
  setHandler(handler: BrokerHandler): void {
    if (this.#isDisposed) handler[Symbol.dispose]();
    else this.#handler = handler;
  }

  handleMessage(fields: readonly string[]): void {
    const [operation = '', flags, state = '', path = ''] = fields;
    if (operation === 'query') void this.#handleQuery(fields.slice(1));
    else if (operation === 'swept') this.#pendingSweep?.resolve(undefined);
    else this.#handler?.handleObservation({ operation, flags: Number(flags), state, path });
  }

  /** Calls `requestSweep` and waits for the broker's response. Returns at once if the job has used no guarded root. */
  async waitForSweep(requestSweep: () => void): Promise<void> {
    if (!this.#hasQueried || this.#socketFd === undefined) return;
    if (!this.#pendingSweep) requestSweep();
    const sweep = (this.#pendingSweep ??= Promise.withResolvers());
    const timer = setTimeout(sweep.resolve, SWEEP_TIMEOUT_MS, undefined);
    await sweep.promise;
    clearTimeout(timer);
    if (this.#pendingSweep === sweep) this.#pendingSweep = undefined;
  }

  flush(): void {
    this.#handler?.flush();
  }

  [Symbol.dispose](): void {
    if (this.#socketFd !== undefined) closeSync(this.#socketFd);
    this.#socketFd = undefined;
    this.#isDisposed = true;
    this.#pendingSweep?.resolve(undefined);
    this.#handler?.[Symbol.dispose]();
    this.#handler = undefined;
  }

  async #handleQuery(fields: readonly string[]): Promise<void> {
    const [operation = '', path = '', argument = '', flags, mode, processId, processName = '', hasFd] = fields;
    if (this.#socketFd === undefined) return;
    this.#hasQueried = true;
    using cleanup = new DisposableStack();
    let verdict = createErrorVerdict('EACCES');
    try {
      const fd = hasFd === '1' ? cleanup.adopt(receiveDescriptor(this.#socketFd), closeSync) : undefined;
      const numericFields = { flags: Number(flags), mode: Number(mode), processId: Number(processId) };
      const query = { operation, path, argument, ...numericFields, isGit: /^git(?:-|$)/.test(processName), fd };
      verdict = (await this.#handler?.handleQuery(query)) ?? verdict;
    } catch {
      // receiveDescriptor() fails at the daemon's descriptor limit. The verdict stays EACCES.
    }
    this.#sendVerdict(verdict, verdict.fd === undefined ? [] : [cleanup.adopt(verdict.fd, closeSync)]);
  }

  #sendVerdict({ code, fields = [] }: Verdict, fds: readonly number[]): void {
    if (this.#socketFd === undefined) return;
    const result = sendPacket(this.#socketFd, encodeFrame([code, ...fields]), fds);
    // The broker blocks until it receives a packet, so a failed send is followed by its errno.
    if (result < 0 && result !== -constants.errno.EPIPE) sendPacket(this.#socketFd, encodeFrame([result]), []);
  }
}
