import type { Params } from '../common/protocol/requests.ts';
import type { OutputSlice, ProcessInfo } from '../common/protocol/results.ts';
import { toBase64Chunks, type Source } from './chunks.ts';
import type { ConnectionPool } from './connection-pool.ts';

type ProcessOptions<M extends 'process.read' | 'process.wait'> = Omit<Params<M>, 'sandbox' | 'process'>;

/** A process in a sandbox that is independent of any connection. The daemon buffers its recent output. */
export class BackgroundProcess {
  readonly id: string;
  readonly #pool: ConnectionPool;
  readonly #idParams: { sandbox: string; process: string };

  constructor(pool: ConnectionPool, sandbox: string, id: string) {
    this.id = id;
    this.#pool = pool;
    this.#idParams = { sandbox, process: id };
  }

  /** Resolves when the data is written to the process's standard input, with false if that is closed. */
  async write(source: Source): Promise<boolean> {
    for await (const data of toBase64Chunks(source, 'stdin')) {
      if (!(await this.#pool.call('process.write', { ...this.#idParams, data, encoding: 'base64' })).open) return false;
    }
    return true;
  }

  /** Closes standard input. */
  async end(): Promise<void> {
    await this.#pool.call('process.write', { ...this.#idParams, end: true });
  }

  async signal(signal: NodeJS.Signals = 'SIGTERM'): Promise<void> {
    await this.#pool.call('process.signal', { ...this.#idParams, signal });
  }

  async resize(cols: number, rows: number): Promise<void> {
    await this.#pool.call('process.resize', { ...this.#idParams, cols, rows });
  }

  /** Returns the process's state when it exits, or when `timeout` expires. */
  wait(options: ProcessOptions<'process.wait'> = {}): Promise<ProcessInfo> {
    return this.#pool.call('process.wait', { ...options, ...this.#idParams });
  }

  /** Returns the buffered output from `offset`. If there is none, waits up to `wait` for some. */
  read(options: ProcessOptions<'process.read'> = {}): Promise<OutputSlice> {
    return this.#pool.call('process.read', { ...options, ...this.#idParams });
  }

  /** Yields output as it is produced, until the process exits. */
  async *follow(options: ProcessOptions<'process.read'> = {}): AsyncGenerator<OutputSlice> {
    for (let { offset } = options, hasEnded = false; !hasEnded;) {
      const slice = await this.read({ wait: '30s', ...options, offset });
      ({ next: offset, ended: hasEnded } = slice);
      if (slice.data) yield slice;
    }
  }
}
