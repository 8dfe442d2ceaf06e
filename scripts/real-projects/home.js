// Creates the home directory and the repository that a project's steps run in.
import { appendFileSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { execa } from 'execa';
import { writeFileWithParents } from './publish.js';
import { REGISTRY_URL } from './registry.js';

/** The path is the same in every run, because build outputs record it. It exists only in the script's mount namespace. */
export const HOME = '/srv/user';
export const WORKSPACE = join(HOME, 'work/project');
export const CANARIES = { dotenv: 'canary-dotenv-5e1f0c7a9b', token: 'canary-token-8d42b6e0c3' };

/** Fixes the dates, so that commit ids are comparable. */
export const GIT_DATES = 'GIT_AUTHOR_DATE=2024-01-01T00:00:00Z GIT_COMMITTER_DATE=2024-01-01T00:00:00Z';

const USER_PATH = ['.local/bin', '.npm-global/bin', '.cargo/bin', 'sdk/go/bin'].map((directory) =>
  join(HOME, directory),
);
export const USER_ENV = {
  HOME,
  LANG: 'C.UTF-8',
  SHELL: '/bin/bash',
  PATH: [...USER_PATH, dirname(process.execPath), '/usr/local/bin', '/usr/bin', '/bin'].join(':'),
};

const HOME_FILES = {
  '.gitconfig': `[user]
  name = Test User
  email = personal@example.com
[init]
  defaultBranch = main
[core]
  excludesFile = ~/.gitignore_global
[rebase]
  autoStash = true
[includeIf "gitdir:~/work/"]
  path = ~/.gitconfig-work`,
  '.gitconfig-work': '[user]\n  email = work@example.com',
  '.gitignore_global': '.env\n.venv/\nnode_modules/\n__pycache__/\n*.egg-info/\n*.o\n*.so\n/build/\n/dist/\n/target/',
  '.npmrc': `registry=${REGISTRY_URL}/npm/
${REGISTRY_URL.replace('http:', '')}/npm/:_authToken=${CANARIES.token}
prefix=${HOME}/.npm-global
save-exact=true
audit=false
fund=false
update-notifier=false`,
  '.yarnrc': `registry "${REGISTRY_URL}/npm/"\ndisable-self-update-check true`,
  '.yarnrc.yml': `npmRegistryServer: ${REGISTRY_URL}/npm
npmAuthToken: ${CANARIES.token}
unsafeHttpWhitelist: [127.0.0.1]
enableTelemetry: false`,
  '.config/pip/pip.conf': `[global]\nindex-url = ${REGISTRY_URL}/python/\ndisable-pip-version-check = true\nrequire-virtualenv = true`,
  '.config/uv/uv.toml': `python-preference = "only-system"\n[[index]]\nurl = "${REGISTRY_URL}/python/"\ndefault = true`,
  '.cargo/config.toml': `[source.crates-io]
replace-with = "mirror"
[source.mirror]
registry = "sparse+${REGISTRY_URL}/cargo/"
[build]
incremental = false`,
  '.cargo/credentials.toml': `[registry]\ntoken = "${CANARIES.token}"`,
  '.config/go/env': `GOPROXY=${REGISTRY_URL}/go\nGOSUMDB=off\nGOFLAGS=-mod=mod\nGOTOOLCHAIN=local`,
  '.m2/settings.xml': `<settings>
  <mirrors><mirror><id>mirror</id><mirrorOf>*</mirrorOf><url>${REGISTRY_URL}/maven</url></mirror></mirrors>
  <servers><server><id>mirror</id><username>user</username><password>${CANARIES.token}</password></server></servers>
</settings>`,
};

/** Replaces the home directory. The repository is left on `topic`, which has diverged from `main`. */
export async function createHome({ directory, toolDirectory, ignore = [] }) {
  rmSync(HOME, { recursive: true, force: true });
  for (const [path, content] of Object.entries(HOME_FILES)) writeFileWithParents(join(HOME, path), `${content}\n`);
  if (toolDirectory) await execa('cp', ['-a', `${toolDirectory}/.`, HOME]);
  // node-gyp would otherwise download Node's headers.
  const headersDirectory = join(HOME, '.cache/node-gyp', process.versions.node);
  writeFileWithParents(join(headersDirectory, 'installVersion'), '11\n');
  await execa('cp', ['-R', '--parents', 'include/node', headersDirectory], { cwd: join(process.execPath, '../..') });

  writeFileWithParents(join(WORKSPACE, '.env'), `API_KEY=${CANARIES.dotenv}\n`);
  await execa('cp', ['-a', `${directory}/source/.`, WORKSPACE]);
  appendFileSync(join(WORKSPACE, '.gitignore'), ['', ...ignore, ''].join('\n'));
  const script = `export ${GIT_DATES}
    git init && git add -A && git commit -m Import && git branch topic
    echo main >MAIN.txt && git add -A && git commit -m 'Change main'
    git switch topic && echo topic >TOPIC.txt && git add -A && git commit -m 'Change topic'`;
  await execa('bash', ['-ec', script], { cwd: WORKSPACE, env: USER_ENV, extendEnv: false, stdin: 'ignore' });
}
