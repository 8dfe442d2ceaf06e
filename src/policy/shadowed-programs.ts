/**
 * A search of PATH skips a program that a job cannot access, and would run another with the same name. A stub that
 * fails with the cause replaces each such program.
 */
import { closeSync, constants, openSync, readSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { ignoreError } from '../common/protocol/refusal.ts';
import type { Denial } from '../common/protocol/results.ts';
import { FsDependencyTracker, type ResolvedPath } from '../os/fs-dependency-tracker.ts';
import { toNativePath } from '../os/paths.ts';
import { createFailureCommand, SANDBOX_RUNTIME_DIRECTORY } from './generated-files.ts';
import { hasUntrustedLink, isTrustedContent, type PathTrust } from './path-trust.ts';
import { findCoveringGrant, type Plan } from './plan.ts';
import { findMissingSymlinks } from './symlinks.ts';
import { isExecutable, listPathDirectories, MAX_DIRECTORY_NAMES } from './toolchains.ts';

export const STUB_DIRECTORY = `${SANDBOX_RUNTIME_DIRECTORY}/programs`;
const EXIT_NOT_EXECUTABLE = 126;
const MAX_SHEBANG_BYTES = 256;
/** A job can fill its own directories on PATH. */
const MAX_STUBS = 2048;

function readInterpreterPath(path: string): string | undefined {
  const header = Buffer.alloc(MAX_SHEBANG_BYTES);
  const fd = openSync(toNativePath(path), constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOFOLLOW);
  try {
    return /^#![ \t]*(\/\S+)/.exec(header.toString('utf8', 0, readSync(fd, header)))?.[1];
  } finally {
    closeSync(fd);
  }
}

interface StubOptions {
  /** Without it, no symlink's target is suggested as a grant. */
  readonly trust?: PathTrust;
  /** Returns why jobs cannot access `path`, if a grant would not help. */
  readonly explainCause?: (path: string) => string | undefined;
}

export function addProgramStubs(plan: Plan, tracker: FsDependencyTracker, { trust, explainCause }: StubOptions): Plan {
  // Thousands of names can be in two directories, so only the inaccessible programs are dependencies of the plan.
  const scanner = new FsDependencyTracker();
  const isAccessible = ({ path, links }: ResolvedPath): boolean =>
    findCoveringGrant(plan, path) !== undefined && findMissingSymlinks(plan, links).length === 0;

  /** Returns the file without which jobs cannot run `path`. execvp() also skips a script whose interpreter is missing. */
  function findInaccessiblePath(path: string): string | undefined {
    const program = scanner.resolvePath(path);
    if (!isAccessible(program)) return path;
    const interpreterPath = ignoreError(() => readInterpreterPath(program.path));
    return interpreterPath && !isAccessible(scanner.resolvePath(interpreterPath)) ? interpreterPath : undefined;
  }

  function createDenial(path: string, requiredPath: string): Denial {
    const target = tracker.resolvePath(requiredPath);
    const subject = requiredPath === path ? 'no grant covers it' : 'no grant covers its interpreter';
    // A job could choose the target of its symlink or the interpreter of its script, so neither is suggested.
    const isUserChosen =
      requiredPath === path
        ? !(trust ? hasUntrustedLink(trust, target) : target.links.length > 0)
        : trust && isTrustedContent(trust, tracker.resolvePath(path));
    const grantHint = isUserChosen
      ? `To allow it, add to the policy: filesystem: { read: [${JSON.stringify(requiredPath)}] }`
      : `To allow it, add the ${requiredPath === path ? "symlink's target" : 'interpreter'} to filesystem.read.`;
    const cause = explainCause?.(requiredPath) ?? explainCause?.(target.path);
    const hint = cause ? `It is first on PATH. ${cause}` : `It is first on PATH, but ${subject}. ${grantHint}`;
    return { kind: 'read', target: path, rule: 'filesystem.read', hint };
  }

  const searchPath = (plan.env.PATH ?? '').split(':');
  const directories = listPathDirectories(searchPath.join(':'), tracker);
  const entriesByName = new Map<string, string[]>();
  const listedPaths = new Set<string>();
  for (const { entry, directory } of directories) {
    // /bin and /usr/bin are usually one directory.
    if (isAccessible(directory) && listedPaths.has(directory.path)) continue;
    if (isAccessible(directory)) listedPaths.add(directory.path);
    for (const name of tracker.listNames(directory.path).slice(0, MAX_DIRECTORY_NAMES))
      entriesByName.getOrInsert(name, []).push(entry);
  }

  const [files, denialsByMarker] = [[...plan.files], new Map(plan.denialsByMarker)];
  const stubbedEntries = new Set<string>();
  for (const [name, entries] of entriesByName) {
    if (entries.length < 2) continue;
    if (files.length - plan.files.length >= MAX_STUBS) break;
    const stubPath = join(STUB_DIRECTORY, name);
    if (plan.files.some(({ path }) => path === stubPath)) continue;
    const paths = entries.slice(0, -1).map((entry) => join(entry, name));
    const path = paths.find((candidate) => {
      const program = scanner.resolvePath(candidate);
      return isExecutable(isAccessible(program) ? program : tracker.resolvePath(candidate));
    });
    const requiredPath = path && findInaccessiblePath(path);
    if (!requiredPath || !isExecutable(tracker.resolvePath(requiredPath))) continue;
    const denial = createDenial(path, requiredPath);
    const command = createFailureCommand(denial, denialsByMarker, EXIT_NOT_EXECUTABLE);
    files.push({ path: stubPath, content: `#!/bin/sh\n${command}\n`, isExecutable: true });
    stubbedEntries.add(dirname(denial.target));
  }
  if (stubbedEntries.size === 0) return plan;
  const stubIndex = searchPath.findIndex((entry) => stubbedEntries.has(resolve('/', entry)));
  const PATH = searchPath.toSpliced(stubIndex, 0, STUB_DIRECTORY).join(':');
  return { ...plan, files, denialsByMarker, env: { ...plan.env, PATH } };
}
