import { createHash } from 'node:crypto';
import { getBaseName, type Path, findRepository } from './paths.ts';
import { detectIdLengths, INDEX_HEADER_BYTES, parseIndex } from '../git/index-file.ts';
import type { Yielder } from '../../common/yielder.ts';

/** The signatures of the index extensions that are caches, which git can regenerate. */
const CACHE_EXTENSIONS = ['TREE', 'UNTR', 'FSMN', 'EOIE', 'IEOT'];

/** A bare repository can have any name, and has an index only for each linked worktree. */
export const isGitIndex = (path: Path): boolean =>
  getBaseName(path) === 'index' && (findRepository(path) !== undefined || /\/worktrees\/[^/]+\/index$/.test(path));

/**
 * Returns a digest of the paths, modes, object ids, flags and non-cache extensions in `index`, or undefined if `index`
 * is malformed. Excludes the stat data, which `git status` rewrites.
 */
export async function digestIndex(index: Buffer, yieldIfDue: Yielder): Promise<string | undefined> {
  for (const idBytes of detectIdLengths(index)) {
    const hash = createHash('sha256').update(index.subarray(0, INDEX_HEADER_BYTES));
    let recordCount = 0;
    try {
      for (const record of parseIndex(index, idBytes)) {
        if ('name' in record) hash.update(record.modeBytes).update(record.bytes);
        else if (!CACHE_EXTENSIONS.includes(record.signature)) hash.update(record.bytes);
        if (++recordCount % 1024 === 0) await yieldIfDue();
      }
      return `index:${hash.digest('base64')}`;
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
    }
  }
  return undefined;
}
