// Git's ignore rules, read only from the host: a staged .gitignore could otherwise hide a job's changes from review.
import ignore, { type Ignore } from 'ignore';
import { readContent } from './content.ts';
import { formatPath, getParentPath, joinPath, type Path } from './paths.ts';
import type { Tree } from './tree.ts';

export const MAX_IGNORE_FILE_BYTES = 2 ** 16;
/** Each pattern becomes a regular expression, whose matching time is exponential in its number of wildcards. */
const MAX_WILDCARDS = 3;

function parseIgnoreFile(text: string): Ignore {
  const isBounded = (pattern: string): boolean => (pattern.match(/\*+/g)?.length ?? 0) <= MAX_WILDCARDS;
  return ignore({ ignorecase: false, allowRelativePaths: true }).add(text.split(/\r?\n/).filter(isBounded));
}

/** Returns whether `rules` ignore `directory`, or undefined if no pattern matches it. */
function matchDirectory(rules: Ignore, directory: Path): boolean | undefined {
  const parentPath = getParentPath(directory);
  // A nearer file has re-included the parent, but `test` would still report the parent's match.
  if (parentPath !== '' && rules.ignores(`${formatPath(parentPath)}/`)) return false;
  const { ignored, unignored } = rules.test(`${formatPath(directory)}/`);
  return ignored || unignored ? ignored : undefined;
}

export class IgnoreRules {
  readonly #host: Tree;
  readonly #excludeRules: Ignore;
  readonly #rulesByDirectory = new Map<Path, Promise<Ignore | undefined>>();

  /** `excludeText` is the content of the repository's info/exclude. */
  constructor(host: Tree, excludeText: string) {
    this.#host = host;
    this.#excludeRules = parseIgnoreFile(excludeText);
  }

  /** No ancestor of `directory` may be ignored. As in git, the nearest file with a matching pattern decides. */
  async isDirectoryIgnored(directory: Path): Promise<boolean> {
    for (let base = getParentPath(directory); ; base = getParentPath(base)) {
      const rules = await this.#rulesByDirectory.getOrInsertComputed(base, (path) => this.#readRules(path));
      const isIgnored = rules && matchDirectory(rules, directory.slice(base === '' ? 0 : base.length + 1));
      if (isIgnored !== undefined) return isIgnored;
      if (base === '') return matchDirectory(this.#excludeRules, directory) ?? false;
    }
  }

  async #readRules(directory: Path): Promise<Ignore | undefined> {
    const path = joinPath(directory, '.gitignore');
    const entry = this.#host.getEntry(path);
    if (entry?.type !== 'file' || entry.size > MAX_IGNORE_FILE_BYTES) return undefined;
    const content = await readContent(this.#host, path, entry).catch(() => undefined);
    return content && parseIgnoreFile(content.toString());
  }
}
