import { type ChildProcessWithoutNullStreams, spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { existsSync, mkdirSync, realpathSync, writeFileSync } from 'node:fs';
import { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { DaemonError } from '../../client/daemon-error.ts';
import { isWithin } from '../../os/paths.ts';

const POLL_INTERVAL_MS = 10;
const START_TIMEOUT_MS = 60_000;

export type FileTree = Readonly<Record<string, string | Uint8Array>>;

/** A daemon in a temporary directory. Both are removed when this process exits, at the latest. */
export class TestDaemon {
  readonly directory = join(realpathSync(tmpdir()), `cordon-${randomBytes(6).toString('hex')}`);
  readonly env = {
    CORDON_SOCKET: join(this.directory, 'socket'),
    CORDON_STATE_DIR: join(this.directory, 'state'),
    CORDON_CONFIG: join(this.directory, 'config/config.yaml'),
    CORDON_TOKEN: '',
  };
  readonly #reaper: ChildProcessWithoutNullStreams;
  readonly #closePromise: Promise<unknown[]>;
  #log = '';

  constructor() {
    // `env -u` unsets NODE_OPTIONS, to which a test runner may add its hooks for every child process.
    const argv = ['-u', 'NODE_OPTIONS', process.execPath, join(import.meta.dirname, 'reaper.js'), this.directory];
    // `detached` gives the reaper its own session, so it survives a kill of the test's process group.
    this.#reaper = spawn('env', argv, { detached: true, cwd: '/', env: { ...process.env, ...this.env } });
    this.#closePromise = once(this.#reaper, 'close');
    this.#reaper.stdin.on('error', () => undefined);
    this.#reaper.stderr.setEncoding('utf8').on('data', (text: string) => (this.#log += text));
    this.#setReferenced('unref');
    mkdirSync(this.directory, { mode: 0o700 });
  }

  /** Creates the subdirectory `name` with `files`, and returns its path. */
  writeTree(name: string, files: FileTree): string {
    const root = join(this.directory, name);
    mkdirSync(root, { recursive: true });
    for (const [path, content] of Object.entries(files)) {
      const file = join(root, path);
      if (!isWithin(file, root)) throw new RangeError(`file path ${JSON.stringify(path)} is outside ${root}`);
      mkdirSync(dirname(file), { recursive: true });
      writeFileSync(file, content);
    }
    return root;
  }

  async start(): Promise<void> {
    const { stdin, stdout } = this.#reaper;
    const deadline = performance.now() + START_TIMEOUT_MS;
    stdin.write('\n');
    while (!existsSync(this.env.CORDON_SOCKET)) {
      const hasFailed = stdout.read() !== null || stdout.readableEnded || performance.now() > deadline;
      await sleep(POLL_INTERVAL_MS);
      if (hasFailed) throw new DaemonError('START_FAILED', `the test daemon failed to start: ${this.#log.trim()}`);
    }
  }

  /** Resolves when the daemon has exited and the directory is removed. */
  async remove(): Promise<void> {
    this.#setReferenced('ref');
    this.#reaper.stdin.end();
    this.#reaper.stdout.resume();
    await this.#closePromise;
    if (existsSync(this.directory)) throw new Error(`cannot remove ${this.directory}: ${this.#log.slice(-1000)}`);
  }

  /** The reaper is unreferenced until removal, so that a test that never calls `close` can still exit. */
  #setReferenced(method: 'ref' | 'unref'): void {
    const { stdin, stdout, stderr } = this.#reaper;
    this.#reaper[method]();
    for (const pipe of [stdin, stdout, stderr]) if (pipe instanceof Socket) pipe[method]();
  }
}
