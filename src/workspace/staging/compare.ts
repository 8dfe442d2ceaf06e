import type { Stats } from 'node:fs';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import type { Baseline } from './baseline.ts';
import { tryComputeDigest } from './content.ts';
import { type Entry, createEntry, isDirectory, isSameExceptCtime, SET_ID_BITS, isUnmodified } from './entry.ts';
import { isGitIndex } from './git-index.ts';
import { joinPath, getBaseName, getParentPath, type Path, quotePath } from './paths.ts';
import type { Tree } from './tree.ts';

export interface Layers {
  host: Tree;
  upper: Tree;
  baseline: Baseline;
}

/** A path that the sandbox has changed. An entry is undefined if the path does not exist in that layer. */
export interface Difference {
  path: Path;
  /** The entry in the baseline. */
  before: Entry | undefined;
  /** The entry in the sandbox. */
  after: Entry | undefined;
  /** The current entry on the host. */
  hostEntry: Entry | undefined;
  /** True if the host has also changed the path. */
  hasConflict: boolean;
  /** Whether any descendant differs. */
  hasChangedDescendants: boolean;
  /** The outermost of `path` and its ancestors at which the upper layer hides the host's entries. */
  opaqueRoot: Path | undefined;
}

type PathEntries = Pick<Difference, 'path' | 'before' | 'after' | 'hostEntry'>;
type LayerFlags = Record<'upper' | 'host', boolean>;
type Classification = 'none' | 'change' | 'conflict' | 'copiedUp';

export class UnreadableDirectoryError extends Refusal {
  constructor(directory: Path) {
    const summary = `Changes are staged in the directory ${quotePath(directory || '.')}, which cannot be read on the host.`;
    super('FORBIDDEN', `${summary} Make the directory readable, or discard all changes.`, { errno: 'EACCES' });
  }
}

function rethrowAccessError(error: unknown, directory: Path): never {
  throw getErrorCode(error) === 'EACCES' ? new UnreadableDirectoryError(directory) : error;
}

/** Returns the differences, parents first. The cost is proportional to the upper directory and its deletions. */
export async function compareLayers(layers: Layers): Promise<Difference[]> {
  const { host, upper, baseline } = layers;
  const { appliedPaths, appliedDeletions } = baseline;
  const differences: Difference[] = [];
  const copyUps = new Set<Difference>();
  const appliedNames = Map.groupBy(appliedPaths, getParentPath);

  async function visitDirectory(directory: Path, isDirectoryIn: LayerFlags, outerOpaqueRoot?: Path): Promise<void> {
    const upperChildren = isDirectoryIn.upper ? await upper.listChildren(directory) : new Map<string, Stats>();
    const names = new Set([...upperChildren.keys(), ...(appliedNames.get(directory) ?? []).map(getBaseName)]);
    const shadowedChildren =
      outerOpaqueRoot !== undefined && isDirectoryIn.host ? await host.listChildren(directory) : undefined;
    if (outerOpaqueRoot !== undefined) for (const name of baseline.getChildren(directory).keys()) names.add(name);
    for (const name of shadowedChildren?.keys() ?? []) names.add(name);

    for (const name of [...names].sort()) {
      await upper.yieldIfDue();
      const path = joinPath(directory, name);
      const stats = upperChildren.get(name);
      const upperEntry = stats && createEntry(stats);
      const after = upperEntry?.type === 'whiteout' ? undefined : upperEntry;
      const before = baseline.getEntry(path);
      const hostEntry = isDirectoryIn.host ? host.getEntry(path) : undefined;
      const opaqueRoot = outerOpaqueRoot ?? (isDirectory(after) && !upper.isOpaque(path) ? undefined : path);
      const isDeletionApplied = appliedDeletions.has(path) || appliedDeletions.has(opaqueRoot ?? path);
      if (!before && !after && isDeletionApplied) continue;

      const classification = await classifyPath(layers, { path, before, after, hostEntry });
      const hasConflict = classification !== 'change';
      const difference = { path, before, after, hostEntry, opaqueRoot, hasConflict, hasChangedDescendants: false };
      if (classification === 'copiedUp') copyUps.add(difference);
      if (classification !== 'none') differences.push(difference);
      if (!isDirectory(after) && !isDirectory(before) && !isDirectory(hostEntry)) continue;
      const childFlags = { upper: isDirectory(after), host: isDirectory(hostEntry) };
      await visitDirectory(path, childFlags, opaqueRoot).catch((error: unknown) => rethrowAccessError(error, path));
    }
  }

  await visitDirectory('', { upper: true, host: true }).catch((error: unknown) => rethrowAccessError(error, ''));

  // A renamed file also retains its size and mtime, so it must not be classified as an unmodified copy-up.
  const nonCopyUps = copyUps.size > 0 ? differences.filter((difference) => !copyUps.has(difference)) : [];
  const renameSignatures = new Set(nonCopyUps.map(({ before }) => before && getSizeAndMtime(before)));
  const isRenamed = ({ after }: Difference): boolean => !!after && renameSignatures.has(getSizeAndMtime(after));
  const actualDifferences = differences.filter((difference) => !copyUps.has(difference) || isRenamed(difference));
  // The differences are in depth-first order, so a path's descendants immediately follow it.
  return actualDifferences.map((difference, index) => ({
    ...difference,
    hasChangedDescendants: actualDifferences[index + 1]?.path.startsWith(`${difference.path}/`) ?? false,
  }));
}

async function classifyPath(layers: Layers, { path, before, after, hostEntry }: PathEntries): Promise<Classification> {
  const memoizeDigest = (tree: Tree, entry: Entry | undefined): (() => Promise<string | undefined>) => {
    let digest: Promise<string | undefined> | undefined;
    return async () => entry && (digest ??= tryComputeDigest(tree, path, entry));
  };
  const [getStagedDigest, getHostDigest] = [memoizeDigest(layers.upper, after), memoizeDigest(layers.host, hostEntry)];

  const matchesHost = async (): Promise<boolean> => {
    if (!after || !hostEntry) return after === hostEntry;
    if (!hasSameTypeAndMode(after, hostEntry) || after.type === 'special') return false;
    if (isDirectory(after)) return true;
    if (after.size !== hostEntry.size && !isGitIndex(path)) return false;
    return (await getStagedDigest()) !== undefined && (await getStagedDigest()) === (await getHostDigest());
  };
  const matchesBaseline = async (entry: Entry | undefined, getDigest: typeof getHostDigest): Promise<boolean> => {
    if (!entry || before?.digest === undefined) return false;
    return hasSameTypeAndMode(entry, before) && (await getDigest()) === before.digest;
  };

  if (before && after && hasSameTypeAndMode(after, before) && isDirectory(after)) return 'none';
  if ((await matchesBaseline(after, getStagedDigest)) || (await matchesHost())) return 'none';
  if (layers.baseline.isUncertain(path)) return 'conflict';
  if (isUnmodified(before, hostEntry)) return 'change';
  if (before?.digest !== undefined) {
    return hostEntry?.mode === before.mode && (await matchesBaseline(hostEntry, getHostDigest)) ? 'change' : 'conflict';
  }
  return before && after && isUnmodifiedCopyUp(before, after) ? 'copiedUp' : 'conflict';
}

/** After a host edit, only size and mtime can show that the job caused a copy-up without writing. */
const isUnmodifiedCopyUp = (before: Entry, after: Entry): boolean =>
  isSameExceptCtime(before, { ...after, inode: before.inode });

const getSizeAndMtime = ({ size, mtime }: Entry): string => `${size} ${mtime}`;

/** Ignores set-id bits that only a staged file has, since an apply clears them. */
function hasSameTypeAndMode(stagedEntry: Entry, { type, mode }: Entry): boolean {
  if (stagedEntry.type !== type) return false;
  return stagedEntry.mode === mode || (type === 'file' && (stagedEntry.mode & ~SET_ID_BITS) === mode);
}
