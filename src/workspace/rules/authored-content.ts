import { appendFileSync, existsSync, readFileSync } from 'node:fs';
import { writeFileAtomicSync } from '../../os/atomic-file.ts';
import { computeSha256 } from '../../policy/policy.ts';
import { type HostFile, readHostFile } from './host-file.ts';

const FILE_HEADER = '{"format":1}\n';
const MAX_HASH_COUNT = 100_000;

const getFileKey = ({ stats, file }: HostFile): string | undefined =>
  file && computeSha256(`${stats.ino} ${stats.birthtimeMs} ${computeSha256(file.content)}`);

const getContentKey = (workspace: string | undefined, content: Buffer): string =>
  computeSha256(`${workspace ?? ''}\0${computeSha256(content)}`);

/**
 * Records the files that jobs wrote with a secret's name or with credential content, so that later jobs can read them.
 * If a record is lost, its file is hidden again.
 */
export class AuthoredContent {
  readonly #filePath: string;
  #loadedHashes: Set<string> | undefined;

  constructor(filePath: string) {
    this.#filePath = filePath;
  }

  get #hashes(): Set<string> {
    return (this.#loadedHashes ??= new Set(
      existsSync(this.#filePath) ? readFileSync(this.#filePath, 'latin1').match(/^[\da-f]{64}$/gm) : [],
    ));
  }

  /** The key includes the inode, so that a job cannot unhide the user's file by guessing its content. */
  hasFile(hostFile: HostFile): boolean {
    return this.#hashes.has(getFileKey(hostFile) ?? '');
  }

  /** Whether a job in `workspace` has written `content` to any guarded file. */
  hasContent(workspace: string | undefined, content: Buffer): boolean {
    return this.#hashes.has(getContentKey(workspace, content));
  }

  addFile(hostFile: HostFile): void {
    const key = getFileKey(hostFile);
    if (key !== undefined) this.#addHash(key);
  }

  /** Records the file at `path`, unless the host has replaced the job's `content` there. */
  addPath(path: string, content: Buffer): void {
    const hostFile = readHostFile(path, content.length);
    if (hostFile?.file?.content.equals(content)) this.addFile(hostFile);
  }

  addContent(workspace: string | undefined, content: Buffer): void {
    this.#addHash(getContentKey(workspace, content));
  }

  #addHash(hash: string): void {
    if (this.#hashes.has(hash)) return;
    this.#hashes.add(hash);
    if (existsSync(this.#filePath) && this.#hashes.size <= MAX_HASH_COUNT) {
      appendFileSync(this.#filePath, `${hash}\n`);
      return;
    }
    this.#loadedHashes = new Set([...this.#hashes].slice(-MAX_HASH_COUNT / 2));
    writeFileAtomicSync(this.#filePath, `${FILE_HEADER}${[...this.#loadedHashes].join('\n')}\n`);
  }
}
