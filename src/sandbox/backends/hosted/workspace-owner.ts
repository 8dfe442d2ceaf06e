/** Without id-mapped mounts, a root daemon's job can write another user's directory only by running as that user. */
import { cpSync, lchownSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { GUEST_DIRECTORY } from '../../../common/installation.ts';
import { ignoreError } from '../../../common/protocol/refusal.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import { FsDependencyTracker } from '../../../os/fs-dependency-tracker.ts';
import { getAncestors, listDirectory, toNativePath } from '../../../os/paths.ts';
import { getClientAccount } from '../../../os/user-account.ts';
import { findCoveringGrant, type Grant, type Plan } from '../../../policy/plan.ts';
import { addProgramStubs } from '../../../policy/shadowed-programs.ts';
import type { HostUser } from '../../launcher/launch.ts';
import { createUnenforceableError } from '../unsupported-rule.ts';
import type { HostedLayout } from './layout.ts';

const [S_IXOTH, S_IXALL] = [0o001, 0o111];

/** Pure: returns the workspace's owner, if the daemon is root and the owner is not. The user is never in root's group. */
export function getWorkspaceOwner({ account, workspace, grants }: Plan): HostUser | undefined {
  const grant = workspace && findCoveringGrant({ grants }, workspace.path);
  if (account.uid !== 0 || !grant || grant.owner.uid === 0) return undefined;
  // Reading the workspace needs no other user, and root's grants may be readable by root only.
  if (grant.access === 'read' && grants.some(({ source, owner }) => source === 'policy' && owner.uid === 0))
    return undefined;
  return { uid: grant.owner.uid, gid: grant.owner.gid || grant.owner.uid, groups: [] };
}

/** Returns an ancestor of `path` whose mode denies `user` a lookup. */
function findInaccessibleAncestor(path: string, user: HostUser): string | undefined {
  return getAncestors(path).findLast((directory) => {
    const { mode = S_IXALL, uid, gid } = ignoreError(() => statSync(toNativePath(directory))) ?? {};
    return (mode & (S_IXOTH << (uid === user.uid ? 6 : gid === user.gid ? 3 : 0))) === 0;
  });
}

/** Returns why a job that runs as `user` cannot access `path` under any policy, or undefined if it can. */
export function explainInaccessiblePath(path: string, user: HostUser): string | undefined {
  const directory = findInaccessibleAncestor(path, user);
  return (
    directory &&
    `The job runs as the workspace's owner, uid ${user.uid}, who cannot enter ${quoteText(directory)}. Move it, or let that user enter the directory.`
  );
}

/**
 * Returns `plan` without the toolchains that `user` cannot access, such as those in /root. Throws UNENFORCEABLE if
 * `user` cannot access another grant, or one of `programs`.
 */
export function restrictPlanToUser(plan: Plan, user: HostUser, programs: readonly string[]): Plan {
  const isOptional = ({ source }: Grant): boolean => source === 'toolchain' || source === 'system';
  const requiredPaths = [
    ...plan.grants.filter((grant) => !isOptional(grant)),
    ...programs.map((path) => ({ path, rule: 'runtime' })),
  ];
  for (const { path, rule } of requiredPaths) {
    const directory = findInaccessibleAncestor(path, user);
    if (directory === undefined) continue;
    throw createUnenforceableError('landlock', {
      rule,
      action: `give the job ${quoteText(path)}: it runs as the workspace's owner, uid ${user.uid}, who cannot enter ${quoteText(directory)}`,
      workaround: 'Move it, or let that user enter the directory',
    });
  }
  const { name } = getClientAccount(user.uid, user.gid);
  const grants = plan.grants.filter(({ path }) => findInaccessibleAncestor(path, user) === undefined);
  const links = plan.links.filter(({ path }) => findInaccessibleAncestor(path, user) === undefined);
  const userPlan = { ...plan, grants, links, env: { ...plan.env, USER: name, LOGNAME: name } };
  if (!plan.policy.toolchains || (grants.length === plan.grants.length && links.length === plan.links.length))
    return userPlan;
  return addProgramStubs(userPlan, new FsDependencyTracker(), {
    explainCause: (path) => explainInaccessiblePath(path, user),
  });
}

/** Copies the guests into the private directory, since the daemon's copy is in its state directory. */
export function copyGuests(layout: HostedLayout): HostedLayout {
  const guestsDirectory = join(layout.paths.generatedDirectory, 'guest');
  cpSync(GUEST_DIRECTORY, guestsDirectory, { recursive: true });
  return { ...layout, paths: { ...layout.paths, guestsDirectory } };
}

/** Changes the owner of `directory` last, so that `user` cannot replace an entry with a symlink during the walk. */
export function changeTreeOwner(directory: string, user: HostUser): void {
  for (const entry of listDirectory(directory)) {
    const path = join(directory, entry.name);
    if (entry.isDirectory()) changeTreeOwner(path, user);
    else lchownSync(toNativePath(path), user.uid, user.gid);
  }
  lchownSync(toNativePath(directory), user.uid, user.gid);
}
