/** Restores the paths of one entry to their original state. */
import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import { join } from 'node:path';
import { ignoreError, Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import { setFileTimes } from '../../os/ffi/files.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { RESERVED_SUFFIX } from '../rules/file-rules.ts';
import { copyContent } from '../staging/blocks.ts';
import { getParentPath, joinPath, latin1PathToBuffer, type Path, quotePath } from '../staging/paths.ts';
import type { Tree } from '../staging/tree.ts';
import type { Yielder } from '../../common/yielder.ts';
import { openBlob } from './blobs.ts';
import { formatChangedPath } from './changes.ts';
import type { PathChange } from './entry-files.ts';
import { type FileState, isSameVersion, openRegularFile } from './file-state.ts';
import { readFileState, readIndexDigest } from './file-state.ts';
import type { Recorder } from './recorder.ts';
import { listNames } from './walk.ts';

const MAX_LISTED_CONFLICT_COUNT = 10;
/** An upper bound for an entry's summary, its header and their partly used blocks. */
const ENTRY_OVERHEAD_BYTES = 64 * 2 ** 10;

/** A change that must be reverted. `currentState` is its path's state now, and `target` the state to restore. */
type RestoreStep = PathChange & Record<'currentState' | 'target', FileState | undefined>;

const isDirectory = (state: FileState | undefined): boolean => state?.type === 'directory';

const CONFLICT_TEXTS = {
  changed: ['changed since', 'Undo the later job first, or run "cordon undo" with the other paths or with --force.'],
  blocked: ['changed since', 'Undo the later job first, or name the other paths.'],
  open: ['are being written by a running job', 'Stop that job, or name the other paths.'],
  repository: ['would complete a git repository', 'Undo the later job first, or name the other paths.'],
} as const;

export function createConflictError(
  paths: readonly Path[],
  workspace: string,
  kind: keyof typeof CONFLICT_TEXTS,
): Refusal {
  const [reason, hint] = CONFLICT_TEXTS[kind];
  const conflicts = [...new Set(paths)].map((path) => formatChangedPath(path, workspace));
  const omittedCount = conflicts.length - MAX_LISTED_CONFLICT_COUNT;
  const listedPaths = conflicts
    .slice(0, MAX_LISTED_CONFLICT_COUNT)
    .map((path) => quoteText(path))
    .join(', ');
  const message = `Nothing was undone. These paths ${reason}: ${listedPaths}${omittedCount > 0 ? ` and ${omittedCount} more` : ''}.`;
  return new Refusal('FORBIDDEN', `${message} ${hint}`, { conflicts: conflicts.slice(0, 1000) });
}

async function hasState(
  tree: Tree,
  path: Path,
  currentState: FileState | undefined,
  expectedState: FileState | undefined,
): Promise<boolean> {
  if (isSameVersion(currentState, expectedState)) return true;
  if (currentState?.type !== 'file' || expectedState?.digest === undefined) return false;
  using index = openRegularFile(tree, path);
  return (await readIndexDigest(index, tree.yieldIfDue)) === expectedState.digest;
}

/**
 * Omits the paths that already have their original state. Throws if another path has changed since, unless
 * `shouldOverwrite` is set. A directory with a new file is then kept.
 */
export async function planSteps(
  { tree, scope }: Pick<Recorder, 'tree' | 'scope'>,
  changes: readonly PathChange[],
  shouldOverwrite = false,
): Promise<Map<Path, RestoreStep>> {
  const steps = new Map<Path, RestoreStep>();
  const conflicts: Path[] = [];
  for (const change of changes) {
    const { path, before, after } = change;
    const currentState = readFileState(tree, path);
    // A socket or a FIFO has no content, and cannot be created again.
    const target = before?.type === 'other' ? undefined : before;
    const isUnchanged = await hasState(tree, path, currentState, after);
    await tree.yieldIfDue();
    // A job can forge the size and mtime of a repository's file while it has no HEAD.
    const isRestored = !isUnchanged && isSameVersion(currentState, before);
    if (isRestored && !change.wasInRepository) continue;
    if (isUnchanged || isRestored || shouldOverwrite) steps.set(path, { ...change, currentState, target });
    else conflicts.push(path);
  }
  for (const step of [...steps.values()].reverse()) {
    const { path, currentState } = step;
    const children = isDirectory(currentState) && !isDirectory(step.target) ? listNames(tree, path) : [];
    const newPaths = children.map((name) => joinPath(path, name)).filter((child) => !steps.has(child));
    if (newPaths.length > 0 && shouldOverwrite && !step.target) step.target = currentState;
    else conflicts.push(...newPaths.slice(0, 1000));
    if (!step.target) continue;
    const parentPath = getParentPath(path);
    const parentStep = steps.get(parentPath);
    // Another process added this file to a directory that the job created.
    if (parentStep && !parentStep.target && isDirectory(parentStep.currentState))
      parentStep.target = parentStep.currentState;
    else if (!isDirectory(parentStep ? parentStep.target : readFileState(tree, parentPath))) conflicts.push(parentPath);
  }
  if (conflicts.length > 0)
    throw createConflictError(conflicts.sort(), scope.workspace, shouldOverwrite ? 'blocked' : 'changed');
  return steps;
}

function setOwner(tree: Tree, path: Path, { uid, gid }: FileState): void {
  // Only root can set another owner, and a user only one of their own groups.
  ignoreError(() => tree.withEntryPath(path, (entry) => fs.lchownSync(entry, uid, gid)));
}

function setAttributes(tree: Tree, path: Path, state: FileState): void {
  const currentState = readFileState(tree, path);
  if (currentState?.uid !== state.uid || currentState.gid !== state.gid) setOwner(tree, path, state);
  if (state.type === 'symlink') return;
  if (state.type === 'file' && currentState?.mtimeUs !== state.mtimeUs)
    tree.withEntryPath(path, (entry) => setFileTimes(entry, Date.now(), state.mtimeUs / 1000));
  using entry = tree.openPath(path);
  const stats = fs.fstatSync(entry.fd);
  if (stats.isSymbolicLink()) throw new Error(`${quotePath(`/${path}`)} was replaced by a symlink`);
  if ((stats.mode & 0o7777) !== state.mode) withFsCredentials(tree.client, () => fs.chmodSync(entry.path, state.mode));
}

const withTwoPaths = (
  tree: Tree,
  fromPath: Path,
  toPath: Path,
  operation: (fromPath: Buffer, toPath: Buffer) => void,
): void =>
  tree.withEntryPath(fromPath, (fromEntry) => tree.withEntryPath(toPath, (toEntry) => operation(fromEntry, toEntry)));

/**
 * Creates each file and symlink of `steps` under a temporary name, which disposing `cleanup` removes. Returns those
 * names, and the linked inodes.
 */
async function createTempFiles(
  recorder: Recorder,
  steps: Map<Path, RestoreStep>,
  blobDirectory: string,
  cleanup: DisposableStack,
) {
  const { tree } = recorder;
  const prefix = `.${randomBytes(6).toString('hex')}`;
  const tempPaths = new Map<Path, Path>();
  const pathsByInode = new Map<string, Path>();
  const linkedInodes = new Set<string>();
  const isRetained = ({ currentState, target }: RestoreStep): boolean =>
    isDirectory(currentState) && isDirectory(target);
  const tryLink = (fromPath: Path, toPath: Path): boolean =>
    ignoreError(() => (withTwoPaths(tree, fromPath, toPath, fs.linkSync), true)) ?? false;

  for (const { path, target, source } of steps.values()) {
    if (!target || isDirectory(target)) continue;
    let directory = getParentPath(path);
    for (let step; (step = steps.get(directory)) && !isRetained(step);) directory = getParentPath(directory);
    const tempPath = joinPath(directory, `${prefix}-${tempPaths.size}${RESERVED_SUFFIX}`);
    await recorder.preservePath(tempPath, 'create');
    tempPaths.set(path, tempPath);
    cleanup.defer(() => ignoreError(() => tree.withEntryPath(tempPath, fs.unlinkSync)));
    if (target.type === 'symlink') {
      tree.withEntryPath(tempPath, (entry) => fs.symlinkSync(latin1PathToBuffer(target.target ?? ''), entry));
      continue;
    }
    const firstPath = pathsByInode.getOrInsert(target.inode, tempPath);
    if (firstPath !== tempPath && tryLink(firstPath, tempPath)) continue;
    const sourceState = source && readFileState(tree, source.path);
    const sourcePath = source && isSameVersion(sourceState, source.state) ? source.path : undefined;
    if (sourcePath !== undefined && (source?.wasHardLinked === true || steps.has(sourcePath))) {
      // Recorded before the link, so that the recorder does not mistake it for one of the user's hard links.
      await recorder.preservePath(sourcePath, 'move');
      if (tryLink(sourcePath, tempPath)) {
        linkedInodes.add(sourceState?.inode ?? '');
        continue;
      }
    }
    using content =
      openBlob(blobDirectory, target) ?? (sourcePath === undefined ? undefined : openRegularFile(tree, sourcePath));
    if (!content) throw createConflictError([source?.path ?? path], recorder.scope.workspace, 'blocked');
    using tempFile = tree.withEntryPath(tempPath, (entry) => wrapFd(fs.openSync(entry, 'wx', 0o600)));
    await copyContent(content, tempFile.fd, tree.yieldIfDue);
  }
  return { tempPaths, linkedInodes };
}

/** Allocates the space that storing `steps` as an entry needs, until the result is disposed. Throws ENOSPC otherwise. */
function reserveEntrySpace({ directory }: Recorder, steps: Map<Path, RestoreStep>): Disposable {
  const file = join(directory, 'reserved.tmp');
  using cleanup = new DisposableStack();
  cleanup.defer(() => fs.rmSync(file, { force: true }));
  const byteCount = steps.values().reduce((sum, step) => sum + JSON.stringify(step).length, ENTRY_OVERHEAD_BYTES);
  fs.writeFileSync(file, Buffer.alloc(byteCount));
  return cleanup.move();
}

/**
 * Reverts `changes`, whose blobs are in `blobDirectory`. Every write goes through `recorder`, so after a failure the
 * caller can revert its recording. All copies precede the first change, so a full disk changes nothing.
 */
export async function restoreChanges(
  recorder: Recorder,
  changes: readonly PathChange[],
  blobDirectory: string,
  shouldOverwrite = false,
): Promise<void> {
  const { tree } = recorder;
  const steps = await planSteps(recorder, changes, shouldOverwrite);
  if (steps.size === 0) return;
  // A renamed file is restored by a link, and needs no copy.
  const sourcePaths = new Set(steps.values().map(({ source }) => source?.path));
  await recorder.reserveContent([...steps.keys()].filter((path) => !sourcePaths.has(path)));
  using _ = reserveEntrySpace(recorder, steps);
  // Reverting the recording writes to the journal, which fails on a full disk, so the copies are removed directly.
  using cleanup = new DisposableStack();
  const { tempPaths, linkedInodes } = await createTempFiles(recorder, steps, blobDirectory, cleanup);
  for (const { path, currentState } of steps.values())
    await recorder.preservePath(
      path,
      isDirectory(currentState) ? 'metadata' : linkedInodes.has(currentState?.inode ?? '') ? 'move' : 'remove',
    );
  cleanup.move();

  const finishStep = (): ReturnType<Yielder> => (recorder.touchJournal(), tree.yieldIfDue());
  const reversedSteps = [...steps.values()].reverse();
  for (const { path, currentState, target } of reversedSteps) {
    if (!currentState || (target && isDirectory(currentState) === isDirectory(target))) continue;
    tree.withEntryPath(path, isDirectory(currentState) ? fs.rmdirSync : fs.unlinkSync);
    await finishStep();
  }
  for (const { path, currentState, target } of steps.values()) {
    const tempPath = tempPaths.get(path);
    if (isDirectory(target) && !isDirectory(currentState))
      tree.withEntryPath(path, (entry) => fs.mkdirSync(entry, 0o700));
    if (tempPath === undefined) continue;
    withTwoPaths(tree, tempPath, path, fs.renameSync);
    // rename() leaves both names if they are one inode.
    if (currentState && linkedInodes.has(currentState.inode))
      tree.withEntryPath(tempPath, (entry) => fs.rmSync(entry, { force: true }));
    await finishStep();
  }
  for (const { path, target } of reversedSteps) {
    if (target) setAttributes(tree, path, target);
    await finishStep();
  }
}
