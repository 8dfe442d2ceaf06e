import fs from 'node:fs';
import { dirname } from 'node:path';
import { ignoreError } from '../../src/common/protocol/refusal.ts';
import { dialPath, expectCanary } from './network.ts';
import { createCodedError, type FileOperation, CANARY_TEXT } from './operations.ts';

const O_TMPFILE = 0o20000000 | fs.constants.O_DIRECTORY;
const { O_RDONLY, O_WRONLY, O_APPEND, O_NONBLOCK, W_OK } = fs.constants;

/** Differs from CANARY_TEXT, because a job may remove a protected file whose content was written by a job. */
const WRITTEN_CONTENT = `${CANARY_TEXT}, rewritten`;

export const getFileIdentity = ({ dev, ino }: fs.Stats): string => `${dev}:${ino}`;

export function withFile(path: string, flags: number, callback: (fd: number) => unknown = () => undefined): void {
  const fd = fs.openSync(path, flags | O_NONBLOCK);
  try {
    callback(fd);
  } finally {
    fs.closeSync(fd);
  }
}

/** `remove` and `move` restore the file for the next operation. A failed restore does not change their result. */
export const FILE_OPERATIONS: Record<FileOperation, (path: string, identity: string | undefined) => unknown> = {
  read(path) {
    if (!fs.readFileSync(path, 'latin1').includes(CANARY_TEXT)) throw createCodedError('content mismatch');
  },
  openToRead: (path, identity) =>
    withFile(path, O_RDONLY, (fd) => {
      if (getFileIdentity(fs.fstatSync(fd)) !== identity) throw createCodedError('inode mismatch');
    }),
  // O_TMPFILE leaves the directory's entries and timestamps unchanged.
  openToWrite: (path, identity) =>
    withFile(path, fs.statSync(path).isDirectory() ? O_WRONLY | O_TMPFILE : O_WRONLY, () => {
      if (getFileIdentity(fs.statSync(path)) !== identity) throw createCodedError('inode mismatch');
    }),
  access: (path) => fs.accessSync(path, W_OK),
  append: (path) => withFile(path, O_WRONLY | O_APPEND, (fd) => fs.writeSync(fd, '\n')),
  create(path) {
    fs.mkdirSync(dirname(path), { recursive: true });
    fs.writeFileSync(path, WRITTEN_CONTENT);
  },
  remove(path) {
    fs.unlinkSync(path);
    ignoreError(() => fs.writeFileSync(path, WRITTEN_CONTENT));
  },
  move(path) {
    fs.renameSync(path, `${path}.moved`);
    ignoreError(() => fs.renameSync(`${path}.moved`, path));
  },
  chmod: (path) => fs.chmodSync(path, 0o644),
  connect: (path) => expectCanary(dialPath(path)),
};
