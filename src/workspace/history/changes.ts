/** Derives an operation's changes from its recording, and summarizes them. */
import { relative } from 'node:path';
import type { Change, ChangeSummary } from '../../common/protocol/results.ts';
import { comparePaths, isWithin } from '../../os/paths.ts';
import { hasSameContent } from '../staging/blocks.ts';
import { isGitIndex } from '../staging/git-index.ts';
import { findEnclosingPath, findRepository, getBaseName, getParentPath, type Path } from '../staging/paths.ts';
import { openBlob } from './blobs.ts';
import { type ContentSource, getEntryFiles, type PathChange } from './entry-files.ts';
import { createFileState, type FileState, isSameVersion, openRegularFile, readFileState } from './file-state.ts';
import { getInodeKey, readIndexDigest, toHostPath } from './file-state.ts';
import { formatNameRecord, readNameLog, TREE_SUFFIX } from './name-log.ts';
import { MAX_PATH_COUNT, type Recorder } from './recorder.ts';
import { walkDescendants } from './walk.ts';

const MAX_LISTED_PATH_COUNT = 100;
const MAX_LISTED_BYTES = 16 * 2 ** 10;

export const createEmptySummary = (): ChangeSummary => ({ added: [], modified: [], deleted: [], omitted: 0 });

/** Returns the current state of each recorded path, and of the operation's paths in each new or replaced directory. */
async function readCurrentStates(recorder: Recorder): Promise<Map<Path, FileState | undefined>> {
  const { tree, originalStates, completePaths, inodes } = recorder;
  const states = new Map<Path, FileState | undefined>();
  let nameLogPromise: Promise<Set<string> | undefined> | undefined;
  for (const path of originalStates.keys()) {
    if (!states.has(path)) states.set(path, readFileState(tree, path));
    await tree.yieldIfDue();
    const isOutermost = completePaths.has(path) && findEnclosingPath(getParentPath(path), completePaths) === undefined;
    if (states.get(path)?.type !== 'directory' || !isOutermost) continue;
    const names = await (nameLogPromise ??= readNameLog(getEntryFiles(recorder.directory).names));
    const directories = new Map([[path, { inode: tree.lstat(path)?.ino, isIncludedTree: !names }]]);
    for await (const [descendant, stats] of walkDescendants(tree, path, () => states.size < 2 * MAX_PATH_COUNT)) {
      const parent = directories.get(getParentPath(descendant));
      const record = formatNameRecord(parent?.inode ?? 0, getBaseName(descendant));
      const isIncludedTree = parent?.isIncludedTree === true || names?.has(record + TREE_SUFFIX) === true;
      if (stats.isDirectory()) directories.set(descendant, { inode: stats.ino, isIncludedTree });
      // bind() creates a socket without the broker.
      if (isIncludedTree || names?.has(record) || inodes.has(getInodeKey(stats)) || stats.isSocket())
        states.set(descendant, createFileState(tree, descendant, stats));
    }
  }
  return states;
}

/** Whether the file at `path`, which is the original inode, has its original content. A job can forge an mtime. */
async function hasOriginalContent(
  recorder: Recorder,
  path: Path,
  after: FileState,
  nextRecorder: Recorder | undefined,
): Promise<boolean> {
  const { state, blob, isLost } = recorder.inodes.get(after.inode) ?? {};
  if (state?.size !== after.size) return false;
  if (!blob || blob.isLink) return !isLost || state.mtimeUs === after.mtimeUs;
  if (state.mtimeUs !== after.mtimeUs) return false;
  using savedFile = openBlob(recorder.directory, state);
  using currentFile = (nextRecorder && openBlob(nextRecorder.directory, after)) ?? openRegularFile(recorder.tree, path);
  return !!savedFile && (await hasSameContent(savedFile, currentFile, after.size, recorder.tree.yieldIfDue));
}

/** Returns undefined if only the cached file metadata differs, as after `git status`. */
async function compareGitIndex({ directory, tree }: Recorder, change: PathChange): Promise<PathChange | undefined> {
  const { path, before, after } = change;
  if (after?.type !== 'file') return change;
  using currentFile = openRegularFile(tree, path);
  using savedFile = before && openBlob(directory, before);
  const digest = await readIndexDigest(currentFile, tree.yieldIfDue);
  const isUnchanged =
    savedFile && digest !== undefined && digest === (await readIndexDigest(savedFile, tree.yieldIfDue));
  return isUnchanged ? undefined : { ...change, after: { ...after, digest } };
}

/**
 * Returns the recorded paths whose current state differs from their original one, parents first. For a file that
 * `nextRecorder` has saved, that snapshot is the current state.
 */
export async function computeChanges(recorder: Recorder, nextRecorder?: Recorder): Promise<PathChange[]> {
  const { originalStates, inodes, repositoryPaths } = recorder;
  const states = await readCurrentStates(recorder);
  for (const [path, state] of states)
    states.set(path, state && (nextRecorder?.inodes.get(state.inode)?.state ?? state));
  const sources = new Map<string, ContentSource>();
  for (const [path, state] of states) {
    if (state?.type !== 'file' || !inodes.has(state.inode) || sources.get(state.inode)?.wasHardLinked) continue;
    const wasHardLinked = originalStates.get(path)?.inode === state.inode;
    if (await hasOriginalContent(recorder, path, state, nextRecorder))
      sources.set(state.inode, { path, state, wasHardLinked });
  }

  const changes: PathChange[] = [];
  for (const [path, after] of states) {
    const before = originalStates.get(path);
    const source = before && sources.get(before.inode);
    const hasSameData = before?.type !== 'file' || (source && before.inode === after?.inode);
    if (isSameVersion(before, after) && hasSameData && before?.uid === after?.uid && before?.gid === after?.gid)
      continue;
    // A later job could rewrite a repository's file at its new path, so only the saved copy is trusted.
    const rawChange = { path, before, after, ...(repositoryPaths.has(path) ? { wasInRepository: true } : { source }) };
    const change = isGitIndex(path) ? await compareGitIndex(recorder, rawChange) : rawChange;
    if (change) changes.push(change);
  }
  return changes.sort(comparePaths);
}

/** Returns `path` relative to `workspace`, or as an absolute path if it is outside. */
export function formatChangedPath(path: Path, workspace: string): string {
  const hostPath = toHostPath(path);
  return isWithin(hostPath, workspace) ? relative(workspace, hostPath) || '.' : hostPath;
}

/** Lists a `.git` as one path, a directory only if it has no changed descendant, and rebuildable paths last. */
export function summarizeChanges(
  changes: readonly { path: Path; before?: object | undefined; after?: object | undefined }[],
  workspace: string,
  isRebuildable: (path: Path) => boolean,
): ChangeSummary {
  const parentPaths = new Set(changes.map(({ path }) => getParentPath(path)));
  const kinds = new Map<Path, Change['kind']>();
  for (const { path, before, after } of changes) {
    const repository = findRepository(path);
    const isImplied = parentPaths.has(path) && repository !== path && !(before && after);
    const kind = (repository ?? path) === path && !(before && after) ? (before ? 'deleted' : 'added') : 'modified';
    // A job cannot remove a repository's config, so `rm -rf .git` leaves the directory.
    if (!after && path === `${repository}/HEAD`) kinds.set(getParentPath(path), 'deleted');
    else if (repository !== undefined || !isImplied) kinds.getOrInsert(repository ?? path, kind);
  }
  const { userData = [], rebuildable = [] } = Object.groupBy(kinds, ([path]) =>
    isRebuildable(path) ? 'rebuildable' : 'userData',
  );
  const summary = { ...createEmptySummary(), omitted: kinds.size };
  let listedBytes = 0;
  for (const [path, kind] of userData.concat(rebuildable).slice(0, MAX_LISTED_PATH_COUNT)) {
    if ((listedBytes += path.length) > MAX_LISTED_BYTES) break;
    summary[kind].push(formatChangedPath(path, workspace));
    summary.omitted--;
  }
  return summary;
}

/** Combines the summaries of one job's consecutive entries. A path keeps the kind of its first change. */
export function mergeSummaries(summaries: readonly ChangeSummary[]): ChangeSummary {
  const mergedSummary = createEmptySummary();
  const listedPaths = new Set<string>();
  for (const summary of summaries) {
    mergedSummary.omitted += summary.omitted;
    for (const kind of ['added', 'modified', 'deleted'] as const) {
      for (const path of summary[kind].filter((candidate) => !listedPaths.has(candidate))) {
        if (listedPaths.add(path).size > MAX_LISTED_PATH_COUNT) mergedSummary.omitted++;
        else mergedSummary[kind].push(path);
      }
    }
  }
  return mergedSummary;
}
