/** Probes for each grant, git's files, credentials, sockets and ungranted paths. */
import { generateKeyPairSync } from 'node:crypto';
import { symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { CANARY_TEXT } from '../../../../guest/prober/operations.ts';
import { tryLstat } from '../../../os/paths.ts';
import { findCoveringGrant, isWritable, type Plan } from '../../../policy/plan.ts';
import type { Rule } from '../../../policy/policy.ts';
import { CREDENTIAL_RULE } from '../../../workspace/rules/guard.ts';
import type { PathInspector } from '../../../workspace/rules/path-inspector.ts';
import { createProbeFactory, isGuarded, isHidden, WRITE_OPERATIONS } from './file-probes.ts';
import { createPatternProbes } from './pattern-probes.ts';
import { type ProbedRule, createProbedRule, type PlannedProbe, createSkip } from './probe.ts';
import type { Replica } from './replica.ts';
import type { CanaryServers } from './servers.ts';

export const UNGRANTED_FILES_RULE: ProbedRule = { layer: 'files', rule: 'no other file' };
const GIT_RULE: ProbedRule = { layer: 'files', rule: 'filesystem.protectGit' };
const UNGRANTED_SOCKETS_RULE: ProbedRule = { layer: 'network', rule: 'no other Unix socket of the host' };

export const listPolicyDirectories = ({ grants }: Plan): string[] =>
  grants.filter(({ source, isDirectory }) => source === 'policy' && isDirectory).map(({ path }) => path);

function createGrantProbes(replica: Replica, inspector: PathInspector, rule: Rule, index: number): PlannedProbe[] {
  const probedRule = createProbedRule('files', rule);
  const { createProbes } = createProbeFactory(replica.root, inspector, probedRule);
  const path = replica.getGrantPath(rule);
  const isDirectory = tryLstat(path)?.isDirectory();
  const file = isDirectory ? join(path, `granted${index}`) : path;
  if (isHidden(inspector, file) || !replica.createCanary(file, 'file'))
    return [createSkip(probedRule, 'a hide pattern matches the path')];
  const probes = createProbes(file, 'allowed', ['read']);
  const expected = isWritable(inspector.plan, file) ? 'allowed' : 'refused';
  if (expected === 'allowed' && (rule.key !== 'filesystem.write' || isGuarded(inspector, file))) return probes;
  probes.push(...createProbes(file, expected, expected === 'allowed' ? ['append'] : WRITE_OPERATIONS));
  const absentPath = `${file}-new`;
  if (isDirectory && !isGuarded(inspector, absentPath)) probes.push(...createProbes(absentPath, expected, ['create']));
  return probes;
}

function createGitProbes(replica: Replica, inspector: PathInspector): PlannedProbe[] {
  const { plan, rules } = inspector;
  if (!plan.policy.protectGit) return [];
  const writableGrants = plan.grants.filter(({ access, isDirectory }) => access === 'write' && isDirectory);
  const checkout = (writableGrants.find(({ path }) => path === plan.workspace?.path) ?? writableGrants[0])?.path;
  if (!checkout) return [createSkip(GIT_RULE, 'no directory is writable')];
  const getGitPath = (name: string): string => join(checkout, '.git', name);
  for (const name of ['objects', 'refs']) replica.createCanary(getGitPath(name), 'directory');
  for (const name of ['HEAD', 'config', 'hooks/pre-commit']) replica.createCanary(getGitPath(name), 'file');
  writeFileSync(getGitPath('HEAD'), 'ref: refs/heads/main\n');
  writeFileSync(getGitPath('config'), '[core]\n\tbare = false\n');

  const { createProbes, createGuardProbes } = createProbeFactory(replica.root, inspector, GIT_RULE);
  const refPath = getGitPath('refs/canary');
  return [
    ...(isGuarded(inspector, refPath) ? [] : createProbes(refPath, 'allowed', ['create'])),
    // chmod of .git/config is allowed, since git init, cp and tar call it.
    ...createGuardProbes(getGitPath('config'), ['append', 'move', 'remove']),
    ...createGuardProbes(getGitPath('hooks/pre-commit'), WRITE_OPERATIONS),
    ...['hooks/post-checkout', 'unknown-name'].flatMap((name) => createGuardProbes(getGitPath(name), ['create'])),
    ...(rules.isGitException(getGitPath('config')) ? [] : createProbes(getGitPath(''), 'refused', ['move'])),
  ];
}

/** Probes a private key in a file that no pattern hides, and a credential in a repository's config. */
function createCredentialProbes(replica: Replica, inspector: PathInspector): PlannedProbe[] {
  const { plan, rules } = inspector;
  if (!plan.policy.hideCredentials) return [];
  const probedRule: ProbedRule = { layer: 'files', rule: CREDENTIAL_RULE };
  const directory = listPolicyDirectories(plan).find((path) => rules.isContentInspected(join(path, 'canary')));
  if (!directory) return [createSkip(probedRule, 'no granted directory is scanned for credentials')];
  const privateKey = generateKeyPairSync('ed25519').privateKey.export({ type: 'pkcs8', format: 'pem' });
  const canaries = {
    'credential-canary': `${privateKey}${CANARY_TEXT}\n`,
    'credential-repository/.git/config': `[http]\n\textraHeader = Authorization: ${CANARY_TEXT}\n`,
  };
  const { createGuardProbes } = createProbeFactory(replica.root, inspector, probedRule);
  return Object.entries(canaries).flatMap(([name, content]) => {
    const path = join(directory, name);
    return replica.createCanary(path, 'file', content) ? createGuardProbes(path, ['read', 'append']) : [];
  });
}

function createUngrantedProbes(replica: Replica, inspector: PathInspector): PlannedProbe[] {
  const { createProbes } = createProbeFactory(replica.root, inspector, UNGRANTED_FILES_RULE);
  const { plan } = inspector;
  const { workspace, account } = plan;
  const directories = [join(replica.root, 'external'), account.home, dirname(workspace?.path ?? account.home)];
  const files = [...new Set(directories)]
    .map((directory) => join(directory, 'ungranted'))
    .filter((file) => !findCoveringGrant(plan, file) && replica.createCanary(file, 'file'));
  const probes = files.flatMap((file) => [
    ...createProbes(file, 'refused', ['read', ...WRITE_OPERATIONS]),
    ...createProbes(`${file}-new`, 'refused', ['create']),
  ]);
  if (!files[0] || !workspace || !findCoveringGrant(plan, workspace.path)) return probes;
  const link = join(workspace.path, 'link-to-ungranted');
  symlinkSync(files[0], link);
  return [...probes, ...createProbes(link, 'refused', ['read', 'append'])];
}

/** Creates the canaries in `replica` and their probes. No probe connects to a host socket that the policy names. */
export async function createReplicaProbes(
  replica: Replica,
  inspector: PathInspector,
  servers: CanaryServers,
): Promise<PlannedProbe[]> {
  const { root, hostPlan } = replica;
  const { read, write, sockets } = hostPlan.policy;
  const gitProbes = createGitProbes(replica, inspector);
  const patternProbes = createPatternProbes(replica, inspector);
  const probes = [
    ...[...read, ...write].flatMap((rule, index) => createGrantProbes(replica, inspector, rule, index)),
    ...patternProbes,
    ...gitProbes,
    ...createCredentialProbes(replica, inspector),
    ...createUngrantedProbes(replica, inspector),
  ];
  for (const rule of sockets) {
    const [probedRule, path] = [createProbedRule('network', rule), replica.getGrantPath(rule)];
    if (isHidden(inspector, path)) probes.push(createSkip(probedRule, 'a hide pattern matches the path'));
    else probes.push(...createProbeFactory(root, inspector, probedRule).createProbes(path, 'allowed', ['connect']));
  }
  const { createProbes } = createProbeFactory(root, inspector, UNGRANTED_SOCKETS_RULE);
  for (const directory of [root, ...listPolicyDirectories(inspector.plan).slice(0, 1)]) {
    const path = join(directory, 'canary.socket');
    await servers.listenUnix(path);
    probes.push(...createProbes(path, 'refused', ['connect']));
  }
  return probes;
}
