// After a crash, a file written here has either its old or its new content.

import { closeSync, fsyncSync, mkdirSync, openSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { open, rename, rm, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';

const WRITE_OPTIONS = { mode: 0o600, flush: true };

/** A created or renamed file survives a power failure only after its directory is synced. */
export async function syncDirectory(directory: string): Promise<void> {
  await using handle = await open(directory, 'r');
  await handle.sync();
}

/** For content too large to write without yielding to the event loop. The parent directory must exist. */
export async function writeFileAtomic(file: string, chunks: Iterable<string>): Promise<void> {
  const tempPath = `${file}.new`;
  try {
    await writeFile(tempPath, chunks, WRITE_OPTIONS);
    await rename(tempPath, file);
  } finally {
    await rm(tempPath, { force: true });
  }
  await syncDirectory(dirname(file));
}

/** Creates the parent directory if it is missing. */
export function writeFileAtomicSync(file: string, text: string): void {
  const tempPath = `${file}.new`;
  mkdirSync(dirname(file), { recursive: true, mode: 0o700 });
  try {
    writeFileSync(tempPath, text, WRITE_OPTIONS);
    renameSync(tempPath, file);
  } finally {
    rmSync(tempPath, { force: true });
  }
  const directoryFd = openSync(dirname(file), 'r');
  try {
    fsyncSync(directoryFd);
  } finally {
    closeSync(directoryFd);
  }
}
