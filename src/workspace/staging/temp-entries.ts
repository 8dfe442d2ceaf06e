/** Journals the temporary entries that the daemon creates through a mounted overlay, so that a crash leaves none. */
import { existsSync, renameSync, rmSync, unlinkSync } from 'node:fs';
import { writeAttribute } from '../../os/ffi/files.ts';
import { isDirectory } from './entry.ts';
import { ignoreMissingPath } from './errors.ts';
import type { Path } from './paths.ts';
import { readRecords, writeRecords } from './records.ts';
import { removeTree } from './remove-tree.ts';
import { OPAQUE_XATTR, type Tree } from './tree.ts';

export interface TempEntry {
  readonly tempPath: Path;
  /** Set if the entries of the directory `path` are being moved to `tempPath`. `modes` lists children first. */
  readonly source?: { readonly path: Path; readonly modes: readonly (readonly [Path, number])[] };
}

export function moveEntry(tree: Tree, sourcePath: Path, targetPath: Path): void {
  tree.withEntryPath(sourcePath, (source) => tree.withEntryPath(targetPath, (target) => renameSync(source, target)));
}

/** Records `entries` in `journalFile` until the result is disposed. */
export async function recordTempEntries(journalFile: string, entries: readonly TempEntry[]): Promise<Disposable> {
  if (entries.length > 0) await writeRecords(journalFile, entries);
  return { [Symbol.dispose]: () => rmSync(journalFile, { force: true }) };
}

/** Moves each entry of `tempPath` to the same relative path beneath `path`, unless that exists. */
async function moveEntriesBack(upper: Tree, tempPath: Path, path: Path): Promise<void> {
  const [tempEntry, entry] = [upper.getEntry(tempPath), upper.getEntry(path)];
  if (isDirectory(tempEntry) && isDirectory(entry)) {
    for (const name of (await upper.listChildren(tempPath)).keys())
      await moveEntriesBack(upper, `${tempPath}/${name}`, `${path}/${name}`);
  } else if (tempEntry && (!entry || entry.type === 'whiteout')) {
    if (entry && isDirectory(tempEntry)) {
      // The directory was emptied and removed, so the host's entries that it lacks must stay deleted.
      upper.withDirectory(tempPath, (directory) => writeAttribute(directory.path, OPAQUE_XATTR, 'y'));
      upper.withEntryPath(path, unlinkSync);
    }
    moveEntry(upper, tempPath, path);
  }
  await upper.yieldIfDue();
}

/** Reverts the operation that `journalFile` records, if any. It can be repeated. The overlay must not be mounted. */
export async function recoverTempEntries(journalFile: string, upper: Tree): Promise<void> {
  if (!existsSync(journalFile)) return;
  const entries: TempEntry[] = [];
  await readRecords(journalFile, (record) => entries.push(record as TempEntry));
  for (const { tempPath, source } of entries) {
    if (source) await moveEntriesBack(upper, tempPath, source.path);
    await removeTree(upper, tempPath);
    for (const [path, mode] of source?.modes ?? []) ignoreMissingPath(() => upper.chmodDirectory(path, mode));
  }
  await upper.syncToDisk();
  rmSync(journalFile);
}
