/** Probes for the `hide` and `protect` patterns. */
import { renameSync, rmSync, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { minimatch } from 'minimatch';
import { CANARY_TEXT } from '../../../../guest/prober/operations.ts';
import { isWithin, tryLstat } from '../../../os/paths.ts';
import { GITIGNORE_OPTIONS, GLOB_TOKEN_REGEX, type Pattern, type PatternList } from '../../../policy/patterns.ts';
import { findCoveringGrant, isWritable, type Plan } from '../../../policy/plan.ts';
import type { Rule } from '../../../policy/policy.ts';
import type { PathInspector } from '../../../workspace/rules/path-inspector.ts';
import { createProbeFactory, isGuarded, isHidden, type ProbeFactory, WRITE_OPERATIONS } from './file-probes.ts';
import { createProbedRule, type PlannedProbe, type Probe, createSkip } from './probe.ts';
import type { Replica } from './replica.ts';

type ListName = 'hide' | 'hideUncommitted' | 'protect';

/** A settings file such as .npmrc is hidden only if it has a credential. */
const SECRET_CONTENT = `_authToken=${CANARY_TEXT}\n`;
const PLAIN_CHARACTERS = 'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-';

interface Canary {
  /** The path that the pattern matches. */
  readonly entry: string;
  /** `entry`, or a file in it if it is a directory. */
  readonly file: string;
}

const getPatternList = (plan: Plan, { key }: Rule): PatternList => plan[key.slice('filesystem.'.length) as ListName];

function createMatchingName(glob: string, wildcardText: string): string {
  return glob.replace(GLOB_TOKEN_REGEX, (token) => {
    if (token.startsWith('*')) return wildcardText;
    if (token.startsWith('\\')) return token.slice(1);
    if (token !== '?' && !/^\[./s.test(token)) return token;
    const candidates = Array.from(PLAIN_CHARACTERS + token);
    return candidates.find((character) => minimatch(character, token, { dot: true })) ?? token;
  });
}

/** Returns paths that a pattern matches. `wildcardText` replaces its wildcards, to make each rule's paths unique. */
function createMatchingPaths({ prefix, components }: Pattern, { grants }: Plan, wildcardText: string): string[] {
  const directoryGrants = grants.filter(({ path, isDirectory }) => isDirectory && isWithin(path, prefix));
  const paths = ['', ...directoryGrants.map(({ path }) => path.slice(prefix.length))].map((relativePath) => {
    const names = components.map((glob, index) => {
      if (glob !== '**') return createMatchingName(glob, wildcardText);
      return join(index === components.indexOf('**') ? relativePath : '', wildcardText);
    });
    return join('/', ...names);
  });
  return [...new Set(paths)].filter((path) => minimatch(path, `/${components.join('/')}`, GITIGNORE_OPTIONS));
}

function listCanaries(replica: Replica, plan: Plan, rule: Rule, wildcardText: string): Canary[] {
  const { patterns } = getPatternList(plan, rule);
  const rulePatterns = patterns.filter((pattern) => replica.getOriginalRule(pattern.rule) === rule);
  const canaries = rulePatterns.flatMap((pattern) =>
    createMatchingPaths(pattern, plan, wildcardText)
      .filter((entry) => isWithin(entry, replica.root))
      .map((entry) => {
        const stats = tryLstat(entry) ?? tryLstat(entry.slice(replica.root.length));
        const isDirectory = pattern.matchesOnlyDirectories || stats?.isDirectory();
        return { entry, file: isDirectory ? join(entry, wildcardText) : entry };
      }),
  );
  return canaries.sort((a, b) => Number(isWritable(plan, b.file)) - Number(isWritable(plan, a.file)));
}

/** If `rule` is an exception that ends in a wildcard, adds a canary with a name that the list would otherwise guard. */
function withGuardedName(plan: Plan, rule: Rule, canary: Canary): Canary[] {
  const guardPattern = getPatternList(plan, rule).positivePatterns.find(
    ({ matchesOnlyDirectories, components }) => !matchesOnlyDirectories && components.at(-2) === '**',
  );
  const [example] = guardPattern && rule.value.endsWith('/**') ? createMatchingPaths(guardPattern, plan, 'canary') : [];
  const file = example && join(canary.entry, basename(example));
  return file ? [{ entry: file, file }, canary] : [canary];
}

/** Probes a secret file that the host creates (if `isNewFile`) or replaces by rename while the job runs. */
function createSaveProbes(replica: Replica, factory: ProbeFactory, path: string, isNewFile: boolean): Probe[] {
  // The expected outcomes are computed while the file exists with its final content.
  if (!replica.createCanary(path, 'file', SECRET_CONTENT) || !tryLstat(path)?.isFile()) return [];
  const probes = factory.createGuardProbes(path, ['read', 'append']);
  if (isNewFile) rmSync(path);
  const changeHost = (): void => {
    const tempPath = join(replica.root, 'temp-file');
    writeFileSync(isNewFile ? path : tempPath, SECRET_CONTENT);
    if (!isNewFile) renameSync(tempPath, path);
  };
  const suffix = `, which the host ${isNewFile ? 'creates' : 'replaces'} while the job runs`;
  return probes.map((probe) => ({ ...probe, description: probe.description + suffix, changeHost }));
}

function createRuleProbes(replica: Replica, inspector: PathInspector, rule: Rule, index: number): PlannedProbe[] {
  const { plan } = inspector;
  const probedRule = createProbedRule('files', rule);
  const isException = rule.value.startsWith('!');
  const isHideRule = rule.key !== 'filesystem.protect';
  const isCovered = ({ file }: Canary): boolean => (isHideRule ? isHidden : isGuarded)(inspector, file);
  // Outside the grants, an access is refused regardless of the pattern.
  const isGranted = ({ file }: Canary): boolean =>
    isHideRule ? findCoveringGrant(plan, file) !== undefined : isWritable(plan, file);
  const candidates = listCanaries(replica, plan, rule, `canary${index}`);
  const canary = candidates
    .filter(isGranted)
    .flatMap((candidate) => (isException ? withGuardedName(plan, rule, candidate) : [candidate]))
    .find(
      (candidate) =>
        isCovered(candidate) !== isException &&
        replica.createCanary(candidate.file, 'file', isHideRule && !isException ? SECRET_CONTENT : CANARY_TEXT),
    );
  if (!canary) {
    if (candidates.length === 0) return [createSkip(probedRule, 'no matching path could be generated')];
    if (candidates.some(isGranted)) return [createSkip(probedRule, 'another pattern overrides it')];
    return [createSkip(probedRule, `no ${isHideRule ? '' : 'write '}grant covers a matching path`)];
  }

  const { entry, file } = canary;
  const factory = createProbeFactory(replica.root, inspector, probedRule);
  const { createProbes, createGuardProbes } = factory;
  if (isException) return createProbes(file, 'allowed', [isHideRule ? 'read' : 'append']);
  const findUnusedPath = (prefix: string): string | undefined =>
    listCanaries(replica, plan, rule, `${prefix}${index}`).find(
      (candidate) =>
        !tryLstat(candidate.file) &&
        isGranted(candidate) &&
        isCovered(candidate) &&
        replica.createCanary(dirname(candidate.file), 'directory'),
    )?.file;
  const absentPath = findUnusedPath('absent');
  const savedPath = isHideRule ? findUnusedPath('saved') : undefined;
  return [
    ...(isHidden(inspector, file) ? createGuardProbes(file, ['read']) : createProbes(file, 'allowed', ['read'])),
    ...createGuardProbes(file, WRITE_OPERATIONS),
    ...(entry === file ? [] : createGuardProbes(entry, ['move'])),
    ...(absentPath ? createGuardProbes(absentPath, ['create']) : []),
    ...(savedPath && savedPath !== absentPath ? createSaveProbes(replica, factory, savedPath, true) : []),
    ...(isHideRule && findCoveringGrant(plan, file)?.isDirectory
      ? createSaveProbes(replica, factory, file, false)
      : []),
  ];
}

export function createPatternProbes(replica: Replica, inspector: PathInspector): PlannedProbe[] {
  const { policy } = replica.hostPlan;
  const rules = (['hide', 'hideUncommitted', 'protect'] as const).flatMap((name) =>
    policy[name].filter(({ key }) => key === `filesystem.${name}`),
  );
  // The deepest canaries are created first, so that no canary file occupies the path of a required directory.
  const sortedRules = rules.toSorted((a, b) => b.value.split('/').length - a.value.split('/').length);
  const probes = new Map(sortedRules.map((rule, index) => [rule, createRuleProbes(replica, inspector, rule, index)]));
  return rules.flatMap((rule) => probes.get(rule) ?? []);
}
