import { spawnSync } from 'node:child_process';
import { symlinkSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { diffPolicies, resolveUserPolicy, loadUserPolicy, explainAccess } from '../../../src/apps/profile/index.ts';
import { CLI_PATH, startDaemon, writeFiles } from '../../support/daemon.js';

const daemon = await startDaemon(t);
const outsidePath = daemon.createWorkspace({ canary: 'outside\n' });
const workspace = daemon.createWorkspace({
  '.env': 'A=1\n',
  'a.txt': 'a\n',
  'deploy/run': '',
  'data/x.sqlite': '',
  'bin/tool': '',
});
daemon.runOnHost(workspace, 'git init -q');
symlinkSync(join(outsidePath, 'canary'), join(workspace, 'external'));
const policyDirectory = writeFiles(join(dirname(daemon.configFile), 'policies'), {
  'team.yaml':
    'extends: workspace\nfilesystem:\n  hide: ["*.sqlite"]\n  protect: [deploy]\nnetwork:\n  allow: ["*.example.com"]\n',
});

Object.assign(process.env, daemon.env);

function runProfile(args, env) {
  const command = ['-u', 'NODE_OPTIONS', process.execPath, CLI_PATH, 'profile', ...args];
  const { status, stdout, stderr } = spawnSync('env', command, {
    cwd: workspace,
    env: { ...daemon.env, ...env },
    encoding: 'utf8',
  });
  return { status, stdout, stderr };
}

t.test('explainAccess agrees with the result of a job, and returns the rule', async (t) => {
  const cases = [
    ['write', 'a.txt', 'filesystem.write: $WORKSPACE'],
    ['read', '.env', 'filesystem.hideUncommitted: .env*'],
    ['read', 'data/x.sqlite', 'filesystem.hide: *.sqlite'],
    ['read', 'deploy/run', 'filesystem.write: $WORKSPACE'],
    ['write', 'deploy/run', 'filesystem.protect: deploy'],
    ['write', '.git/config', 'filesystem.protectGit'],
    ['read', 'external', 'filesystem.read'],
  ];
  using resolvedPolicy = await resolveUserPolicy('team', workspace);
  for (const [operation, path, rule] of cases) {
    const { exitCode, denials } = await daemon.runShell(workspace, `: ${operation === 'read' ? '<' : '>>'} ${path}`, {
      policy: 'team',
    });
    t.has(
      explainAccess(resolvedPolicy, operation, join(workspace, path)),
      { allowed: exitCode === 0 && denials.length === 0, rule },
      `${operation} ${path}`,
    );
  }
});

t.test('explainAccess reports a stand-in for a hidden read, and the quarantine for a protected write', async (t) => {
  using resolvedPolicy = await resolveUserPolicy('team', workspace);
  const getVerdict = (operation, name) => explainAccess(resolvedPolicy, operation, join(workspace, name));
  t.match(getVerdict('read', '.env'), { allowed: false, hint: /reads a stand-in/ });
  t.match(getVerdict('write', '.envrc'), {
    allowed: false,
    rule: 'filesystem.protect: .envrc',
    hint: /The write is quarantined/,
  });
  t.match(getVerdict('write', 'deploy/new'), { allowed: false, hint: /^It is protected/ });
  await daemon.runShell(workspace, 'echo B=2 >.env.job', { policy: 'team' });
  using reloadedPolicy = await resolveUserPolicy('team', workspace);
  t.has(
    explainAccess(reloadedPolicy, 'read', join(workspace, '.env.job')),
    { allowed: true },
    'a file that a job wrote is not hidden',
  );
});

t.test("why prints the rule's file and line, and decides network targets", async (t) => {
  t.match(runProfile(['why', 'team', 'read', 'data/x.sqlite']).stdout, 'team.yaml:3');
  t.match(runProfile(['why', 'team', 'connect', 'API.example.com.']), {
    status: 0,
    stdout: /^allowed: connect api.example.com:443/,
  });
  t.match(runProfile(['why', 'team', 'connect', 'api.example.com:22']), {
    status: 1,
    stdout: /allow: \["api.example.com:22"\]/,
  });
});

t.test('show lists the mounts and guarded paths of a job, and warns of a risky grant', async (t) => {
  const description = JSON.parse(
    runProfile(['show', '--json', 'team'], { PATH: `${workspace}/bin:${daemon.env.PATH}` }).stdout,
  );
  const { stdout, policyHash } = await daemon.runShell(workspace, 'cut -d" " -f5 /proc/self/mountinfo', {
    policy: 'team',
  });
  const listedMounts = description.bubblewrap.mounts.flatMap((step) => /^mount (\S+)/.exec(step)?.[1] ?? []);
  const filterWorkspacePaths = (paths) => [...new Set(paths.filter((path) => path.startsWith(workspace)))].sort();
  t.equal(description.policyHash, policyHash);
  t.ok(description.plan['Hides, now'].includes(`${workspace}/.env (filesystem.hideUncommitted: .env*)`));
  t.ok(description.plan['Protects, now'].includes(`${workspace}/deploy (filesystem.protect: deploy)`));
  t.match(description.seccomp.join('\n'), /^broker .*\bopenat\b/m);
  t.strictSame(filterWorkspacePaths(listedMounts), [workspace]);
  t.strictSame(filterWorkspacePaths(listedMounts), filterWorkspacePaths(stdout.split('\n')));
  t.match(description.warnings, [/bin is writable and on your PATH/]);
  t.match(
    runProfile(['show', 'sealed']).stdout,
    /Connects to\n {2}nothing[^]*--unshare-net[^]*ENOSYS by default[^]*--permission/,
  );
});

t.test('show compiles for each backend, and refuses an unenforceable policy', async (t) => {
  const runShow = (policy, backend) => runProfile(['show', policy, '--backend', backend]);
  const firejailProfile = JSON.parse(runProfile(['show', '--json', 'team', '--backend', 'firejail']).stdout);
  t.ok(firejailProfile.firejail.profile.some((line) => line.includes(workspace)));
  t.ok(
    firejailProfile.landlock.sandbox.some((line) => line.startsWith(`allow ${workspace}: execute readFile writeFile`)),
  );
  t.match(
    runShow('sealed', 'landlock').stdout,
    /Landlock, ABI \d[^]*allow \/usr: execute readFile readDir\n[^]*refuse TCP[^]*broker .*chmod/,
  );
  t.equal(runShow('team', 'landlock').status, 0);
  const refusal = runShow('team', 'seatbelt');
  t.match(refusal, { status: 125, stdout: '', stderr: /seatbelt cannot .*\(filesystem.hideCredentials\)/ });
  writeFiles(policyDirectory, { 'mac.yaml': `extends: team\n${/filesystem: \{.*\}/.exec(refusal.stderr)[0]}` });
  t.match(
    runShow('mac', 'seatbelt').stdout,
    /\(deny default[^]*localhost:65535[^]*-DREGEX.*\[eE\]\[nN\]\[vV\][^]*--allow-fs-write=/,
  );
});

t.test('why resolves .. after a symlink, and reports the rule for an absent file', async (t) => {
  const getReadVerdict = (path) => JSON.parse(runProfile(['why', '--json', 'team', 'read', path]).stdout);
  symlinkSync(outsidePath, join(workspace, 'out'));
  t.has(getReadVerdict('out/../a.txt'), { allowed: false, target: join(dirname(outsidePath), 'a.txt') });
  t.has(getReadVerdict('new.sqlite'), { allowed: false, rule: 'filesystem.hide: *.sqlite' });
});

t.test('diff classifies each change as widened or narrowed', async (t) => {
  const listChanges = (oldPolicy, newPolicy) =>
    diffPolicies(loadUserPolicy(oldPolicy), loadUserPolicy(newPolicy)).map(
      ({ effect, change }) => `${effect} ${change}`,
    );
  const createHidePolicy = (...hide) => ({ extends: 'workspace', filesystem: { hide } });
  t.strictSame(listChanges('workspace', createHidePolicy('a', '!.env')), [
    'narrowed + filesystem.hide: a',
    'widened + filesystem.hide: !.env',
  ]);
  t.strictSame(listChanges(createHidePolicy('!a.db', '*.db'), createHidePolicy('*.db', '!a.db')), [
    'widened ~ filesystem.hide: !a.db moved after a rule',
  ]);
  t.strictSame(listChanges('sealed', { limits: { memory: '2GB', disk: '1MB' } }), [
    'widened ~ limits.memory: 1GB to 2GB',
    'narrowed ~ limits.disk: 1GB to 1MB',
  ]);
  t.strictSame(listChanges('workspace', { extends: 'workspace', filesystem: { hideCredentials: false } }), [
    'widened - filesystem.hideCredentials: true',
  ]);
  t.strictSame(listChanges({ env: { set: { LANG: 'C' } } }, 'sealed'), ['widened - env.set: LANG = "C"']);
  t.match(runProfile(['diff', 'workspace', 'team']), {
    status: 1,
    stdout: /widened +\+ network.allow: \*.example.com/,
  });
  t.match(runProfile(['diff', 'packages', 'workspace']), { status: 0, stdout: /^narrowed/ });
});

t.test('lock --check fails when the rules of a policy change, and not when its formatting does', async (t) => {
  writeFiles(policyDirectory, { 'small.yaml': 'limits: { memory: 512MB }' });
  t.equal(runProfile(['lock']).status, 0);
  writeFiles(policyDirectory, { 'small.yaml': '# reformatted\nlimits:\n  memory: 512 MiB\n' });
  t.strictSame(runProfile(['lock', '--check']), { status: 0, stdout: '', stderr: '' });
  for (const text of ['limits: { memory: 1GB }', 'limits: { memory: 512MB }\nfilesystem: { hideCredentials: true }']) {
    writeFiles(policyDirectory, { 'small.yaml': text });
    t.strictSame(runProfile(['lock', '--check']), { status: 1, stdout: 'policies.small has changed\n', stderr: '' });
  }
});
