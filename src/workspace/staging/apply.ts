import { randomBytes } from 'node:crypto';
import { fstatSync, lchownSync, mkdirSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { getErrorCode, getErrorMessage, PrivateRefusal, Refusal } from '../../common/protocol/refusal.ts';
import type { AcceptedDifference } from './change-filtering.ts';
import type { Difference, Layers } from './compare.ts';
import { ConcurrentModificationError } from './content.ts';
import { copyEntry } from './copy-entry.ts';
import { type Entry, isDirectory, isSameExceptCtime, isUnmodified, SET_ID_BITS } from './entry.ts';
import { isDiskFull, isMissingPath } from './errors.ts';
import { closeJournal, findMismatches, type Journal, saveJournal, type Swap } from './journal.ts';
import type { StageLayout } from './layout.ts';
import { findEnclosingPath, findRepository, formatPath, getParentPath, joinPath, quotePath } from './paths.ts';
import type { Path } from './paths.ts';
import { recordSyncedDifferences } from './record-synced.ts';
import { REPOSITORY_PATH } from './roots.ts';
import type { Tree } from './tree.ts';
import { waitForClockTick } from '../../common/yielder.ts';

const MAX_LISTED_CONFLICTS = 10;

/** A staged entry that must be copied to `targetPath`, which is at or beneath the `tempPath` of its swap. */
interface PendingFile {
  swap: Swap;
  path: Path;
  targetPath: Path;
  stagedEntry: Entry;
  content: Buffer | undefined;
}

interface ApplyPlan {
  acceptedDifferences: AcceptedDifference[];
  journal: Journal;
  /** Sorted parents first. */
  pendingFiles: PendingFile[];
}

/** Atomically applies `acceptedDifferences`, a subset of `allDifferences`, to the host. */
export async function applyDifferences(
  layout: StageLayout,
  layers: Layers,
  allDifferences: Difference[],
  acceptedDifferences: AcceptedDifference[],
): Promise<void> {
  const { host } = layers;
  const plan = await planSwaps(host, acceptedDifferences);
  const { journal, pendingFiles } = plan;
  await assertNoConflicts(host, plan);
  try {
    await saveJournal(layout, journal);
    await createIncomingEntries(layers, pendingFiles);
    await host.syncToDisk();
    await writeFile(layout.pruneMarker, '');
    await saveJournal(layout, { ...journal, prepared: true });
    // The host can change during the copy. The check precedes the swaps, which update the ctimes that it compares.
    await assertNoConflicts(host, plan);
    await performSwaps(host, journal);
    await updateBaseline(layers, plan, allDifferences);
    await host.syncToDisk();
    await layers.baseline.save(layout.baseline);
  } catch (error) {
    throw toApplyError(error);
  } finally {
    await closeJournal(layout, host);
  }
  await waitForClockTick();
}

/** An added or deleted directory is one swap, including its descendants. */
async function planSwaps(host: Tree, acceptedDifferences: AcceptedDifference[]): Promise<ApplyPlan> {
  const journal: Journal = { token: randomBytes(6).toString('hex'), prepared: false, swaps: [], modes: [] };
  const pendingFiles: PendingFile[] = [];
  const swaps = new Map<Path, Swap>();
  for (const { path, after, hostEntry, content } of acceptedDifferences) {
    await host.yieldIfDue();
    if (after && hostEntry && isDirectory(after) && isDirectory(hostEntry)) {
      journal.modes.push({ path, from: hostEntry.mode, to: after.mode });
      continue;
    }
    let swap = swaps.get(findEnclosingPath(path, swaps) ?? path);
    if (!swap) {
      const tempPath = joinPath(getParentPath(path), `.cordon-${journal.token}-${swaps.size}`);
      swap = { path, tempPath, outgoing: new Map(), incoming: new Map() };
      swaps.set(path, swap);
      journal.swaps.push(swap);
    }
    const key = path.slice(swap.path.length);
    if (hostEntry) swap.outgoing.set(key, hostEntry);
    if (after) pendingFiles.push({ swap, path, targetPath: swap.tempPath + key, stagedEntry: after, content });
  }
  return { acceptedDifferences, journal, pendingFiles };
}

async function assertNoConflicts(host: Tree, { acceptedDifferences, journal }: ApplyPlan): Promise<void> {
  const conflicts = acceptedDifferences.filter(({ hasConflict }) => hasConflict).map(({ path }) => path);
  for (const { path, outgoing } of journal.swaps) {
    await host.yieldIfDue();
    if (getParentPath(path) !== '' && !isDirectory(host.getEntry(getParentPath(path)))) conflicts.push(path);
    for (const key of await findMismatches(host, path, outgoing, isUnmodified)) conflicts.push(path + key);
  }
  if (conflicts.length > 0) throw createConflictError(conflicts);
}

/** Creates the incoming entries under their temporary names in the workspace, and populates each swap's `incoming`. */
async function createIncomingEntries(layers: Layers, pendingFiles: PendingFile[]): Promise<void> {
  const { host, upper } = layers;
  const workspaceOwner = fstatSync(host.root.fd);
  const repositoryOwner = (host.hasExternalRepository && host.lstat(REPOSITORY_PATH)) || workspaceOwner;
  const directories = pendingFiles.filter(({ stagedEntry }) => isDirectory(stagedEntry));
  const files = pendingFiles.filter(({ stagedEntry }) => !isDirectory(stagedEntry));
  // Written in mtime order, for build tools that compare timestamps.
  files.sort((a, b) => a.stagedEntry.mtime - b.stagedEntry.mtime);

  const recordEntry = async ({ swap, path, targetPath }: PendingFile, digest?: string): Promise<void> => {
    const { uid, gid } = findRepository(path) === REPOSITORY_PATH ? repositoryOwner : workspaceOwner;
    if (process.geteuid?.() === 0 && !host.client)
      host.withEntryPath(targetPath, (procPath) => lchownSync(procPath, uid, gid));
    const entry = host.getEntry(targetPath);
    if (!entry) throw new ConcurrentModificationError(targetPath);
    swap.incoming.set(path.slice(swap.path.length), { ...entry, digest });
    await host.yieldIfDue();
  };
  for (const { targetPath } of directories) {
    host.withEntryPath(targetPath, (procPath) => mkdirSync(procPath, 0o700));
    await host.yieldIfDue();
  }
  for (const file of files) {
    const mode = file.stagedEntry.type === 'file' ? file.stagedEntry.mode & ~SET_ID_BITS : 0o644;
    await recordEntry(file, await copyEntry({ ...file, source: upper, entry: file.stagedEntry, target: host, mode }));
  }
  for (const directory of directories.toReversed()) {
    host.chmodDirectory(directory.targetPath, directory.stagedEntry.mode);
    await recordEntry(directory);
  }
}

/** Host processes may write at any time, so each swap is atomic and the replaced entry is checked afterwards. */
async function performSwaps(host: Tree, { swaps, modes }: Journal): Promise<void> {
  for (const { path, tempPath, outgoing, incoming } of swaps) {
    await host.yieldIfDue();
    try {
      if (incoming.size === 0) host.rename(path, tempPath, 'noReplace');
      else host.rename(tempPath, path, outgoing.size > 0 ? 'exchange' : 'noReplace');
    } catch (error) {
      throw isMissingPath(error) || getErrorCode(error) === 'EEXIST' ? createConflictError([path]) : error;
    }
    const editedKeys = await findMismatches(host, tempPath, outgoing);
    if (editedKeys.length > 0) throw createConflictError(editedKeys.map((key) => path + key));
  }
  for (const { path, from, to } of modes) {
    await host.yieldIfDue();
    if (host.getEntry(path)?.mode !== from) throw createConflictError([path]);
    host.chmodDirectory(path, to);
  }
}

/** Updates the baseline with the applied entries, so that they are no longer changes. */
async function updateBaseline(layers: Layers, plan: ApplyPlan, allDifferences: Difference[]): Promise<void> {
  const { host, baseline } = layers;
  const { acceptedDifferences, journal } = plan;
  baseline.applyToken = journal.token;
  await recordSyncedDifferences(layers, acceptedDifferences, allDifferences);
  for (const { path, incoming } of journal.swaps) {
    for (const [key, incomingEntry] of incoming) {
      const hostEntry = key === '' ? host.getEntry(path) : incomingEntry;
      const isUnchanged = hostEntry && isSameExceptCtime(incomingEntry, hostEntry);
      baseline.setEntry(path + key, isUnchanged ? { ...incomingEntry, ctime: hostEntry.ctime } : incomingEntry);
      await host.yieldIfDue();
    }
  }
}

function createConflictError(paths: Path[]): Refusal {
  const conflicts = [...new Set(paths.map((path) => findRepository(path) ?? path))].sort();
  const omittedCount = conflicts.length - MAX_LISTED_CONFLICTS;
  const listedPaths = conflicts.slice(0, MAX_LISTED_CONFLICTS).map(quotePath).join(', ');
  const message =
    `Nothing was applied: the host has changed ${listedPaths}${omittedCount > 0 ? ` and ${omittedCount} more` : ''} ` +
    "since the sandbox's baseline. Apply the other paths by name, and merge the conflicting paths from the diff or discard them.";
  return new Refusal('FORBIDDEN', message, { conflicts: conflicts.map(formatPath) });
}

function toApplyError(error: unknown): unknown {
  const code = getErrorCode(error);
  if (error instanceof Refusal || code === undefined) return error;
  const formatMessage = (cause: string): string =>
    `Nothing was applied, and the changes are still staged: ${cause} (${code}).`;
  if (isDiskFull(error)) return new Refusal('TOO_LARGE', formatMessage('the disk is full'), { errno: code });
  const cause = getErrorMessage(error).replace(/ '\/proc\/self\/fd\/\d+\//g, " '");
  // The system error can name a path in the state directory.
  return new PrivateRefusal('FORBIDDEN', formatMessage(cause), { errno: code });
}
