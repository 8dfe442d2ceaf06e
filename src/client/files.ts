import { Readable } from 'node:stream';
import type { FileInfo } from '../common/protocol/results.ts';
import { assertWellFormed, isInMemory, CHUNK_BYTES, toBase64Chunks, type Source } from './chunks.ts';
import type { Connection } from './connection.ts';
import type { ConnectionPool } from './connection-pool.ts';

interface ByteRange {
  offset?: number;
  length?: number;
}

/** File access with the mounts and permissions of a sandbox's jobs. Relative paths start at the workspace. */
export class Files {
  readonly #pool: ConnectionPool;
  readonly #sandboxId: string;

  constructor(pool: ConnectionPool, sandboxId: string) {
    this.#pool = pool;
    this.#sandboxId = sandboxId;
  }

  async read(path: string, range: ByteRange = {}): Promise<Buffer> {
    const params = { ...range, sandbox: this.#sandboxId, path, encoding: 'base64' } as const;
    return Buffer.from((await this.#pool.call('files.read', params)).data, 'base64');
  }

  async readText(path: string, range: ByteRange = {}): Promise<string> {
    return (await this.read(path, range)).toString();
  }

  /** Creates or replaces the file atomically. */
  async write(path: string, source: Source, { mode }: { mode?: number } = {}): Promise<void> {
    if (!isInMemory(source) || source.length > CHUNK_BYTES) return this.upload(path, source, { mode });
    if (typeof source === 'string') assertWellFormed(source, 'data');
    const data = Buffer.from(source).toString('base64');
    await this.#pool.call('files.write', { sandbox: this.#sandboxId, path, data, mode, encoding: 'base64' });
  }

  async list(path = '.'): Promise<FileInfo[]> {
    return (await this.#pool.call('files.list', { sandbox: this.#sandboxId, path })).entries;
  }

  stat(path: string): Promise<FileInfo> {
    return this.#pool.call('files.stat', { sandbox: this.#sandboxId, path });
  }

  async remove(path: string, { recursive }: { recursive?: boolean } = {}): Promise<void> {
    await this.#pool.call('files.remove', { sandbox: this.#sandboxId, path, recursive });
  }

  /** Writes a file of any size atomically, in chunks. */
  async upload(path: string, source: Source, { mode }: { mode?: number } = {}): Promise<void> {
    const chunks = toBase64Chunks(source, 'data');
    await this.#pool.withDedicatedConnection(async (connection) => {
      const { transfer } = await connection.call('files.upload', { sandbox: this.#sandboxId, path, mode });
      try {
        // Keeps two writes in flight. If one is refused, the transfer is aborted.
        let lastWrite: Promise<unknown> | undefined;
        for await (const data of chunks) {
          const previousWrite = lastWrite;
          (lastWrite = connection.call('files.upload.write', { transfer, data })).catch(() => undefined);
          await previousWrite;
        }
        await lastWrite;
      } catch (error) {
        await Promise.allSettled([connection.call('files.upload.abort', { transfer })]);
        throw error;
      }
      await connection.call('files.upload.commit', { transfer });
    });
  }

  /** Streams a file of any size. The transfer starts at the first read; destroying the stream aborts it. */
  download(path: string): Readable {
    let isStarted = false;
    let activeConnection: Connection | undefined;
    const runTransfer = async (connection: Connection): Promise<void> => {
      if (stream.destroyed) return;
      activeConnection = connection;
      await connection
        .sendRequest('files.download', { sandbox: this.#sandboxId, path }, ({ method, params }) => {
          if (method === 'files.data' && !stream.push(params.data, 'base64')) connection.pause();
        })
        .response.finally(() => (activeConnection = undefined));
    };
    const stream: Readable = new Readable({
      highWaterMark: CHUNK_BYTES,
      read: () => {
        activeConnection?.resume();
        if (isStarted) return;
        isStarted = true;
        this.#pool.withDedicatedConnection(runTransfer).then(
          () => stream.push(null),
          (error: unknown) => stream.destroy(error as Error),
        );
      },
      destroy: (error, callback) => {
        activeConnection?.close();
        callback(error);
      },
    });
    return stream;
  }
}
