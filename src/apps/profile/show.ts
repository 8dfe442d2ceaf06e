/** Compiles a Plan for display, with the functions that compile a real sandbox. Works for any backend on any host. */
import { LAUNCHER_PATH } from '../../common/installation.ts';
import type { BackendName } from '../../common/protocol/results.ts';
import { getGuestCommand } from '../../jobs/runtimes/commands.ts';
import { getLandlockVersion } from '../../os/ffi/landlock.ts';
import type { Rule } from '../../policy/policy.ts';
import { createBubblewrapArguments, createMountSteps } from '../../sandbox/backends/bubblewrap/compile.ts';
import {
  compileFirejail,
  FIREJAIL_ARGUMENTS,
  findUnsupportedFirejailRule,
  PRIVATE_DIRECTORY,
} from '../../sandbox/backends/firejail/compile.ts';
import { createHostedLayout } from '../../sandbox/backends/hosted/layout.ts';
import { compileLandlock, findUnsupportedLandlockRule } from '../../sandbox/backends/landlock/compile.ts';
import { resolveHostPath } from '../../sandbox/backends/linux/host.ts';
import { createGrantRules, createSandboxRuleset } from '../../sandbox/backends/linux/landlock-config.ts';
import type { RulesetInputs } from '../../sandbox/backends/linux/landlock-config.ts';
import { MIN_ABI } from '../../sandbox/backends/linux/rulesets.ts';
import { type FileRuleLevel, getFileRuleLevel } from '../../sandbox/backends/linux/seccomp-filters.ts';
import { compileProfile, getProfileArguments } from '../../sandbox/backends/seatbelt/compile.ts';
import { type UnsupportedRule, createUnenforceableError } from '../../sandbox/backends/unsupported-rule.ts';
import { getMountedPaths, type SandboxPaths } from '../../sandbox/sandbox-paths.ts';
import { formatLimit } from './diff.ts';
import { findGuardedPaths, MAX_WALKED_ENTRIES } from './guarded-paths.ts';
import { describeFilters, describeRuleset, describeStep } from './listings.ts';
import type { ResolvedPolicy } from './resolved-policy.ts';
import { listWarnings } from './warnings.ts';

/** The compiled layers. A layer that the backend does not use is absent. */
interface CompiledLayers {
  readonly bubblewrap?: { argv: string[]; mounts: string[] };
  readonly firejail?: { argv: string[]; profile: string[] };
  readonly landlock?: { abi: number; sandbox: string[]; job?: string[] };
  readonly seatbelt?: { parameters: string[]; profile: string[] };
  readonly seccomp?: string[];
}

export interface Profile extends CompiledLayers {
  readonly policyHash: string;
  readonly backend: BackendName;
  /** Maps each heading to its lines. */
  readonly plan: Record<string, string[]>;
  readonly warnings: string[];
  readonly node: { node: string[]; isolate: string[] };
}

/** Placeholders for values that differ for each sandbox. */
const PLACEHOLDERS = { directory: '/PRIVATE', proxyPort: 65535 };

const splitLines = (text: string): string[] => text.trimEnd().split('\n');

function assertSupported(backend: BackendName, unsupportedRule: UnsupportedRule | undefined): void {
  if (unsupportedRule) throw createUnenforceableError(backend, unsupportedRule);
}

/** If the kernel's Landlock ABI is below `minAbi`, the rules are shown for the newest ABI. */
function createRulesetInputs(layout: RulesetInputs['layout'], minAbi: number): RulesetInputs {
  const abi = getLandlockVersion();
  return { layout, programs: [], abi: abi >= minAbi ? abi : MIN_ABI.unixSockets, resolvePath: resolveHostPath };
}

type LayerCompiler = (policy: ResolvedPolicy, level: FileRuleLevel) => CompiledLayers & { paths: SandboxPaths };

const BACKEND_COMPILERS: Record<BackendName, LayerCompiler> = {
  bubblewrap({ plan }, level) {
    const steps = createMountSteps(plan, { limits: plan.policy.limits, hasGuests: false }, []);
    const features = { abi: getLandlockVersion(), sharesHostRoot: false, hasNamespaces: true };
    return {
      paths: getMountedPaths(plan),
      bubblewrap: { argv: ['bwrap', ...createBubblewrapArguments(plan, true)], mounts: steps.map(describeStep) },
      seccomp: describeFilters(plan.account.isHostRoot, features, level),
    };
  },
  firejail({ plan }, level) {
    assertSupported('firejail', findUnsupportedFirejailRule({ plan, isStaged: false }));
    const inputs = createRulesetInputs(createHostedLayout(plan, PRIVATE_DIRECTORY, 'firejail'), MIN_ABI.refer);
    const { abi, layout } = inputs;
    return {
      paths: layout.paths,
      firejail: { argv: ['firejail', ...FIREJAIL_ARGUMENTS], profile: splitLines(compileFirejail(plan, [])) },
      landlock: { abi, sandbox: describeRuleset(createSandboxRuleset(inputs, createGrantRules(inputs))) },
      seccomp: describeFilters(plan.account.uid === 0, { abi, sharesHostRoot: true, hasNamespaces: true }, level),
    };
  },
  landlock({ plan }, level) {
    assertSupported('landlock', findUnsupportedLandlockRule({ plan, isStaged: false }));
    const inputs = createRulesetInputs(createHostedLayout(plan, PLACEHOLDERS.directory, 'landlock'), MIN_ABI.scopes);
    const { abi, layout } = inputs;
    const { sandboxRuleset, jobRuleset } = compileLandlock(inputs);
    return {
      paths: layout.paths,
      landlock: { abi, sandbox: describeRuleset(sandboxRuleset), job: describeRuleset(jobRuleset) },
      seccomp: describeFilters(plan.account.uid === 0, { abi, sharesHostRoot: true, hasNamespaces: false }, level),
    };
  },
  seatbelt({ plan, inspector: { rules } }) {
    const { directory, proxyPort } = PLACEHOLDERS;
    const { paths, initialFiles } = createHostedLayout(plan, directory, 'seatbelt');
    for (const root of rules.guardedRoots) rules.refreshReferences(root);
    const profile = compileProfile(rules, {
      privateDirectory: directory,
      generatedFiles: initialFiles.files.map(({ path }) => path),
      programs: [LAUNCHER_PATH],
      proxyPort: plan.network.allow.length > 0 ? proxyPort : undefined,
    });
    const parameters = getProfileArguments(profile).filter((argument) => argument.startsWith('-D'));
    return { paths, seatbelt: { parameters, profile: splitLines(profile.text) } };
  },
};

/** Returns the lines that describe `plan`, keyed by section heading. Empty sections are omitted. */
function describePlan({ plan, inspector }: ResolvedPolicy): Record<string, string[]> {
  const { policy, grants, network } = plan;
  const formatGrants = (access: string): string[] =>
    grants
      .filter((grant) => grant.access === access && !['system', 'socket'].includes(grant.source))
      .map(({ path, rule }) => `${path} (${rule})`);
  const formatPatterns = (rules: readonly Rule[]): string[] =>
    rules.length > 0 ? [rules.map(({ value }) => value).join('  ')] : [];
  const { paths, isTruncated } = findGuardedPaths(inspector);
  const formatGuardedPaths = (effect: string): string[] => [
    ...paths.filter((entry) => entry.effect === effect).map(({ path, rule }) => `${path} (${rule})`),
    ...(isTruncated ? [`(only the first ${MAX_WALKED_ENTRIES} entries were examined; the rules apply to all)`] : []),
  ];
  const formatLimits = (limits: object): string[] =>
    Object.entries(limits).map(([name, amount]) => `${name} ${formatLimit(name, amount as number)}`);
  const destinations = [...network.allow, ...policy.sockets.map(({ value }) => value)];
  const sections = {
    Writes: formatGrants('write'),
    Reads: ["the system's directories", ...formatGrants('read')],
    'Private scratch space': [...plan.scratch],
    'Keeps between jobs': plan.storedDirectories.map(
      ({ name, path, hostCache }) => `${path} (${name}${hostCache ? `; copies from ${hostCache.path}` : ''})`,
    ),
    'Hides, now': formatGuardedPaths('hide'),
    'Protects, now': formatGuardedPaths('protect'),
    'Hides, by pattern': formatPatterns(policy.hide),
    'Hides unless committed, by pattern': formatPatterns(policy.hideUncommitted),
    'Hides, by content': policy.hideCredentials ? ['small untracked files that contain a credential'] : [],
    'Protects, by pattern': [
      ...formatPatterns(policy.protect),
      ...(policy.protectGit ? ["git's config and hooks"] : []),
    ],
    'Connects to': destinations.length > 0 ? destinations : ['nothing'],
    'Never connects to': [...network.deny],
    'May expose ports': policy.expose.map(String),
    Secrets: Object.entries(policy.secrets).map(
      ([name, { hosts, reveal }]) => `${name}: ${reveal ? 'its real value' : `a placeholder, for ${hosts.join(', ')}`}`,
    ),
    Variables: [
      `from the caller: ${policy.pass.join(' ')}`,
      `set: ${Object.keys({ ...plan.env, ...policy.set }).join(' ')}`,
    ],
    Limits: [
      formatLimits(policy.limits).join(', '),
      ...(network.allow.length > 0 ? [`network: ${formatLimits(network.limits).join(', ')}`] : []),
    ],
  };
  return Object.fromEntries(Object.entries(sections).filter(([, lines]) => lines.length > 0));
}

/** Compiles `policy` for `backend`. Throws UNENFORCEABLE if `backend` cannot enforce a rule. */
export function compileProfileListing(policy: ResolvedPolicy, backend = policy.defaultBackend): Profile {
  const { plan, inspector } = policy;
  const { limits } = plan.policy;
  const level = getFileRuleLevel(plan, inspector.rules.guardedRoots.length > 0);
  const { paths, ...layers } = BACKEND_COMPILERS[backend](policy, level);
  return {
    policyHash: plan.hash,
    backend,
    plan: describePlan({ ...policy, plan: paths.plan }),
    warnings: listWarnings(plan),
    ...layers,
    node: { node: getGuestCommand('node', paths, limits), isolate: getGuestCommand('isolate', paths, limits) },
  };
}

const formatArgv = (argv: string[]): string =>
  argv.map((argument) => (/^[\w=/.,:+-]+$/.test(argument) ? argument : JSON.stringify(argument))).join(' ');

/** Maps each heading of a printed profile to its lines. */
export function getProfileSections(profile: Profile): Record<string, string[]> {
  const { policyHash, plan, warnings, bubblewrap, firejail, landlock, seatbelt, seccomp, node } = profile;
  return {
    'Policy hash': [policyHash],
    ...plan,
    ...(warnings.length > 0 && { Warnings: warnings }),
    ...(bubblewrap && { bubblewrap: [formatArgv(bubblewrap.argv)], 'Launcher mounts': bubblewrap.mounts }),
    ...(firejail && { firejail: [formatArgv(firejail.argv)], "firejail's profile": firejail.profile }),
    ...(landlock && { [`Landlock, ABI ${landlock.abi}`]: landlock.sandbox }),
    ...(landlock?.job && { 'Landlock, a second layer for each job': landlock.job }),
    ...(seatbelt && { Seatbelt: seatbelt.profile, "sandbox-exec's parameters": seatbelt.parameters }),
    ...(seccomp && { seccomp }),
    'The node runtime': [formatArgv(node.node)],
    'The isolate runtime': [formatArgv(node.isolate)],
  };
}
