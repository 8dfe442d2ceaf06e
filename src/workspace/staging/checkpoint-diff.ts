/** Compares a sandbox's merged view with the one that the upper directory of a checkpoint would produce. */
import { getErrorCode } from '../../common/protocol/refusal.ts';
import { hasSameContent } from './blocks.ts';
import { type CheckpointEntry, type CheckpointStore, isStillStored } from './checkpoint-store.ts';
import { openFile, readContent, tryComputeDigest } from './content.ts';
import { type Entry, isDirectory } from './entry.ts';
import { getBaseName, getParentPath, joinPath, type Path } from './paths.ts';
import type { StageFiles } from './stage.ts';
import { scanUpper, TreeCursor, type UpperEntry } from './upper-copy.ts';

/** An entry of an upper directory, or of the host if it has no `path`. */
export type VisibleEntry = CheckpointEntry | Entry;

export const isStaged = (entry: VisibleEntry | undefined): entry is CheckpointEntry => !!entry && 'path' in entry;

/** A path at which either upper directory overrides the host. */
export interface PathPair {
  readonly path: Path;
  readonly currentEntry: VisibleEntry | undefined;
  readonly targetEntry: VisibleEntry | undefined;
  /** Whether the type, the mode and the content are equal. */
  readonly isEqual: boolean;
  /** Whether the path is a hard link to the same first path on both sides. */
  readonly hasSameLinks: boolean;
}

function indexEntries<T extends UpperEntry>(entries: readonly T[]) {
  const firstPaths = new Map(entries.toReversed().map(({ inode, path }) => [inode, path]));
  const children = Map.groupBy(entries.slice(1), ({ path }) => getParentPath(path));
  return {
    getChildren: (directory: Path) =>
      new Map(children.get(directory)?.map((entry) => [getBaseName(entry.path), entry])),
    getFirstPath: (entry: VisibleEntry | undefined, path: Path) =>
      isStaged(entry) ? firstPaths.get(entry.inode) : path,
  };
}

/** Returns the pairs, parents first. The jobs must be paused. */
export async function diffCheckpoint(
  { host, upper }: StageFiles,
  store: CheckpointStore,
  entries: readonly CheckpointEntry[],
): Promise<PathPair[]> {
  const [currentIndex, targetIndex] = [indexEntries(await scanUpper(upper)), indexEntries(entries)];
  const pairs: PathPair[] = [];
  using cursor = new TreeCursor(upper);

  async function compareContent(path: Path, currentEntry: VisibleEntry, targetEntry: VisibleEntry): Promise<boolean> {
    if (currentEntry.size !== targetEntry.size) return false;
    if (currentEntry.type === 'symlink') {
      const readTarget = async (entry: VisibleEntry): Promise<string | undefined> =>
        isStaged(entry) ? entry.linkTarget : (await readContent(host, path, entry)).toString('latin1');
      return (await readTarget(currentEntry)) === (await readTarget(targetEntry));
    }
    if (currentEntry.type !== 'file') return true;
    if (!isStaged(targetEntry)) {
      const digest = await tryComputeDigest(host, path, targetEntry);
      return digest !== undefined && digest === (await tryComputeDigest(upper, path, currentEntry));
    }
    if (isStaged(currentEntry) && isStillStored(targetEntry, currentEntry)) return true;
    using storedContent = store.openContent(targetEntry);
    using file = isStaged(currentEntry)
      ? cursor.openFile(currentEntry)
      : ignoreUnreadable(() => openFile(host, path, currentEntry));
    return file !== undefined && (await hasSameContent(storedContent, file, targetEntry.size, upper.yieldIfDue));
  }

  /** `hostVisibility` indicates, for each side, whether the host's entries in `directory` are visible. */
  async function visitDirectory(directory: Path, hostVisibility: Record<'current' | 'target', boolean>): Promise<void> {
    const [currentChildren, targetChildren] = [currentIndex.getChildren(directory), targetIndex.getChildren(directory)];
    const hostChildren =
      hostVisibility.current === hostVisibility.target
        ? undefined
        : await host.listChildren(directory).catch(rethrowUnlessUnreadable);
    const names = new Set([...currentChildren.keys(), ...targetChildren.keys(), ...(hostChildren?.keys() ?? [])]);
    for (const name of names) {
      await upper.yieldIfDue();
      const path = joinPath(directory, name);
      const resolveEntry = (stagedEntry: UpperEntry | undefined, isHostVisible: boolean): VisibleEntry | undefined => {
        if (stagedEntry) return stagedEntry.type === 'whiteout' ? undefined : stagedEntry;
        return isHostVisible ? ignoreUnreadable(() => host.getEntry(path)) : undefined;
      };
      const currentEntry = resolveEntry(currentChildren.get(name), hostVisibility.current);
      const targetEntry = resolveEntry(targetChildren.get(name), hostVisibility.target);
      if (!currentEntry && !targetEntry) continue;
      const isEqual =
        !!currentEntry &&
        currentEntry.type === targetEntry?.type &&
        currentEntry.mode === targetEntry.mode &&
        (isDirectory(currentEntry) || (await compareContent(path, currentEntry, targetEntry)));
      const hasSameLinks =
        currentIndex.getFirstPath(currentEntry, path) === targetIndex.getFirstPath(targetEntry, path);
      pairs.push({ path, currentEntry, targetEntry, isEqual, hasSameLinks });
      const isMerged = (entry: VisibleEntry | undefined): boolean =>
        isDirectory(entry) && !(isStaged(entry) && entry.isOpaque);
      if (isDirectory(currentEntry) || isDirectory(targetEntry))
        await visitDirectory(path, {
          current: hostVisibility.current && isMerged(currentEntry),
          target: hostVisibility.target && isMerged(targetEntry),
        });
    }
  }

  await visitDirectory('', { current: true, target: true });
  return pairs;
}

function rethrowUnlessUnreadable(error: unknown): undefined {
  if (getErrorCode(error) !== 'EACCES') throw error;
}

function ignoreUnreadable<T>(operation: () => T): T | undefined {
  try {
    return operation();
  } catch (error) {
    rethrowUnlessUnreadable(error);
    return undefined;
  }
}
