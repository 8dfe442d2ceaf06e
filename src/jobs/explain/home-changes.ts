/** Reports the files that a job leaves in its scratch home directory, which the same command would keep on the host. */
import { join, relative } from 'node:path';
import { quoteText } from '../../common/protocol/validation.ts';
import { getAncestors, isWithin } from '../../os/paths.ts';
import { matchesPathList } from '../../policy/baselines.ts';
import type { Plan } from '../../policy/plan.ts';
import type { SandboxPaths } from '../../sandbox/sandbox-paths.ts';
import { mapToHostHome } from './denied-reads.ts';

const MAX_TRACKED_PATHS = 4096;
const MAX_LISTED_PATHS = 3;

export class HomeChanges {
  readonly #paths: SandboxPaths;
  /** Unlike that of `#paths`, it has the host's paths of the generated files. */
  readonly #plan: Plan;
  readonly #changedPaths = new Set<string>();

  constructor(paths: SandboxPaths, plan: Plan) {
    this.#paths = paths;
    this.#plan = plan;
  }

  /** `operation` is that of a `homeChange` report (docs/launcher.md). */
  recordChange(operation: string, sandboxPath: string, isDirectory: boolean): void {
    const path = mapToHostHome(this.#paths, sandboxPath);
    if (operation === 'remove' || operation === 'renameFrom') {
      for (const changedPath of isDirectory ? this.#changedPaths : [path])
        if (isWithin(changedPath, path)) this.#changedPaths.delete(changedPath);
    } else if (operation !== 'modify' && (!isDirectory || operation === 'renameTo')) {
      const filePath = isDirectory ? join(path, '*') : path;
      if (this.#changedPaths.size < MAX_TRACKED_PATHS && !matchesPathList('disposable', this.#plan, filePath))
        this.#changedPaths.add(filePath);
    }
  }

  createNotice(): string | undefined {
    if (this.#changedPaths.size === 0) return undefined;
    const { account, grants, files } = this.#plan;
    const abbreviatePath = (path: string): string => join('~', relative(account.home, path));
    const directories = new Set<string>();
    const listedPaths = new Set<string>();
    for (const path of this.#changedPaths) {
      // `filesystem.persist` takes a directory that contains no grant or generated file.
      const directory = getAncestors(path, account.home).findLast(
        (candidate) =>
          !/\/\.(?:config|local(?:\/share)?)$/.test(candidate) &&
          ![...grants, ...files].some((entry) => isWithin(entry.path, candidate)),
      );
      if (directory) directories.add(abbreviatePath(directory));
      listedPaths.add(abbreviatePath(directory ?? path));
    }
    const formatPaths = (paths: Set<string>, quotePath: (path: string) => string): string =>
      [...paths].slice(0, MAX_LISTED_PATHS).map(quotePath).join(', ');
    const remainingCount = listedPaths.size - MAX_LISTED_PATHS;
    return [
      `The job's changes to ${formatPaths(listedPaths, (path) => quoteText(path))}${remainingCount > 0 ? ` and ${remainingCount} more` : ''} are not kept: its home directory is deleted with the sandbox.`,
      directories.size > 0 &&
        `To keep a directory for later jobs, add to the policy: filesystem: { persist: [${formatPaths(directories, (path) => JSON.stringify(path))}] }`,
      listedPaths.size > directories.size &&
        '(filesystem.persist cannot keep a single file. Change it on the host, or run with --session, which keeps the home directory.)',
    ]
      .filter(Boolean)
      .join(' ');
  }
}
