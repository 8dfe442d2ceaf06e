import { isUtf8 } from 'node:buffer';
import { formatPatch, OMIT_HEADERS, structuredPatch, type StructuredPatch } from 'diff';
import { formatSize } from '../../common/protocol/quantities.ts';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';
import type { AcceptedDifference, FilterResult } from './change-filtering.ts';
import type { Layers } from './compare.ts';
import { readContent } from './content.ts';
import { type Entry, isDirectory } from './entry.ts';
import type { FoldedDirectory } from './folding.ts';
import { findEnclosingPath, findRepository, type Path, quotePath } from './paths.ts';
import { isImpliedByDescendants } from './selection.ts';
import type { Tree } from './tree.ts';

export const MAX_PATCH_BYTES = 8 * 2 ** 20;
const MAX_NOTE_BYTES = 2 * 2 ** 20;
export const MAX_TEXT_BYTES = 2 * 2 ** 20;
/** The time limit for diffing, over the whole patch. After it, each file is shown as a full replacement. */
export const DIFF_TIMEOUT_MS = 5000;
/** The number of bytes that git searches for a NUL to detect a binary file. */
const SNIFF_BYTES = 8000;

/** One side of a file's patch. Undefined if the file does not exist. `text` is undefined for a binary file. */
export type PatchSide = { mode: '100644' | '100755' | '120000'; text: string | undefined } | undefined;

class LargeFileError extends Error {}

/** Returns a patch from the host to the sandbox. Changes that it omits or cannot express precede it as comments. */
export async function renderPatch(
  layers: Layers,
  { acceptedDifferences, denialsByPath }: FilterResult,
  foldedDirectories: ReadonlyMap<Path, FoldedDirectory>,
): Promise<string> {
  const deadline = Date.now() + DIFF_TIMEOUT_MS;
  const notes = new Set<string>();
  const sections: string[] = [];
  let [noteBytes, sectionBytes] = [0, 0];
  const addNote = (path: Path, noteText: string): void => {
    const line = `# ${quotePath(path)}: ${noteText}\n`;
    if (!notes.has(line)) noteBytes += line.length;
    if (noteBytes > MAX_NOTE_BYTES)
      throw new Refusal('TOO_LARGE', `The patch's notes exceed ${formatSize(MAX_NOTE_BYTES)}. Specify fewer paths.`);
    notes.add(line);
  };

  for (const path of denialsByPath.keys()) addNote(path, 'withheld, not shown');
  for (const { path, count } of foldedDirectories.values()) addNote(path, `ignored by git, ${count} changes not shown`);
  for (const difference of acceptedDifferences) {
    await layers.upper.yieldIfDue();
    const { path, hasConflict, hostEntry, after } = difference;
    const [repository, foldedPath] = [findRepository(path), findEnclosingPath(path, foldedDirectories)];
    if (hasConflict) addNote(repository ?? foldedPath ?? path, 'also changed on the host');
    if (foldedPath !== undefined) continue;
    const noteText = repository === undefined ? describeNonPatchChange(difference) : 'repository changed, not shown';
    if (noteText) addNote(repository ?? path, noteText);
    if (repository !== undefined || [hostEntry, after].every((entry) => !entry || isDirectory(entry))) continue;
    try {
      const section = sectionBytes > MAX_PATCH_BYTES ? '' : await renderFile(layers, difference, deadline);
      sectionBytes += Buffer.byteLength(section);
      if (sectionBytes <= MAX_PATCH_BYTES) sections.push(section);
      else addNote(path, `beyond the patch limit of ${formatSize(MAX_PATCH_BYTES)}, not shown`);
    } catch (error) {
      if (error instanceof LargeFileError) addNote(path, `${error.message}, not shown`);
      else if (getErrorCode(error) === 'EACCES') addNote(path, 'unreadable on the host, not shown');
      else throw error;
    }
  }
  return [...notes, ...sections].join('');
}

function describeNonPatchChange(difference: AcceptedDifference): string | undefined {
  const { hostEntry, after, hasChangedDescendants } = difference;
  if (hostEntry && after?.type === hostEntry.type) {
    const isInPatch =
      !isDirectory(after) && (hostEntry.mode ^ after.mode) & 0o100 && !((hostEntry.mode ^ after.mode) & ~0o111);
    if (hostEntry.mode === after.mode || isInPatch) return undefined;
    return `mode ${hostEntry.mode.toString(8)} becomes ${after.mode.toString(8)}`;
  }
  if (hasChangedDescendants || isImpliedByDescendants(difference)) return undefined;
  if (isDirectory(after)) return 'empty directory added';
  return isDirectory(hostEntry) ? 'empty directory deleted' : undefined;
}

async function renderFile({ host, upper }: Layers, difference: AcceptedDifference, deadline: number): Promise<string> {
  const { path, hostEntry, after, content } = difference;
  const oldFile = await readPatchSide(host, path, hostEntry);
  const newFile = await readPatchSide(upper, path, after, content);
  return renderSection(path, oldFile, newFile, deadline);
}

async function readPatchSide(tree: Tree, path: Path, entry?: Entry, content?: Buffer): Promise<PatchSide> {
  if (entry?.type !== 'file' && entry?.type !== 'symlink') return undefined;
  const regularMode = entry.type === 'file' && entry.mode & 0o100 ? '100755' : '100644';
  const mode = entry.type === 'symlink' && !content ? '120000' : regularMode;
  const isTooLarge = !content && entry.size > MAX_TEXT_BYTES;
  const bytes = content ?? (await readContent(tree, path, entry, isTooLarge ? SNIFF_BYTES : entry.size));
  if (bytes.includes(0)) return { mode, text: undefined };
  if (!isTooLarge) return { mode, text: isUtf8(bytes) ? bytes.toString() : undefined };
  throw new LargeFileError(`text file larger than ${formatSize(MAX_TEXT_BYTES)}`);
}

export async function renderSection(
  path: Path,
  oldFile: PatchSide,
  newFile: PatchSide,
  deadline: number,
): Promise<string> {
  // A change between a file and a symlink is a deletion followed by an addition.
  if (oldFile && newFile && (oldFile.mode === '120000') !== (newFile.mode === '120000')) {
    const deletion = await renderSection(path, oldFile, undefined, deadline);
    return deletion + (await renderSection(path, undefined, newFile, deadline));
  }
  const [oldName, newName] = [quotePath(`a/${path}`), quotePath(`b/${path}`)];
  const [oldLabel, newLabel] = [oldFile ? oldName : '/dev/null', newFile ? newName : '/dev/null'];
  let modeHeader = '';
  if (!oldFile) modeHeader = newFile ? `new file mode ${newFile.mode}\n` : '';
  else if (!newFile) modeHeader = `deleted file mode ${oldFile.mode}\n`;
  else if (oldFile.mode !== newFile.mode) modeHeader = `old mode ${oldFile.mode}\nnew mode ${newFile.mode}\n`;

  const [oldText, newText] = [oldFile ? oldFile.text : '', newFile ? newFile.text : ''];
  let body = '';
  if (oldText === undefined || newText === undefined) body = `Binary files ${oldLabel} and ${newLabel} differ\n`;
  else if (oldText !== newText)
    body = `--- ${oldLabel}\n+++ ${newLabel}\n${await renderHunks(oldText, newText, deadline)}`;
  return modeHeader || body ? `diff --git ${oldName} ${newName}\n${modeHeader}${body}` : '';
}

async function renderHunks(oldText: string, newText: string, deadline: number): Promise<string> {
  const timeoutMs = deadline - Date.now();
  // With a callback, structuredPatch yields to the event loop regularly.
  const patch = await new Promise<StructuredPatch | undefined>((callback) => {
    if (oldText === '' || newText === '' || timeoutMs <= 0) callback(undefined);
    else structuredPatch('', '', oldText, newText, '', '', { context: 3, timeout: timeoutMs, callback });
  });
  return patch ? formatPatch(patch, OMIT_HEADERS) : renderFullReplacement(oldText, newText);
}

function renderFullReplacement(oldText: string, newText: string): string {
  const renderSide = (sign: string, text: string) => {
    if (text === '') return { range: '0,0', lines: '' };
    const lines = text.replace(/\n$/, '').split('\n');
    const lineEnding = text.endsWith('\n') ? '\n' : '\n\\ No newline at end of file\n';
    return { range: `1,${lines.length}`, lines: sign + lines.join(`\n${sign}`) + lineEnding };
  };
  const [oldSide, newSide] = [renderSide('-', oldText), renderSide('+', newText)];
  return `@@ -${oldSide.range} +${newSide.range} @@\n${oldSide.lines}${newSide.lines}`;
}
