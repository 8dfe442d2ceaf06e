/** The isolate worker: runs each one-shot job in a new V8 isolate, or keeps one isolate for a REPL. */
import type { Evaluation } from '../../src/common/guest-messages.ts';
import { Channel, type Guest } from '../javascript/channel.ts';
import { Engine } from './engine.ts';
import { Session } from './session.ts';

/** The minimum `memoryLimit` that isolated-vm accepts. */
const MIN_MEMORY_MB = 8;
/** Above this RSS the worker is not reused: memory that the allocator retains would count against the next job. */
const MAX_RESIDENT_BYTES = 128 * 2 ** 20;

/** process.exit() would wait for the isolates' threads, which may be blocked or busy. */
const killProcess = (): boolean => process.kill(process.pid, 'SIGKILL');

class Worker implements Guest {
  readonly #engine: Engine;
  readonly #channel: Channel;
  #prewarmedSession: Session | undefined;
  #replSession: Session | undefined;

  constructor(engine: Engine, channel: Channel) {
    this.#engine = engine;
    this.#channel = channel;
  }

  async warmUpEngine(): Promise<void> {
    const session = this.#takeSession();
    await session.evaluateCode({
      code: 'const a = [1].map((b) => ({ b })); a.length + 1',
      input: null,
      tools: [],
      env: {},
    });
    session.close();
    this.#prewarmedSession = this.#takeSession();
  }

  evaluateRequest(request: Evaluation): void {
    void this.#runEvaluation(request);
  }

  interruptCall(): void {
    this.#replSession?.interruptCall();
  }

  #takeSession(): Session {
    const session = this.#prewarmedSession ?? new Session(this.#engine, this.#channel, false);
    this.#prewarmedSession = undefined;
    return session;
  }

  async #runEvaluation(request: Evaluation): Promise<void> {
    const session = request.isRepl
      ? (this.#replSession ??= new Session(this.#engine, this.#channel, true))
      : this.#takeSession();
    const { outcome, isDisposed, peakMemory } = await session.evaluateCode(request);
    const isAboveRssLimit = !request.isRepl && process.memoryUsage.rss() > MAX_RESIDENT_BYTES;
    this.#channel.sendOutcome(outcome, { reusable: !isDisposed && !isAboveRssLimit, peakMemory });
    if (request.isRepl && !isDisposed) return;
    if (request.isRepl) this.#replSession = undefined;
    session.close();
    // Deferred: the kernel often schedules the daemon on this core, where creating an isolate would delay the response.
    setTimeout(() => (this.#prewarmedSession ??= this.#takeSession()), 1);
  }
}

async function main(): Promise<void> {
  // The worker's warnings would appear in the job's stderr.
  process.removeAllListeners('warning');
  process.on('SIGINT', () => undefined);
  const memoryLimitMb = Number(process.argv[2]);
  if (!(memoryLimitMb > 0)) throw new Error(`memoryLimitMb must be positive, got "${process.argv[2]}".`);

  const channel = new Channel();
  const worker = new Worker(new Engine(Math.max(MIN_MEMORY_MB, Math.floor(memoryLimitMb))), channel);
  await worker.warmUpEngine();
  process.on('exit', (code) => code === 0 && killProcess());
  channel.serveRequests(worker);
}

void main();
