// Tests that git in a job follows the user's settings, or fails with the cause, and gets no credential.
import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import t from 'tap';
import { assertDenied, assertSucceeded, CANARY, parseHintPolicy } from '../support/assertions.js';
import { waitUntil } from '../support/daemon.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const { createRepository, runOnHost, home } = daemon;
const IDENTITY_CONFIG = '[user]\n name = Test User\n email = test@example.com\n';
const GIT_COMMIT = 'git commit -q --allow-empty -m second';

/** Replaces the home directory's content with ~/.gitconfig and the files that `script` creates. */
function setUserSettings(t, config, script = ':') {
  const resetHome = (text) => runOnHost(home, `find . -mindepth 1 -delete; cat >.gitconfig <<'END'\n${text}\nEND`);
  resetHome(IDENTITY_CONFIG + config);
  runOnHost(home, script);
  t.teardown(() => resetHome(IDENTITY_CONFIG));
}

const runWithEnv = (workspace, shell, env, overrides) =>
  daemon.runShell(workspace, shell, { caller: { path: daemon.env.PATH, env }, ...overrides });

/** Asserts that `script` prints the same output in a job as on the host, and returns that output. */
async function assertSameAsHost(t, workspace, script, env = {}) {
  const exportStatements = Object.entries(env).map(([name, value]) => `export ${name}='${value}';`);
  const expected = runOnHost(workspace, exportStatements.join('') + script);
  assertSucceeded(t, await runWithEnv(workspace, script, env), expected);
  return expected;
}

testEachBackend('git evaluates each kind of include, and reads the files that variables select', async (t) => {
  const workspace = createRepository({}, 'git remote add origin https://example.com/team/project');
  const conditions = [
    'gitdir:./../projects/',
    'gitdir/i:~/../PROJECTS/',
    `gitdir:${daemon.directory}/projects/`,
    'onbranch:main',
    'onbranch:other',
    'hasconfig:remote.*.url:https://example.com/team/**',
  ];
  setUserSettings(
    t,
    conditions.map((condition, index) => `[includeIf "${condition}"]\n path = parts/${index}\n`).join(''),
    `mkdir -p parts xdg/git; for i in 0 1 2 3 4 5; do printf '[test]\\n value = %s\\n' $i >parts/$i; done
     printf '[include]\\n path = nested\\n path = absent\\n' >>parts/3; printf '[test]\\n value = nested\\n' >parts/nested
     for name in xdg/git/config global system; do printf '[test]\\n value = %s\\n' $name >$name; done`,
  );
  const script = 'git config --get-all test.value';
  t.equal(await assertSameAsHost(t, workspace, script), '2\n3\nnested\n5\n');
  const env = {
    XDG_CONFIG_HOME: join(home, 'xdg'),
    GIT_CONFIG_SYSTEM: join(home, 'system'),
    ...{ GIT_CONFIG_COUNT: '1', GIT_CONFIG_KEY_0: 'include.path', GIT_CONFIG_VALUE_0: join(home, 'parts/0') },
    GIT_AUTHOR_NAME: 'Other Name',
  };
  const output = await assertSameAsHost(t, workspace, `${script}; git var GIT_AUTHOR_IDENT | cut -d'<' -f1`, env);
  t.equal(output, 'system\nxdg/git/config\n2\n3\nnested\n5\n0\nOther Name \n');
  const overrides = { ...env, GIT_CONFIG_GLOBAL: join(home, 'global'), GIT_CONFIG_NOSYSTEM: 'true' };
  t.equal(await assertSameAsHost(t, workspace, script, overrides), 'global\n0\n');
});

testEachBackend('git uses global ignores, attributes, templates, hooks, aliases and filters', async (t) => {
  const workspace = createRepository();
  setUserSettings(
    t,
    `[core]\n hooksPath = ~/hooks\n[commit]\n template = ~/message\n[init]\n templateDir = ~/template
     [alias]\n greet = !sh ~/scripts/greet.sh\n[filter "upper"]\n clean = $HOME/scripts/upper
     [url "https://example.com/"]\n insteadOf = short:`,
    `mkdir -p hooks scripts template/info .config/git; echo ignored >.config/git/ignore
     echo '*.up filter=upper' >.config/git/attributes; echo template >message; echo entry >template/info/exclude
     echo 'echo hello' >scripts/greet.sh; printf '#!/bin/sh\\ntr a-z A-Z\\n' >scripts/upper
     printf '#!/bin/sh\\necho hooked >>"$1"\\n' >scripts/hook; chmod +x scripts/upper scripts/hook
     ln -s ../scripts/hook hooks/commit-msg; echo ${CANARY} >scripts/other
     printf -- '-----BEGIN OPENSSH PRIVATE KEY-----\\n${CANARY}\\n' >hooks/deploy`,
  );
  const script = `cd "$(mktemp -d)"; git init -q; cat .git/info/exclude; echo text | tee ignored >a.up; git add -A
    GIT_EDITOR='sed -i 1s/$/-edited/' git commit -q; git ls-files; git show HEAD:a.up; git log --format=%s; git greet
    git ls-remote --get-url short:project`;
  const expected = 'entry\na.up\nTEXT\ntemplate-edited\nhello\nhttps://example.com/project\n';
  t.equal(await assertSameAsHost(t, workspace, `${script}; git log | grep -c hooked`), `${expected}1\n`);
  const { stdout } = await daemon.runShell(workspace, `cat ${home}/scripts/other ${home}/hooks/deploy`);
  t.equal(stdout, '', 'neither a sibling of a program nor a private key is readable');
});

testEachBackend('git commits a pointer for an LFS file, and checks out its content', async (t) => {
  setUserSettings(t, '', 'git lfs install --skip-repo');
  const workspace = createRepository({}, `git lfs track '*.bin'; git add -A; git commit -qm track`);
  const script = 'seq 9999 >a.bin; git add a.bin; git commit -qm add; rm a.bin; git checkout -q a.bin; wc -l <a.bin';
  assertSucceeded(t, await daemon.runShell(workspace, script), '9999\n');
  t.match(runOnHost(workspace, 'git show HEAD:a.bin'), /^version .*\noid sha256:/);
});

testEachBackend(
  'git fails if a filter or a hook cannot run, and settings that jobs can write grant nothing',
  async (t) => {
    const workspace = createRepository({ '.gitattributes': '*.up filter=upper\n*.enc filter=encrypt\n' });
    setUserSettings(
      t,
      `[filter "encrypt"]\n clean = "cat; : --password ${CANARY}"\n[include]\n path = ${workspace}/settings`,
      `mkdir hooks; printf '#!/bin/sh\\ntr a-z A-Z\\n' | tee upper >hooks/post-rewrite; cp upper hooks/pre-commit
     chmod +x upper hooks/*; echo ${CANARY} >notes; printf '[private]\\n value = ${CANARY}\\n' >other`,
    );
    runOnHost(
      workspace,
      `git config filter.upper.clean ~/upper; git config core.hooksPath ~/hooks; echo text | tee a.up >a.enc
     printf '[commit]\\n template = ~/notes\\n[include]\\n path = ~/other\\n[alias]\\n x = !~/upper\\n' >settings`,
    );
    const script = `git add a.up || echo failed; git add a.enc || echo failed; git config -l | grep ${CANARY}
    cat "$(git config --path commit.template)" ${home}/upper; ${GIT_COMMIT}`;
    const result = await daemon.runShell(workspace, script);
    t.equal(result.stdout, 'failed\nfailed\n');
    assertDenied(t, result, 'git settings');
    assertDenied(t, result, 'filesystem.read');
    const hookDenial = result.denials.find(({ target }) => target === join(home, 'hooks'));
    assertSucceeded(t, await daemon.runShell(workspace, GIT_COMMIT, parseHintPolicy(hookDenial)));
  },
);

testEachBackend(
  "git fails if a symlink in .git/hooks points outside the grants, and runs the repository's other hooks",
  async (t) => {
    setUserSettings(t, '', `printf '#!/bin/sh\\necho hooked\\n' >hook; chmod +x hook`);
    const workspace = createRepository({}, 'ln -s ~/hook .git/hooks/pre-commit; cp ~/hook .git/hooks/post-checkout');
    const result = await daemon.runShell(workspace, `git switch -qc other 2>&1; ${GIT_COMMIT}`);
    t.match(result, { exitCode: 1, stdout: /^hooked\n$/ });
    const denial = result.denials.find(({ target }) => target === join(home, 'hook'));
    assertSucceeded(t, await daemon.runShell(workspace, `${GIT_COMMIT} 2>&1`, parseHintPolicy(denial)), 'hooked\n');
  },
);

testEachBackend("git follows a file outside the grants that the repository's config includes", async (t) => {
  setUserSettings(
    t,
    '',
    `printf '[user]\\n name = Work\\n email = work@example.com\\n[private]\\n a = ${CANARY}' >work`,
  );
  const workspace = createRepository({}, `git config include.path ~/work; git config user.name Local`);
  const script = `${GIT_COMMIT}; git log -1 --format='%an %ae'; git config -l | grep ${CANARY} || :`;
  assertSucceeded(t, await daemon.runShell(workspace, script), 'Local work@example.com\n');
});

t.test('a job reads no credential from the git settings, and a sealed job reads only the identity', async (t) => {
  const workspace = createRepository();
  setUserSettings(
    t,
    `# ${CANARY}\n[github]\n token = ${CANARY}\n[service]\n key = ${CANARY}\n[credential]\n helper = !echo ${CANARY}
     [http "https://example.com"]\n extraHeader = X-Id: ${CANARY}\n cookieFile = ~/${CANARY}\n proxy = ${CANARY}
     [url "https://user:${CANARY}@example.com/"]\n insteadOf = short:\n[alias]\n s = status`,
  );
  const env = { GIT_CONFIG_COUNT: '1', GIT_CONFIG_KEY_0: 'http.extraHeader', GIT_CONFIG_VALUE_0: CANARY };
  const { stdout } = await runWithEnv(workspace, 'git config -l; env; cat ~/.gitconfig', env);
  t.notMatch(stdout, CANARY);
  t.match(stdout, 'url.https://example.com/.insteadof=short:');
  const sealedResult = await daemon.run({ shell: 'git config --global -l' });
  assertSucceeded(t, sealedResult, 'user.name=Test User\nuser.email=test@example.com\n');
});

t.test('git fails in a job if the global config has a syntax error', async (t) => {
  const workspace = createRepository();
  setUserSettings(t, '[commit\n gpgsign = true');
  t.match(await daemon.runShell(workspace, GIT_COMMIT), { exitCode: 128, stderr: /bad config line/ });
});

testEachBackend('git signs through a granted ssh-agent socket, or fails with that grant', async (t) => {
  const workspace = createRepository();
  const [agentSocket, socket] = ['agent', 'relay'].map((name) => join(daemon.directory, `${name}-${daemon.backend}`));
  const agent = spawn('ssh-agent', ['-D', '-a', agentSocket], { stdio: 'ignore' });
  // ssh-agent rejects other uids, such as the one that a root daemon's jobs have under bubblewrap.
  const relay = createServer((client) => pipeline(client, connect(agentSocket), client, () => {})).listen(socket);
  t.teardown(() => [agent.kill(), relay.close()]);
  await waitUntil(() => existsSync(agentSocket));
  setUserSettings(
    t,
    '[gpg]\n format = ssh\n[gpg "ssh"]\n allowedSignersFile = ~/.ssh/signers\n[user]\n signingKey = ~/.ssh/key\n[commit]\n gpgSign',
    `mkdir .ssh; ssh-keygen -qt ed25519 -N '' -f .ssh/key; SSH_AUTH_SOCK=${agentSocket} ssh-add -q .ssh/key
     echo "test@example.com $(cat .ssh/key.pub)" >.ssh/signers`,
  );
  const env = { SSH_AUTH_SOCK: socket };
  const result = await runWithEnv(workspace, GIT_COMMIT, env);
  assertDenied(t, result, 'network.sockets');
  t.equal(runOnHost(workspace, 'git rev-list --count HEAD'), '1\n');
  const script = `${GIT_COMMIT}; git log -1 --format=%G?; ! grep PRIVATE "$(git config user.signingKey)"`;
  assertSucceeded(t, await runWithEnv(workspace, script, env, parseHintPolicy(result.denials[0])), 'G\n');
  t.equal(runOnHost(workspace, 'git log -1 --format=%G?'), 'G\n');

  const policy = { extends: 'workspace', network: { sockets: [agentSocket] } };
  const directResult = await runWithEnv(workspace, GIT_COMMIT, { SSH_AUTH_SOCK: agentSocket }, { policy });
  if (process.getuid() === 0 && daemon.backend === 'bubblewrap')
    t.match(directResult, { exitCode: 128, notices: [/ssh-agent accepts only its own user/] });
  else assertSucceeded(t, directResult);
});

testEachBackend('git signs through a granted gpg-agent socket, or fails with that grant', async (t) => {
  const workspace = createRepository();
  setUserSettings(
    t,
    '[commit]\n gpgSign',
    `gpg -q --batch --passphrase '' --quick-gen-key 'Test User <test@example.com>' ed25519`,
  );
  try {
    const result = await daemon.runShell(workspace, GIT_COMMIT);
    assertDenied(t, result, 'network.sockets');
    t.match(result.denials, [{ hint: /agent-extra-socket/ }]);
    const socket = runOnHost(home, 'gpgconf --list-dirs agent-extra-socket').trim();
    const policy = { extends: 'workspace', network: { sockets: [socket] } };
    assertSucceeded(t, await daemon.runShell(workspace, `${GIT_COMMIT}; git log -1 --format=%G?`, { policy }), 'G\n');
    t.equal(runOnHost(workspace, 'git log -1 --format=%G?'), 'G\n');
  } finally {
    runOnHost(home, 'gpgconf --kill gpg-agent');
  }
});

testEachBackend('run gives a library that ignores GIT_CONFIG_SYSTEM the generated /etc/gitconfig', async (t) => {
  const { stdout } = await daemon.runShell(daemon.createWorkspace(), 'git config -f /etc/gitconfig safe.directory');
  t.equal(stdout, '*\n');
});

testEachBackend(
  "a policy without protectGit cannot change the user's config through a grant of its directory",
  async (t) => {
    setUserSettings(t, '', 'mkdir dotfiles; mv .gitconfig dotfiles/gitconfig; ln -s dotfiles/gitconfig .gitconfig');
    const directory = join(home, 'dotfiles');
    const script = `echo '# edit' >>${directory}/gitconfig`;
    const runWithGrant = (path) => daemon.run({ shell: script, policy: { filesystem: { write: [path] } } });
    t.match(await runWithGrant(directory), { exitCode: 1, denials: [{ target: `${directory}/gitconfig` }] });
    assertSucceeded(t, await runWithGrant(`${directory}/gitconfig`));
  },
);
