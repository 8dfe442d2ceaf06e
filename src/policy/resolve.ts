/** Resolves a policy to a Plan for one workspace, from the current state of the host's file system. */
import { join, resolve } from 'node:path';
import { isMac } from '../common/platform.ts';
import { PrivateRefusal, Refusal } from '../common/protocol/refusal.ts';
import { quoteText } from '../common/protocol/validation.ts';
import type { FsDependencyTracker, ResolvedPath } from '../os/fs-dependency-tracker.ts';
import { isWithin } from '../os/paths.ts';
import type { UserAccount } from '../os/user-account.ts';
import { BASELINE } from './baselines.ts';
import { generateSandboxFiles } from './generated-files.ts';
import { generateResolverFiles } from './network/resolver-files.ts';
import { getAlternateCheckout } from './git/alternates.ts';
import { type CheckoutLayout, findCheckoutLayout, findGrantableAlternates } from './git/checkout.ts';
import { findGitDirectory } from './git/repository.ts';
import { resolveUserGitSettings } from './git/user-settings.ts';
import { GrantSet } from './grant-set.ts';
import { loadPolicy, type PolicySource } from './load.ts';
import { coversWorkspace, PatternList } from './patterns.ts';
import { type GeneratedFile, findCoveringGrant, type Plan, type ReservedPath } from './plan.ts';
import { addPolicyGrants } from './policy-grants.ts';
import { hashPolicy, type Policy, formatRule } from './policy.ts';
import { checkSecretHosts } from './secrets/grants.ts';
import { addProgramStubs } from './shadowed-programs.ts';
import { resolveStoredDirectories } from './stored-directories.ts';
import { addSystemGrants, containsSystemFiles, isInSystemDirectory, isSandboxInternalPath } from './system-grants.ts';
import { addToolchainGrants } from './toolchains.ts';
import { addPathSettings } from './tools/cache-locations.ts';
import { resolveToolSettings } from './tools/settings/index.ts';

export interface PlanRequest {
  readonly policy: PolicySource;
  readonly workspace: string | undefined;
  /** The caller's PATH. */
  readonly searchPath: string;
  /** A principal's workspace roots. A checkout outside them is not granted. */
  readonly workspaceRoots?: readonly string[] | undefined;
  readonly isStaged?: boolean | undefined;
  /** The caller's XDG_CONFIG_HOME. */
  readonly configHome?: string | undefined;
  /** The caller's variables that match TOOL_VARIABLES. */
  readonly toolEnv?: Readonly<Record<string, string | undefined>>;
  /** Those of another plan, from whose network rules `policy` is derived. */
  readonly userRegistries?: readonly string[] | undefined;
}

export interface PlanHost {
  readonly account: UserAccount;
  readonly policyDirectory: string;
  /** The paths of the daemon's socket, state, configuration and code. */
  readonly reserved: readonly ReservedPath[];
  /** Returns true if a job of any earlier plan could have written `path`. */
  readonly mayBeJobWritten?: (path: string) => boolean;
}

/** Returns the hidden path of `host.reserved` that contains `target`. */
const findHiddenAncestor = (host: PlanHost, target: string, tracker: FsDependencyTracker): ReservedPath | undefined =>
  host.reserved.find(({ path, effect }) => effect === 'hide' && isWithin(target, tracker.resolvePath(path).path));

function resolveWorkspace(requestedPath: string, host: PlanHost, tracker: FsDependencyTracker): ResolvedPath {
  const { account } = host;
  const workspace = tracker.resolvePath(requestedPath);
  const createForbiddenError = (reason: string): Refusal =>
    new Refusal('FORBIDDEN', `The workspace ${quoteText(requestedPath)} is refused: ${reason}.`);
  if (!workspace.stats?.isDirectory()) {
    const reason = workspace.stats ? 'is not a directory' : 'does not exist, or this user cannot access it';
    throw new Refusal('INVALID_REQUEST', `The workspace ${quoteText(requestedPath)} ${reason}.`);
  }
  const homePaths = [account.home, account.registeredHome].map((home) => tracker.resolvePath(home).path);
  if (homePaths.some((home) => isWithin(home, workspace.path)) || workspace.path === '/')
    throw createForbiddenError('it is the home directory or one of its ancestors. Choose a project directory');
  if (containsSystemFiles(workspace.path) || isSandboxInternalPath(workspace.path) || isWithin(workspace.path, '/sys'))
    throw createForbiddenError('it is a system directory');
  const hiddenAncestor = findHiddenAncestor(host, workspace.path, tracker);
  if (hiddenAncestor) throw createForbiddenError(`it is inside ${hiddenAncestor.reason}`);
  return workspace;
}

/** Grants the repository of `workspace`, and read access to the checkout of which it is a subdirectory. */
function addCheckoutGrants(
  workspace: ResolvedPath,
  policy: Policy,
  request: PlanRequest,
  { account }: PlanHost,
  grantSet: GrantSet,
  tracker: FsDependencyTracker,
): CheckoutLayout & { alternateCheckouts?: string[] } {
  const workspaceGrant = findCoveringGrant(grantSet.buildGrants(), workspace.path);
  if (workspaceGrant?.source !== 'policy') return {};
  const homePaths = [account.home, account.registeredHome].map((home) => tracker.resolvePath(home).path);
  const search = { workspace, homePaths, allowedRoots: request.workspaceRoots, searchesParents: policy.toolchains };
  const { checkout, repository } = findCheckoutLayout(search, tracker);
  // The workspace must stay visible, and its siblings under the same rule hidden.
  if (checkout && coversWorkspace([...policy.hide, ...policy.hideUncommitted], checkout.path, workspace.path))
    return {};
  // The daemon cannot restore a stage's files after git has updated only a part of the working tree.
  const access = checkout && request.isStaged ? 'read' : workspaceGrant.access;
  if (checkout) grantSet.add(checkout, { access: 'read', source: 'checkout', rule: "the workspace's checkout" });
  if (repository) grantSet.add(repository, { access, source: 'git', rule: "the workspace's repository" });

  // Without protectGit, a job can write the list of alternates. Seatbelt cannot check its content.
  const followsAlternates = policy.toolchains && !isMac && (policy.protectGit || workspaceGrant.access === 'read');
  const commonDirectory = repository?.path ?? join(workspace.path, '.git');
  const alternates = followsAlternates ? findGrantableAlternates(commonDirectory, search, tracker) : [];
  for (const directory of alternates)
    grantSet.add(directory, { access: 'read', source: 'checkout', rule: "an alternate of the workspace's repository" });
  return {
    checkout,
    repository,
    alternateCheckouts: alternates.flatMap(({ path }) => getAlternateCheckout(path) ?? []),
  };
}

/** Throws if `hide` names a generated file or a path in /proc or /dev, where the rule would have no effect. */
function assertHideRulesEnforceable({ hide }: Policy, generatedFiles: readonly GeneratedFile[]): void {
  const isSandboxFile = (path: string): boolean =>
    (path.startsWith('/etc/') && generatedFiles.some((file) => file.path === path)) ||
    /^\/(?:proc|dev)\/(?!shm\/)./.test(path);
  const rule = hide.find(({ value }) => isSandboxFile(value));
  if (!rule) return;
  const reason = `the sandbox has its own ${rule.value}, which cannot be hidden. To hide that path in the workspace, write $WORKSPACE${rule.value}`;
  const details = { rule: formatRule(rule) };
  throw new PrivateRefusal('UNENFORCEABLE', `${rule.origin}: "${details.rule}": ${reason}.`, details);
}

/** Pass `loadSource` to reuse a policy that is already loaded. */
export function resolvePlan(
  request: PlanRequest,
  host: PlanHost,
  tracker: FsDependencyTracker,
  loadSource = loadPolicy,
): Plan {
  const resolvedHome = tracker.resolvePath(host.account.home);
  const hasHome =
    resolvedHome.path !== '/' && !isInSystemDirectory(resolvedHome.path) && !isSandboxInternalPath(resolvedHome.path);
  const account = hasHome ? host.account : { ...host.account, home: '/home/user' };
  const home = hasHome ? resolvedHome.path : account.home;

  const locations = { policyDirectory: host.policyDirectory, home };
  const { policy, files: policyFiles, extendsChain } = loadSource(request.policy, locations, tracker);
  const workspace = request.workspace === undefined ? undefined : resolveWorkspace(request.workspace, host, tracker);

  const grantSet = new GrantSet();
  addSystemGrants(grantSet, tracker);
  grantSet.addLinks([
    ...(hasHome ? resolvedHome.links : []),
    ...(workspace?.links ?? []),
    { path: '/etc/mtab', target: '/proc/self/mounts' },
  ]);
  const { mayBeJobWritten = () => false } = host;
  const untrustedRoots = addPolicyGrants(policy, workspace, { home, mayBeJobWritten }, grantSet, tracker);
  const {
    checkout,
    repository,
    alternateCheckouts = [],
  } = workspace ? addCheckoutGrants(workspace, policy, request, host, grantSet, tracker) : {};
  if (repository) untrustedRoots.push(repository.path);
  const trust = { untrustedRoots, mayBeJobWritten };
  const checkoutPath = (checkout ?? workspace)?.path;
  const gitDirectory = checkoutPath && findGitDirectory(checkoutPath, tracker)?.path;
  const credentialFiles = policy.toolchains
    ? addToolchainGrants({ searchPath: request.searchPath, home, ...trust }, grantSet, tracker)
    : [];
  const gitSettings = resolveUserGitSettings(
    {
      ...request,
      env: request.toolEnv ?? {},
      workspace: workspace?.path,
      gitDirectory,
      isRestricted: !policy.toolchains && policy.read.length + policy.write.length === 0,
    },
    { home, ...trust, reserved: host.reserved, grantSet, tracker },
  );
  const settingsRequest = { policy, home, workspace: workspace?.path, searchPath: request.searchPath, ...trust };
  const toolSettings = resolveToolSettings({ ...settingsRequest, env: request.toolEnv ?? {}, tracker }, grantSet);
  const { grants: allGrants, links } = grantSet.buildGrants(workspace?.path);
  // A connection to a granted socket is checked only by the kernel, so the grants of hidden sockets are removed here.
  const grants = allGrants.filter(
    ({ source, path }) => source !== 'socket' || !findHiddenAncestor(host, path, tracker),
  );

  const policyPaths = grants.filter(({ source }) => source === 'policy').map(({ path }) => path);
  const bases = {
    home,
    roots: workspace ? [workspace.path] : policyPaths,
    checkout: checkout?.path,
    alternateCheckouts,
    matchesHostPath: (directory: string) =>
      policyPaths.some((path) => isWithin(path, directory)) && !isWithin(workspace?.path ?? '', directory),
  };
  const reservedPaths = [...host.reserved, ...credentialFiles, ...gitSettings.hiddenPaths, ...toolSettings.hiddenFiles];
  for (const path of policyFiles) reservedPaths.push({ path, effect: 'protect', reason: 'the policy itself' });
  // These settings add grants to other workspaces' plans, so a grant of some directory that contains them is not enough.
  for (const path of gitSettings.hostFiles) {
    const realPath = tracker.resolvePath(path).path;
    const grant = findCoveringGrant({ grants }, realPath);
    const isGrantedByName = grant && !policy.protectGit && (grant.path === realPath || isWithin(home, grant.path));
    if (grant?.access === 'write' && !isGrantedByName)
      reservedPaths.push({ path, effect: 'protect', reason: "the user's git settings" });
  }

  const { registries } = toolSettings;
  const network = {
    ...policy.network,
    allow: [...policy.network.allow, ...(registries?.allow ?? [])],
    ...(request.userRegistries && { userRegistries: request.userRegistries }),
    ...(registries && { notices: registries.notices, userRegistries: registries.userRegistries }),
  };
  checkSecretHosts(network, policy.secrets);
  const generatedFiles = [...generateSandboxFiles({ ...account, home }, tracker), ...gitSettings.generatedFiles];
  generatedFiles.push(...generateResolverFiles(network.allow, tracker));
  assertHideRulesEnforceable(policy, generatedFiles);
  const settingsFiles = [...generatedFiles, ...toolSettings.files];
  const storedDirectories = resolveStoredDirectories({
    ...{ ...settingsRequest, env: request.toolEnv ?? {}, uid: account.uid },
    ...{ grants, files: settingsFiles, toolSettings, tracker },
  });
  const sandboxFiles = addPathSettings(settingsFiles, storedDirectories, home);
  const isGranted = (path: string): boolean => findCoveringGrant({ grants }, path) !== undefined;

  const plan: Plan = {
    policy,
    hash: hashPolicy(policy),
    extendsChain,
    account,
    workspace: workspace && { path: workspace.path, requestedPath: resolve(request.workspace ?? workspace.path) },
    checkout: checkout && gitDirectory ? { path: checkout.path, gitDirectory } : undefined,
    alternateCheckouts,
    grants,
    links,
    scratch: [...new Set([...BASELINE.system.scratch, home])].filter((directory) => !isGranted(directory)),
    storedDirectories,
    files: sandboxFiles.filter(({ path }) => !isWithin(path, home) || !isGranted(path)),
    hide: new PatternList(policy.hide, bases, tracker),
    hideUncommitted: new PatternList(policy.hideUncommitted, bases, tracker),
    protect: new PatternList(policy.protect, bases, tracker),
    reserved: reservedPaths,
    replacedFiles: toolSettings.replacedFiles,
    toolNotices: toolSettings.notices,
    network,
    env: {
      PATH: request.searchPath,
      HOME: account.home,
      USER: account.name,
      LOGNAME: account.name,
      SHELL: '/bin/bash',
      ...gitSettings.env,
      ...toolSettings.env,
      // A stage's overlay is another file system than the rest of the checkout.
      ...(checkout && request.isStaged && { GIT_DISCOVERY_ACROSS_FILESYSTEM: '1' }),
      // As uid 0, tar tries to restore file owners, which fails without CAP_CHOWN.
      ...(account.uid === 0 && { TAR_OPTIONS: '--no-same-owner' }),
    },
    gitSettings: gitSettings.allSettings,
    denialsByMarker: gitSettings.denialsByMarker,
  };
  return policy.toolchains ? addProgramStubs(plan, tracker, { trust }) : plan;
}
