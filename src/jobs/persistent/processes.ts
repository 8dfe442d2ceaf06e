import { Refusal } from '../../common/protocol/refusal.ts';
import type { ProcessInfo, RunResult, StreamName } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { EMPTY_OUTPUT, type Output } from '../output.ts';
import type { Run } from '../run.ts';
import { OutputLog } from './output-log.ts';

/** Above this count, the oldest finished processes are evicted with their output. */
const MAX_FINISHED_PROCESSES = 64;

/** A command that keeps running in its sandbox after the request that started it has returned. */
export class BackgroundProcess implements Output {
  readonly run: Run;
  readonly logs: Record<StreamName, OutputLog>;
  readonly #argv: readonly string[];
  readonly #exitResolvers = Promise.withResolvers<undefined>();
  #result: RunResult | null = null;

  constructor(run: Run, argv: readonly string[], maxOutputBytes: number) {
    this.run = run;
    this.#argv = argv;
    this.logs = { stdout: new OutputLog(maxOutputBytes), stderr: new OutputLog(maxOutputBytes) };
  }

  get info(): ProcessInfo {
    // MAX_RETAINED_BYTES can truncate the logs after the process has ended, so `truncated` is recomputed.
    const result = this.#result && { ...this.#result, truncated: this.#result.truncated || this.finish().truncated };
    return { process: this.run.id, argv: [...this.#argv], running: result === null, result };
  }

  write(stream: StreamName, chunk: Buffer): undefined {
    this.logs[stream].append(chunk);
  }

  finish(): typeof EMPTY_OUTPUT {
    return { ...EMPTY_OUTPUT, truncated: this.logs.stdout.droppedBytes + this.logs.stderr.droppedBytes > 0 };
  }

  setResult(result: RunResult): void {
    this.#result = result;
    for (const log of Object.values(this.logs)) log.end();
    this.#exitResolvers.resolve(undefined);
  }

  async waitForExit(timeoutMs: number | undefined): Promise<ProcessInfo> {
    const timeoutResolvers = Promise.withResolvers<undefined>();
    using _timer = timeoutMs === undefined ? undefined : setTimeout(timeoutResolvers.resolve, timeoutMs, undefined);
    await Promise.race([this.#exitResolvers.promise, timeoutResolvers.promise]);
    return this.info;
  }
}

export class ProcessTable {
  readonly #processes = new Map<string, BackgroundProcess>();
  readonly #resources = new Map<string, DisposableStack>();
  #isClosed = false;

  /** `resources` and the process's output are released when it is evicted or the sandbox closes. */
  addProcess(process: BackgroundProcess, resources: DisposableStack): void {
    for (const log of Object.values(process.logs)) resources.use(log);
    if (this.#isClosed) {
      resources.dispose();
      return;
    }
    const finishedProcesses = [...this.#processes.values()].filter(({ info }) => !info.running);
    for (const { run } of finishedProcesses.slice(0, -MAX_FINISHED_PROCESSES)) this.#removeProcess(run.id);
    this.#processes.set(process.run.id, process);
    this.#resources.set(process.run.id, resources);
  }

  getProcess(id: string): BackgroundProcess {
    const process = this.#processes.get(id);
    if (!process) throw new Refusal('NOT_FOUND', `The sandbox has no process ${quoteText(id)}.`);
    return process;
  }

  listProcesses(): ProcessInfo[] {
    return [...this.#processes.values()].map(({ info }) => info);
  }

  close(): void {
    this.#isClosed = true;
    for (const id of this.#processes.keys()) this.#removeProcess(id);
  }

  #removeProcess(id: string): void {
    this.#resources.get(id)?.dispose();
    this.#resources.delete(id);
    this.#processes.delete(id);
  }
}
