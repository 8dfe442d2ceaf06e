/** Pure: compiles a plan to a firejail profile. */
import { dirname, resolve } from 'node:path';
import { quoteText } from '../../../common/protocol/validation.ts';
import { isWithin } from '../../../os/paths.ts';
import { findCoveringGrant, type Plan } from '../../../policy/plan.ts';
import type { BackendRequirements } from '../../backend.ts';
import { FIRST_BACKEND_FD } from '../../launcher/launcher.ts';
import { findUnsupportedHostedRule } from '../hosted/unsupported-rules.ts';
import { type UnsupportedRule, createUnenforceableError } from '../unsupported-rule.ts';

/** Cordon's directory in the sandbox's private /tmp. */
export const PRIVATE_DIRECTORY = '/tmp/.cordon';

const [PROFILE_FD, LAUNCHER_FD] = [FIRST_BACKEND_FD, FIRST_BACKEND_FD + 1];

export const FIREJAIL_ARGUMENTS = [
  `--profile=/proc/self/fd/${PROFILE_FD}`,
  '--',
  `/proc/self/fd/${LAUNCHER_FD}`,
  'reaper',
];

const FIXED_DIRECTIVES = [
  '# The launcher adds the seccomp allow-list, and the Landlock rules that make reads and writes an allow-list.',
  ...['quiet', 'caps.drop all', 'nonewprivs', 'net none', 'ipc-namespace', 'private-dev', 'private-tmp'],
  '# private-tmp would otherwise expose these host sockets.',
  ...['.X11-unix', 'sndio', 'pulse*'].map((name) => `nowhitelist /tmp/${name}`),
  '# The sandbox terminates when the launcher exits.',
  ...['deterministic-shutdown', `keep-fd 3,4,${LAUNCHER_FD}`],
  '# firejail would otherwise mount over these directories, and writes to a grant in them would be lost.',
  ...['allusers', 'keep-config-pulse', 'keep-var-tmp', 'writable-etc', 'writable-run-user', 'writable-var'],
  'writable-var-log',
];

/** firejail rejects some of these characters, and parses the others as a comment, macro, glob or padding. */
// eslint-disable-next-line no-control-regex
const SPECIAL_SYNTAX_PATTERN = /[\x00-\x1f\x7f\\&!?"<>%^{};,*[\]#]|\.\.| {2}| $|\p{Surrogate}/u;
const MAX_PATH_BYTES = 4000;

const isInTmp = (path: string): boolean => isWithin(path, '/tmp');

function findUnsupportedPath({ path, rule }: { path: string; rule: string }): UnsupportedRule | undefined {
  if (!SPECIAL_SYNTAX_PATTERN.test(path) && Buffer.byteLength(path) <= MAX_PATH_BYTES) return undefined;
  return { rule, action: `represent the path ${quoteText(path)} in a profile`, workaround: 'Rename the path' };
}

export function findUnsupportedFirejailRule(requirements: BackendRequirements): UnsupportedRule | undefined {
  const { grants } = requirements.plan;
  for (const { path, rule } of grants)
    if (isWithin('/tmp', path) || isWithin(path, '/dev/shm') || isWithin(path, PRIVATE_DIRECTORY))
      return { rule, action: `grant ${quoteText(path)}, which overlaps the sandbox's scratch directories` };
  const tmpGrants = grants.filter(({ path }) => isInTmp(path));
  return tmpGrants.map(findUnsupportedPath).find(Boolean) ?? findUnsupportedHostedRule(requirements);
}

/** Returns the host paths that are mounted in the sandbox's /tmp. `programs` are the guest programs' paths. */
export function listExposedTmpPaths(
  plan: Plan,
  programs: readonly string[],
  storePaths: readonly string[] = [],
): { path: string; isWritable: boolean }[] {
  return [
    ...programs.filter((path) => !findCoveringGrant(plan, path)).map((path) => ({ path, isWritable: false })),
    ...plan.grants.map(({ path, access }) => ({ path, isWritable: access === 'write' })),
    ...storePaths.map((path) => ({ path, isWritable: true })),
  ].filter(({ path }) => isInTmp(path));
}

/** Throws UNENFORCEABLE for a path that the profile syntax cannot represent. */
export function compileFirejail(plan: Plan, programs: readonly string[], storePaths?: readonly string[]): string {
  const exposedPaths = listExposedTmpPaths(plan, programs, storePaths);
  // Whitelisting a symlink also exposes its target, so the target must be granted.
  const links = plan.links.filter(
    ({ path, target }) => isInTmp(path) && findCoveringGrant(plan, resolve(dirname(path), target)),
  );
  const paths = [...exposedPaths, ...links].map(({ path }) => path);
  for (const path of paths) {
    const unsupportedRule = findUnsupportedPath({ path, rule: 'filesystem' });
    if (unsupportedRule) throw createUnenforceableError('firejail', unsupportedRule);
  }
  const isNested = (path: string): boolean =>
    exposedPaths.some((parent) => parent.path !== path && isWithin(path, parent.path));
  return [
    ...FIXED_DIRECTIVES,
    '# Grants in /tmp',
    ...paths.filter((path) => !isNested(path)).map((path) => `whitelist ${path}`),
    ...exposedPaths
      .filter(({ path, isWritable }) => !isWritable || isNested(path))
      .map(({ path, isWritable }) => `${isWritable ? 'read-write' : 'read-only'} ${path}`),
    '',
  ].join('\n');
}
