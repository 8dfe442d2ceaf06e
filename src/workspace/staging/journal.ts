// An apply creates each new entry in its target's directory, swaps them all in, commits, and deletes the replaced
// entries. The journal lists each temporary path before its creation. Recovery infers its state from the workspace.
import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import type { Change } from '../../common/protocol/results.ts';
import { Baseline } from './baseline.ts';
import { type Entry, createEntry, isDirectory, isSameExceptCtime } from './entry.ts';
import { isDiskFull } from './errors.ts';
import type { StageLayout } from './layout.ts';
import { joinPath, getBaseName, getParentPath, type Path, findRepository, formatPath } from './paths.ts';
import { readRecords, writeRecords } from './records.ts';
import { removeTree } from './remove-tree.ts';
import type { Tree } from './tree.ts';

/** A file, or a directory and its descendants. A key is the path suffix after the root entry: '' or '/a/b'. */
export type Manifest = Map<string, Entry>;

export interface Swap {
  path: Path;
  /** A temporary sibling of `path`: the incoming entry before the swap, the outgoing one after. */
  tempPath: Path;
  outgoing: Manifest;
  incoming: Manifest;
}

export interface Journal {
  token: string;
  /** True once all incoming entries are written and synced, which precedes the first swap. */
  prepared: boolean;
  swaps: Swap[];
  modes: { path: Path; from: number; to: number }[];
}

export type CommitListener = (changes: Change[]) => void;

/** The keys are part of the stored format. */
type JournalRecord =
  | Pick<Journal, 'token' | 'prepared'>
  | { path: Path; spare: Path }
  | { side: 'outgoing' | 'incoming'; key: string; entry: Entry }
  | Journal['modes'][number];

function* serializeJournal({ token, prepared, swaps, modes }: Journal): Generator<JournalRecord> {
  yield { token, prepared };
  yield* modes;
  for (const swap of swaps) {
    yield { path: swap.path, spare: swap.tempPath };
    for (const side of ['outgoing', 'incoming'] as const) {
      for (const [key, entry] of swap[side]) yield { side, key, entry };
    }
  }
}

export const saveJournal = (layout: StageLayout, journal: Journal): Promise<void> =>
  writeRecords(layout.journal, serializeJournal(journal));

async function loadJournal(layout: StageLayout): Promise<Journal> {
  const journal: Journal = { token: '', prepared: false, swaps: [], modes: [] };
  await readRecords(layout.journal, (record) => {
    const line = record as JournalRecord;
    if ('token' in line) Object.assign(journal, line);
    else if ('spare' in line)
      journal.swaps.push({ path: line.path, tempPath: line.spare, outgoing: new Map(), incoming: new Map() });
    else if ('side' in line) journal.swaps.at(-1)?.[line.side].set(line.key, line.entry);
    else if ('from' in line) journal.modes.push(line);
    else throw new Error(`unknown journal record with keys ${Object.keys(record as object).join(', ')}`);
  });
  return journal;
}

/** Returns the keys at which the tree at `rootPath` differs from `manifest`. */
export async function findMismatches(
  host: Tree,
  rootPath: Path,
  manifest: Manifest,
  isSame = isSameExceptCtime,
): Promise<string[]> {
  const mismatchedKeys = new Set(manifest.keys());
  for await (const [path, stats] of host.walkEntries(rootPath)) {
    const key = path.slice(rootPath.length);
    const expectedEntry = manifest.get(key);
    if (expectedEntry && isSame(expectedEntry, createEntry(stats))) mismatchedKeys.delete(key);
    else mismatchedKeys.add(key);
  }
  return [...mismatchedKeys];
}

/** Returns the changes in the journal. Lists a directory as well as its descendants, and a `.git` as one entry. */
function listJournalChanges({ swaps, modes }: Journal): Change[] {
  const kinds = new Map<Path, Change['kind']>();
  const addChange = (path: Path, kind: Change['kind']): void => {
    const repository = findRepository(path) ?? path;
    if (repository === path) kinds.set(path, kind);
    else if (!kinds.has(repository)) kinds.set(repository, 'modified');
  };
  for (const { path } of modes) addChange(path, 'modified');
  for (const { path, outgoing, incoming } of swaps) {
    for (const key of outgoing.keys()) if (!incoming.has(key)) addChange(path + key, 'deleted');
    for (const key of incoming.keys()) addChange(path + key, outgoing.has(key) ? 'modified' : 'added');
  }
  return [...kinds].map(([path, kind]) => ({ path: formatPath(path), kind }));
}

/** Completes the journal's apply if it was committed, and rolls it back otherwise. No-op without a journal. */
export async function closeJournal(layout: StageLayout, host: Tree, onCommitted?: CommitListener): Promise<void> {
  if (!existsSync(layout.journal)) return;
  const journal = await loadJournal(layout);
  const baseline = await Baseline.load(layout.baseline);
  const isCommitted = baseline.applyToken === journal.token;
  const revertedSwaps = journal.prepared && !isCommitted ? await rollBackApply(host, journal) : [];
  const movedEntries = (isCommitted ? journal.swaps : revertedSwaps).flatMap(({ outgoing }) => [...outgoing.values()]);
  for (const swap of journal.swaps) await removeTempPath(host, swap, journal.prepared);
  try {
    if (await baseline.refreshCtimes(host, movedEntries)) await baseline.save(layout.baseline);
  } catch (error) {
    // Without the updated ctimes a later apply reports a conflict, which loses no data.
    if (!isDiskFull(error)) throw error;
  }
  await host.syncToDisk();
  if (isCommitted) onCommitted?.(listJournalChanges(journal));
  await rm(layout.journal);
}

/** Returns the reverted swaps. A path that the host has edited since its swap is not restored. */
async function rollBackApply(host: Tree, { swaps, modes }: Journal): Promise<Swap[]> {
  const revertedSwaps: Swap[] = [];
  for (const { path, from, to } of modes) {
    const directory = host.getEntry(path);
    if (isDirectory(directory) && directory?.mode === to) host.chmodDirectory(path, from);
    await host.yieldIfDue();
  }
  for (const swap of swaps) {
    const { path, tempPath, outgoing, incoming } = swap;
    await host.yieldIfDue();
    const isSwapped = host.getEntry(path)?.inode === incoming.get('')?.inode;
    if (!isSwapped || (await findMismatches(host, path, incoming)).length > 0) continue;
    if (outgoing.size === 0) host.rename(path, tempPath, 'noReplace');
    else if (host.getEntry(tempPath)) host.rename(tempPath, path, incoming.size > 0 ? 'exchange' : 'noReplace');
    else continue;
    revertedSwaps.push(swap);
  }
  return revertedSwaps;
}

async function removeTempPath(host: Tree, swap: Swap, isPrepared: boolean): Promise<void> {
  const { path, tempPath, outgoing, incoming } = swap;
  await host.yieldIfDue();
  const tempEntry = host.getEntry(tempPath);
  const trashPath = `${tempPath}-x`;
  if (tempEntry && isPrepared) {
    const isOutgoing = tempEntry.inode !== incoming.get('')?.inode;
    if (isOutgoing && (await findMismatches(host, tempPath, outgoing)).length > 0) {
      // A host process wrote to the outgoing entry through an open descriptor after the swap.
      const preservedName = `${getBaseName(path).slice(0, 200)}.host${getBaseName(tempPath)}`;
      host.rename(tempPath, joinPath(getParentPath(path), preservedName), 'noReplace');
      return;
    }
    // After a crash, a partly deleted directory at `tempPath` would be mistaken for a host edit.
    if (isDirectory(tempEntry)) host.rename(tempPath, trashPath, 'noReplace');
  }
  await removeTree(host, host.lstat(trashPath) ? trashPath : tempPath);
}
