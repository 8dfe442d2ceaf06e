/** Applies the file rules to an entry's changes: for its patch, and after an undo. */
import { isUtf8 } from 'node:buffer';
import { fstatSync, readFileSync } from 'node:fs';
import { dirname } from 'node:path';
import { formatSize } from '../../common/protocol/quantities.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { isCredentialContent, MAX_INSPECTED_BYTES } from '../rules/credential-files.ts';
import { readHostFile } from '../rules/host-file.ts';
import type { PathInspector } from '../rules/path-inspector.ts';
import { DIFF_TIMEOUT_MS, MAX_PATCH_BYTES, MAX_TEXT_BYTES, type PatchSide, renderSection } from '../staging/patch.ts';
import { findEnclosingPath, findRepository, latin1PathToBuffer, parsePath, quotePath } from '../staging/paths.ts';
import type { Path } from '../staging/paths.ts';
import { type Descriptor, Tree } from '../staging/tree.ts';
import { createYielder } from '../../common/yielder.ts';
import { findBlobPath, openBlob } from './blobs.ts';
import { formatChangedPath } from './changes.ts';
import { getEntryFiles } from './entry-files.ts';
import type { Entry } from './entry-store.ts';
import { type FileState, isSameVersion, openRegularFile, readFileState, toHostPath, toTreePath } from './file-state.ts';
import type { History } from './history.ts';
import { type EntryChanges, readChanges } from './undo.ts';

/** Returns one side of a patch, or the reason why it is not shown. */
async function readPatchSide(
  state: FileState | undefined,
  openContent: (state: FileState) => Promise<Descriptor | string>,
): Promise<PatchSide | string> {
  if (state?.type === 'symlink') return { mode: '120000', text: latin1PathToBuffer(state.target ?? '').toString() };
  if (state?.type !== 'file') return undefined;
  const fileOrReason = await openContent(state);
  if (typeof fileOrReason === 'string') return fileOrReason;
  using file = fileOrReason;
  if (fstatSync(file.fd).size > MAX_TEXT_BYTES) return `larger than ${formatSize(MAX_TEXT_BYTES)}`;
  const content = readFileSync(file.fd);
  if (isCredentialContent(content)) return 'hidden';
  return {
    mode: state.mode & 0o100 ? '100755' : '100644',
    text: isUtf8(content) && !content.includes(0) ? content.toString() : undefined,
  };
}

export interface PatchOptions {
  /** The directory to which the patch's paths are relative. It contains the entry's workspace. */
  readonly baseDirectory: string;
  /** The workspace's entries after this one, oldest first. */
  readonly laterEntries: readonly Entry[];
}

/** Returns a patch from the original files to the entry's. Omitted changes precede it as comments. */
export async function renderEntryPatch(
  history: History,
  selection: EntryChanges,
  { rules }: PathInspector,
  { baseDirectory, laterEntries }: PatchOptions,
): Promise<string> {
  const { entry, scope, changes } = selection;
  using tree = new Tree('/', getEntryFiles(entry.directory).unlockRecord, scope.client);
  const deadline = Date.now() + DIFF_TIMEOUT_MS;
  const notes = new Set<string>();
  const sections: string[] = [];
  let patchLength = 0;
  const toPatchPath = (path: Path): Path => parsePath(formatChangedPath(path, baseDirectory));
  const addNote = (path: Path, text: string): void => void notes.add(`# ${quotePath(toPatchPath(path))}: ${text}\n`);
  const laterChanges = new Map<Entry, Promise<Map<string | undefined, FileState | undefined>>>();
  const readOriginalStates = async (laterEntry: Entry) =>
    new Map((await readChanges(laterEntry)).changes.map(({ before }) => [before?.inode, before]));
  /** Opens the file at `path`, or the copy that a later entry saved before it changed that file. */
  const openVersion = async (path: Path, state: FileState): Promise<Descriptor | string> => {
    if (isSameVersion(readFileState(tree, path), state)) return openRegularFile(tree, path);
    const laterEntry = laterEntries.find(({ directory }) => findBlobPath(directory, state) !== undefined);
    const originalStates = await (laterEntry && laterChanges.getOrInsertComputed(laterEntry, readOriginalStates));
    const isSaved = laterEntry && isSameVersion(originalStates?.get(state.inode), state);
    return (isSaved ? openBlob(laterEntry.directory, state) : undefined) ?? 'changed since';
  };
  // A root daemon can read another user's files, which the job could only rename.
  const ownerUid = tree.uid === 0 ? tree.lstat(toTreePath(scope.workspace))?.uid : undefined;
  const hasOtherOwner = (state: FileState | undefined): boolean =>
    ownerUid !== undefined && !!state && state.uid !== ownerUid;
  const otherOwnerPaths = new Set(
    changes.flatMap(({ path, before, after }) => (hasOtherOwner(before) || hasOtherOwner(after) ? path : [])),
  );
  const isHidden = (path: Path): boolean => {
    if (findEnclosingPath(path, otherOwnerPaths) !== undefined) return true;
    rules.refreshReferences(dirname(toHostPath(path)));
    const { hide, protect } = rules.getGuards(toHostPath(path), false);
    return hide !== undefined || protect?.mode === 'gitConfig';
  };

  for (const { path, before, after, source } of changes) {
    await tree.yieldIfDue();
    const foldedPath = findRepository(path) ?? history.findRebuildableRoot(path, scope.workspace);
    if (foldedPath !== undefined) addNote(foldedPath, 'changed, not shown');
    else if (before?.type === after?.type && (before?.mode ?? 0) !== after?.mode)
      addNote(path, `mode ${before?.mode.toString(8)} becomes ${after?.mode.toString(8)}`);
    if (
      foldedPath !== undefined ||
      [before, after].every((state) => state?.type !== 'file' && state?.type !== 'symlink')
    )
      continue;
    const openOriginal = async (state: FileState): Promise<Descriptor | string> =>
      openBlob(entry.directory, state) ?? (source ? openVersion(source.path, source.state) : 'no longer stored');
    const oldFile = isHidden(path) ? 'hidden' : await readPatchSide(before, openOriginal);
    const newFile =
      typeof oldFile === 'string' ? undefined : await readPatchSide(after, (state) => openVersion(path, state));
    if (typeof oldFile === 'string') addNote(path, `${oldFile}, not shown`);
    else if (typeof newFile === 'string') addNote(path, `${newFile}, not shown`);
    else {
      sections.push(await renderSection(toPatchPath(path), oldFile, newFile, deadline));
      patchLength += sections.at(-1)?.length ?? 0;
    }
    if (patchLength + 100 * notes.size > MAX_PATCH_BYTES)
      throw new Refusal('TOO_LARGE', `The patch exceeds ${formatSize(MAX_PATCH_BYTES)}. Specify fewer paths.`);
  }
  return [...notes, ...sections].join('');
}

/** A restored file has a new inode. If a job wrote its content, later jobs must still be able to read it. */
export async function recordAuthoredFiles({ scope, changes }: EntryChanges, inspector: PathInspector): Promise<void> {
  const { authoredContent } = inspector.store;
  const yieldIfDue = createYielder();
  for (const { path, before, source } of changes) {
    await yieldIfDue();
    if (before?.type !== 'file' || source || before.size > MAX_INSPECTED_BYTES || findRepository(path) !== undefined)
      continue;
    const hostFile = readHostFile(toHostPath(path), MAX_INSPECTED_BYTES);
    if (hostFile?.file && authoredContent.hasContent(scope.workspace, hostFile.file.content))
      authoredContent.addFile(hostFile);
  }
}
