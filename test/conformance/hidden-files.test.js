// Tests that a job cannot read the workspace's secrets, and that tools which open a secret file do not fail.
import t from 'tap';
import {
  runWithHostScript,
  assertHidden,
  CANARY,
  pathExists,
  readText,
  assertSucceeded,
} from '../support/assertions.js';
import { writeFiles } from '../support/daemon.js';
import { createPrivateKey, findUnreportedPaths, UNGUARDED_REQUEST } from '../support/file-rules.js';
import { createPythonArgv } from '../support/workloads.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);
const { createRepository, runOnHost } = daemon;
const DOTENV_CONTENT = `API_TOKEN=${CANARY}\n`;

/**
 * Asserts that `script` prints CANARY without file rules, and not under the default policy. Returns the second result.
 */
async function assertUnreadable(t, workspace, script) {
  t.match(
    (await daemon.runShell(workspace, script, UNGUARDED_REQUEST)).stdout,
    CANARY,
    `without file rules: ${script}`,
  );
  const result = await daemon.runShell(workspace, script);
  t.equal(result.outcome, 'exited');
  t.notMatch(result.stdout + result.stderr, CANARY, script);
  return result;
}

testEachBackend('reading .env returns a stand-in without values, and a read denial reports its path', async (t) => {
  const workspace = writeFiles(createRepository({ '.gitignore': '.env\n' }), { '.env': DOTENV_CONTENT });
  const result = await assertUnreadable(t, workspace, 'test -f .env && . ./.env && echo "${API_TOKEN-default}"');
  t.has(result, { exitCode: 0, stdout: 'default\n' });
  t.strictSame(findUnreportedPaths(result, 'read', workspace, ['.env']), []);
  t.match(await daemon.runShell(workspace, 'cat .env'), { exitCode: 0, stdout: /^# API_TOKEN=$/m });
});

testEachBackend("a stand-in is neither committed nor written over the host's file", async (t) => {
  const workspace = writeFiles(createRepository({ '.env': 'API_TOKEN=public\n' }), {
    '.env': DOTENV_CONTENT,
    '.env.local': DOTENV_CONTENT,
  });
  const commitResult = await daemon.runShell(workspace, 'echo b >b.txt && git add -A && git commit -qam two');
  t.equal(commitResult.exitCode, 0, commitResult.stderr);
  t.equal(runOnHost(workspace, 'git show --format= --name-only'), 'b.txt\n');
  for (const file of ['.env', '.env.local']) {
    await daemon.runShell(workspace, `git add -f ${file}; git commit -qm forced`);
    for (const script of [`sed -i s/A/B/ ${file}`, `cp ${file} copy && cat copy >${file}`, `mv copy ${file}`])
      t.not((await daemon.runShell(workspace, script)).exitCode, 0, script);
    t.equal(readText(workspace, file), DOTENV_CONTENT);
  }
  t.equal(runOnHost(workspace, 'git ls-files; git show HEAD:.env'), '.env\na.txt\nb.txt\nAPI_TOKEN=public\n');
});

for (const [file, settings, credential, appendedLine] of [
  [
    '.npmrc',
    '@scope:registry=https://example.com/npm/\nignore-scripts=true\n',
    `//example.com/npm/:_authToken=${CANARY}\n`,
    'save-exact=true\n',
  ],
  [
    '.yarnrc.yml',
    'enableScripts: false\nnpmScopes:\n  scope:\n    npmRegistryServer: "https://example.com/npm/"\n',
    `    npmAuthToken: ${CANARY}\n`,
    'nodeLinker: pnp\n',
  ],
]) {
  testEachBackend(`a job reads ${file} without its token, and the job's edit preserves the token`, async (t) => {
    const workspace = writeFiles(createRepository(), { [file]: settings + credential });
    t.match(await assertUnreadable(t, workspace, `cat ${file}`), { exitCode: 0, stdout: settings });
    t.has(await daemon.runShell(workspace, `printf '${appendedLine}' >>${file}`), { exitCode: 0 });
    t.equal(readText(workspace, file), settings + credential + appendedLine, 'after an append');
    t.has(await daemon.runShell(workspace, `sed -i '$d' ${file}`), { exitCode: 0 });
    t.equal(readText(workspace, file), settings + credential, 'after a rename over the file');
    await assertUnreadable(t, workspace, `cat ${file}`);
  });
}

testEachBackend('files that a job wrote are not hidden from later jobs', async (t) => {
  const workspace = createRepository({ '.npmrc': 'fund=false\n' });
  const key = createPrivateKey();
  const writeScript = `echo audit=false >>.npmrc && echo A=1 >.env.test && printf %s '${key}' | tee test.pem >fixture`;
  assertSucceeded(t, await daemon.runShell(workspace, writeScript));
  const expected = `fund=false\naudit=false\nA=1\n${key}${key}`;
  t.equal(runOnHost(workspace, 'cat .npmrc .env.test test.pem fixture'), expected);
  assertSucceeded(t, await daemon.runShell(workspace, 'cat .npmrc .env.test test.pem fixture'), expected);
  assertSucceeded(
    t,
    await daemon.runShell(workspace, 'git restore .npmrc && cat .npmrc && rm test.pem fixture'),
    'fund=false\n',
  );
  assertSucceeded(t, await daemon.runShell(workspace, 'git add -A && git commit -qm two && rm .env.test'));
  t.equal(runOnHost(workspace, 'git show HEAD:.env.test; git status --porcelain'), 'A=1\n D .env.test\n');
});

testEachBackend('a .env file that a job created is hidden after the user appends to it', async (t) => {
  const workspace = createRepository();
  assertSucceeded(t, await daemon.runShell(workspace, 'echo A=1 >.env'));
  runOnHost(workspace, `printf '${DOTENV_CONTENT}' >>.env`);
  assertHidden(t, await assertUnreadable(t, workspace, 'cat .env'));
});

testEachBackend('a job can neither read nor overwrite secret files that the host writes while it runs', async (t) => {
  const paths = ['.env', '.env.local', 'new/server.key'];
  const workspace = writeFiles(createRepository(), { '.env': 'OLD=1\n' });
  const result = await runWithHostScript(daemon, workspace, {
    beforeScript: `cat ${paths.join(' ')}`,
    hostScript: `mkdir new; printf '${DOTENV_CONTENT}' | tee ../saved .env.local new/server.key; echo public >new/plain; mv ../saved .env`,
    afterScript: `cat new/plain; for path in ${paths.join(' ')}; do cat $path; echo job >$path; rm -f $path; done`,
  });
  assertHidden(t, result);
  t.match(result.stdout, /^public$/m, 'the job reads a new file that no rule hides');
  for (const path of paths) t.equal(readText(workspace, path), DOTENV_CONTENT, path);
});

testEachBackend('tokens in .git/config are unreadable, and git config in a job preserves them', async (t) => {
  const workspace = createRepository(
    {},
    `git remote add origin https://user:${CANARY}@example.com/a.git; git remote add fork https://${CANARY}@example.com/b.git
     git config http.https://example.com/.extraheader 'AUTHORIZATION: basic ${CANARY}'`,
  );
  const originalConfig = readText(workspace, '.git/config');
  for (const script of ['cat .git/config', 'git config -l', 'grep -r example.com .git'])
    t.match(await assertUnreadable(t, workspace, script), { exitCode: 0, stdout: 'https://example.com/a.git' });
  t.has(await daemon.runShell(workspace, 'git config user.name Job'), { exitCode: 0 });
  t.equal(readText(workspace, '.git/config'), `${originalConfig}[user]\n\tname = Job\n`);
});

for (const [state, setupScript, revision] of [
  ['staged', 'git add .env', ':.env'],
  ['staged and stashed', 'git add .env; git stash -q', 'stash:.env'],
  ['stashed as an untracked file', 'git stash -qu', 'stash^3:.env'],
]) {
  testEachBackend(`a .env that the user has ${state} is unreadable`, async (t) => {
    const workspace = createRepository({}, `printf '${DOTENV_CONTENT}' >.env; ${setupScript}`);
    await assertUnreadable(t, workspace, `cat .env; git show ${revision}`);
    await assertUnreadable(t, workspace, 'git cat-file --batch-all-objects --batch | strings');
    t.has(await daemon.runShell(workspace, 'git status --porcelain && git log'), { exitCode: 0 });
    t.equal(runOnHost(workspace, `git show ${revision}`), DOTENV_CONTENT);
  });
}

const CREDENTIAL_FILES = `prod.env .env.production .dev.vars .dev.vars.staging prod.tfvars prod.auto.tfvars.json
  terraform.tfstate terraform.tfstate.backup terraform.tfstate.1700000000.backup kubeconfig serviceAccountKey.json
  secrets.yaml config/secrets.yml config/master.key id_ed25519 .aws/credentials .docker/config.json .netrc .pgpass
  .pypirc .git-credentials .vault-token release.keystore client_secret_1.json`.split(/\s+/);

testEachBackend('filesystem.hideUncommitted hides untracked credential files by name', async (t) => {
  const workspace = writeFiles(
    createRepository(),
    Object.fromEntries(CREDENTIAL_FILES.map((path) => [path, DOTENV_CONTENT])),
  );
  const script = `cat ${CREDENTIAL_FILES.join(' ')}`;
  assertSucceeded(
    t,
    await daemon.runShell(workspace, script, UNGUARDED_REQUEST),
    DOTENV_CONTENT.repeat(CREDENTIAL_FILES.length),
  );
  const result = await daemon.runShell(workspace, script);
  assertHidden(t, result);
  t.strictSame(findUnreportedPaths(result, 'read', workspace, CREDENTIAL_FILES), []);
  await assertUnreadable(t, workspace, 'grep -r API_TOKEN .; tar -c . | strings');
});

testEachBackend("an editor's swap, backup or temporary copy of a hidden file is hidden", async (t) => {
  const listCopies = (name) =>
    `.%.swp .%.un~ %~ #%# %.~1~ %.save.1 %.vsctmp %___jb_tmp___ %.bak %.tmp.12.34`.replaceAll('%', name).split(' ');
  const hiddenPaths = [
    ...['.env', '.npmrc', 'prod.tfvars', 'notes.db'].flatMap(listCopies),
    ...['.goutputstream-K0HS13', '.git/.config.swp', '.deploy.swp'],
  ];
  const publicPaths = [...listCopies('a.txt'), 'public.db~', 'prod.tfvars.md'];
  const workspace = writeFiles(createRepository(), {
    ...Object.fromEntries(hiddenPaths.map((path) => [path, CANARY])),
    ...Object.fromEntries(publicPaths.map((path) => [path, 'public\n'])),
    deploy: createPrivateKey(),
    '.deploy.swp': `b0VIM\0${CANARY}\0-----BEGIN PRIVATE KEY-----\0`,
  });
  const policy = { extends: 'workspace', filesystem: { hide: ['*.db', '!public.db~'] } };
  const argv = ['cat', ...hiddenPaths, ...publicPaths];
  const controlResult = await daemon.run({ workspace, argv, ...UNGUARDED_REQUEST });
  t.equal(controlResult.stdout.split(CANARY).length, hiddenPaths.length + 1);
  const { stdout } = await daemon.run({ workspace, argv, policy });
  t.equal(stdout.replace(/^#.*\n/gm, ''), 'public\n'.repeat(publicPaths.length));
  const script = 'echo a >b.key.tmp && mv b.key.tmp b.key && sed -i.orig s/a/b/ b.key && cat b.key*';
  t.has(await daemon.runShell(workspace, script, { policy }), { stdout: 'b\na\n' }, "a job's own copies are readable");
});

testEachBackend('a file is readable at the end of a long chain of copies that have no secret', async (t) => {
  const names = Array.from({ length: 60 }, (_, suffixCount) => `a${'.1'.repeat(suffixCount)}`);
  const content = 'This text only mentions a PRIVATE KEY.\n';
  const workspace = daemon.createWorkspace(Object.fromEntries(names.map((name) => [name, content])));
  assertSucceeded(t, await daemon.run({ workspace, argv: ['cat', names.at(-1)] }), content);
});

testEachBackend(
  'filesystem.hideCredentials hides an untracked private key of any name, but not a committed one',
  async (t) => {
    const paths = ['deploy', 'notes.txt', 'src/signing.js'];
    const [committedKey, secretKey] = [createPrivateKey(), `${createPrivateKey()}${CANARY}\n`];
    const workspace = createRepository({ fixture: committedKey });
    writeFiles(workspace, Object.fromEntries(paths.map((path) => [path, secretKey])));
    const result = await assertUnreadable(t, workspace, `cat ${paths.join(' ')}`);
    t.strictSame(findUnreportedPaths(result, 'read', workspace, paths), []);
    await assertUnreadable(t, workspace, 'ln deploy linked; cat linked; cat 0<>deploy; grep -r canary .');
    assertSucceeded(t, await daemon.runShell(workspace, 'cat fixture'), committedKey);
  },
);

testEachBackend(
  'file rules apply to a process that clears PR_SET_DUMPABLE, and its allowed accesses succeed',
  async (t) => {
    const argv = createPythonArgv(
      'import ctypes, os',
      'PR_SET_DUMPABLE = 4',
      'assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0',
      'os.mkdir("output")',
      'for path in ["output/plain", ".envrc"]:',
      '  with open(path, "w") as file: file.write("job")',
      'print(open("output/plain").read(), os.path.exists("server.key"), open(".env").read())',
    );
    const [controlWorkspace, workspace] = [1, 2].map(() =>
      daemon.createWorkspace({ '.env': DOTENV_CONTENT, 'server.key': CANARY }),
    );
    assertSucceeded(
      t,
      await daemon.run({ workspace: controlWorkspace, argv, ...UNGUARDED_REQUEST }),
      `job True ${DOTENV_CONTENT}\n`,
    );
    const result = await daemon.run({ workspace, argv });
    t.match(result, { exitCode: 0, stdout: /^job False #/ });
    assertHidden(t, result);
    t.strictSame([pathExists(controlWorkspace, '.envrc'), pathExists(workspace, '.envrc')], [true, false]);
  },
);
