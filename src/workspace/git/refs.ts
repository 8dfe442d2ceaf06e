import { ignoreError } from '../../common/protocol/refusal.ts';
import { decodePath } from '../../common/path-encoding.ts';
import { tryLstat } from '../../os/paths.ts';
import { listGitDirectory, readFile } from './files.ts';
import { readReftable } from './reftable.ts';

const MAX_REF_BYTES = 4096;
const MAX_LIST_BYTES = 32 * 2 ** 20;
const MAX_LOOSE_REF_COUNT = 50_000;
const MAX_TIP_COUNT = 200_000;
const MAX_WORKTREE_COUNT = 1000;
const MAX_SYMREF_DEPTH = 5;
const PSEUDO_REFS = [
  ...['FETCH_HEAD', 'ORIG_HEAD', 'MERGE_HEAD', 'CHERRY_PICK_HEAD', 'REVERT_HEAD', 'REBASE_HEAD', 'AUTO_MERGE'],
  ...['MERGE_AUTOSTASH', 'rebase-merge/autostash', 'rebase-apply/autostash'],
];

const parseId = (text: string): string | undefined => /^(?:[\da-f]{64}|[\da-f]{40})/i.exec(text)?.[0].toLowerCase();
const parseSymref = (text: string): string | undefined => /^ref:\s*(\S*)/.exec(text)?.[1];
const readText = (path: string, maxBytes: number): string => decodePath(readFile(path, maxBytes) ?? Buffer.of());

/** Returns `commonDirectory` and the git directory of each linked worktree. */
export function listGitDirectories(commonDirectory: string): string[] {
  const entries = listGitDirectory(`${commonDirectory}/worktrees`).filter((entry) => !entry.isFile());
  if (entries.length > MAX_WORKTREE_COUNT) throw new RangeError(`more than ${MAX_WORKTREE_COUNT} worktrees`);
  return [commonDirectory, ...entries.map(({ name }) => `${commonDirectory}/worktrees/${name}`)];
}

/** Returns the id that HEAD resolves to, or undefined on an unborn branch. Throws if a ref is unreadable. */
export function resolveHead(gitDirectory: string, commonDirectory: string): string | undefined {
  let value = readReftable(gitDirectory, 'r').get('HEAD') ?? readText(`${gitDirectory}/HEAD`, MAX_REF_BYTES);
  for (let depth = 0, name; depth < MAX_SYMREF_DEPTH && (name = parseSymref(value)); depth++) {
    value = readReftable(commonDirectory, 'r').get(name) ?? readText(`${commonDirectory}/${name}`, MAX_REF_BYTES);
    if (value) continue;
    const packedRefs = readText(`${commonDirectory}/packed-refs`, MAX_LIST_BYTES);
    const end = packedRefs.indexOf(` ${name}\n`);
    value = packedRefs.slice(packedRefs.lastIndexOf('\n', end) + 1, Math.max(end, 0));
  }
  return parseId(value);
}

/**
 * Returns the id in every ref and HEAD of every worktree, branches first. Returns undefined if git might resolve
 * a ref that this function cannot: a symlink, an unreadable file, a symref out of refs/, or input past a limit.
 * Omits a loose or packed ref named `excludedRef`.
 */
export function readTips(commonDirectory: string, excludedRef?: string): string[] | undefined {
  const tips = new Set<string>();
  let looseCount = 0;
  const addValue = (value: string): void => {
    const [id, target] = [parseId(value), parseSymref(value)];
    if (target !== undefined && !target.startsWith('refs/'))
      throw new Error(`symref target ${target} is outside refs/`);
    if (id && tips.add(id).size > MAX_TIP_COUNT) throw new RangeError(`more than ${MAX_TIP_COUNT} refs`);
  };
  const addLooseRefs = (directory: string): void => {
    for (const entry of listGitDirectory(directory)) {
      if (++looseCount > MAX_LOOSE_REF_COUNT) throw new RangeError(`more than ${MAX_LOOSE_REF_COUNT} loose refs`);
      if (`${directory}/${entry.name}` === `${commonDirectory}/${excludedRef ?? ''}`) continue;
      if (entry.isDirectory()) addLooseRefs(`${directory}/${entry.name}`);
      else if (!entry.name.endsWith('.lock')) addValue(readText(`${directory}/${entry.name}`, MAX_REF_BYTES));
    }
  };
  return ignoreError(() => {
    const deadline = performance.now() + 2000;
    for (const directory of listGitDirectories(commonDirectory)) {
      if (performance.now() > deadline) return undefined;
      addValue(readText(`${directory}/HEAD`, MAX_REF_BYTES));
      addLooseRefs(`${directory}/refs`);
      readReftable(directory, 'r').forEach(addValue);
    }
    // Read last: `git pack-refs` writes this file before it deletes the loose refs.
    const packedRefs = readText(`${commonDirectory}/packed-refs`, MAX_LIST_BYTES).matchAll(/^(\w+).?(.*)/gm);
    for (const [, id = '', name] of packedRefs) if (name !== excludedRef) addValue(id);
    return [...tips];
  });
}

/** Returns the ids in FETCH_HEAD, which `git fetch` writes even if it updates no ref. */
export const readFetchedIds = (gitDirectory: string): string[] =>
  (ignoreError(() => readText(`${gitDirectory}/FETCH_HEAD`, MAX_LIST_BYTES)) ?? '')
    .split('\n', MAX_LOOSE_REF_COUNT)
    .flatMap((line) => parseId(line) ?? []);

/** Returns the new id of each reflog entry of `refName`. A corrupt reflog has no entries. */
export function readReflog(gitDirectory: string, refName: string): string[] {
  const readIds = (): string[] => {
    if (tryLstat(`${gitDirectory}/reftable`)) {
      return [...readReftable(gitDirectory, 'g')].flatMap(([key, id]) => (key.startsWith(`${refName}\0`) ? id : []));
    }
    const lines = readText(`${gitDirectory}/logs/${refName}`, MAX_LIST_BYTES).matchAll(/^\w{40,64} (\w+)/gm);
    return [...lines].flatMap(([, id = '']) => parseId(id) ?? []);
  };
  return (ignoreError(readIds) ?? []).filter((id) => /[^0]/.test(id));
}

/** Returns the ids in every reflog, and in the files with which git refers to commits outside refs/. */
export function readUnreferencedRoots(commonDirectory: string): string[] {
  const ids = new Set<string>();
  let fileCount = 0;
  const addFile = (path: string): void => {
    const text = ignoreError(() => readText(path, MAX_LIST_BYTES)) ?? '';
    for (const [, ...lineIds] of text.matchAll(/^([\da-f]{40,64})(?: ([\da-f]{40,64}))?/gm))
      for (const id of lineIds) if (id) ids.add(id);
  };
  const addDirectory = (directory: string): void => {
    for (const entry of ignoreError(() => listGitDirectory(directory)) ?? [])
      if (++fileCount <= MAX_LOOSE_REF_COUNT)
        (entry.isDirectory() ? addDirectory : addFile)(`${directory}/${entry.name}`);
  };
  for (const directory of listGitDirectories(commonDirectory)) {
    for (const name of PSEUDO_REFS) addFile(`${directory}/${name}`);
    addDirectory(`${directory}/logs`);
    for (const id of ignoreError(() => readReftable(directory, 'g'))?.values() ?? []) ids.add(id);
  }
  return [...ids].filter((id) => parseId(id) === id && /[^0]/.test(id));
}

/** Returns the name of the ref that HEAD points to, or undefined if HEAD is detached. Does not read reftable. */
export const readHeadTarget = (gitDirectory: string): string | undefined =>
  parseSymref(readText(`${gitDirectory}/HEAD`, MAX_REF_BYTES));

export const listPackedRefNames = (commonDirectory: string): string[] =>
  readText(`${commonDirectory}/packed-refs`, MAX_LIST_BYTES).match(/(?<=^[\da-f]{40,64} ).+/gim) ?? [];
