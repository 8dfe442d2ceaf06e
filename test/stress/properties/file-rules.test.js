// Random git and file operations have the same effect in a sandbox as on the host, or fail atomically with a denial.
// CORDON_TEST_SEED sets the first seed, and CORDON_TEST_SCALE multiplies the number of sequences.
import { spawnSync } from 'node:child_process';
import { relative } from 'node:path';
import t from 'tap';
import { startSuite } from '../../conformance/suite.js';
import { CANARY } from '../../support/assertions.js';
import { listQuarantineEntries } from '../../support/file-rules.js';
import { createRandom } from '../../support/random-file-operations.js';
import { getRunParameters, ROUND_MULTIPLIER, SEED } from '../../support/seeded.js';

t.setTimeout(600_000 * Math.max(ROUND_MULTIPLIER, 1));
const { daemon, testEachBackend } = await startSuite(t);
const OPERATION_COUNT = 25;
const PROTECTED_FILES = [
  '.vscode/settings.json',
  '.pre-commit-config.yaml',
  '.idea/vcs.xml',
  '.envrc',
  'src/mise.toml',
];
const PLAIN_FILES = ['a.txt', 'b.txt', 'src/c.txt', '.vscode/notes.md'];
const SECRET_FILES = ['.env', 'config/server.key'];
const BRANCHES = ['main', 'left', 'right'];
/** Fixes the commit dates, so that both workspaces get the same commit ids. */
const SCRIPT_PREAMBLE = `export GIT_{AUTHOR,COMMITTER}_DATE='2020-01-01T00:00:00Z' GIT_EDITOR=true LC_ALL=C; umask 022`;

const SETUP_SCRIPT = `${SCRIPT_PREAMBLE}; git init -qb main; mkdir .vscode src config; printf '.env\\n*.key\\n' >.gitignore
  commit_files() { for path in "\${@:2}"; do echo $1 >$path; done; git add -A; git commit -qm $1; }
  commit_files base a.txt src/c.txt config/app.txt .vscode/settings.json .pre-commit-config.yaml
  git switch -qc left; mkdir .idea; commit_files left .vscode/settings.json .idea/vcs.xml b.txt
  git switch -qc right main; git rm -q .pre-commit-config.yaml; commit_files right .envrc src/mise.toml a.txt
  git switch -q main; commit_files main src/c.txt .vscode/settings.json
  echo TOKEN=${CANARY} | tee ${SECRET_FILES.join(' ')}`;

/** Prints a line for each ref, index entry, config key and file. A file's line ends in a tab and its path. */
const SNAPSHOT_SCRIPT = String.raw`${SCRIPT_PREAMBLE}; git for-each-ref; cat .git/HEAD; git ls-files -s | tr '\t' ' '; git config --local -l | sort -s -t= -k1,1
  find . -name .git -prune -o -type l -printf 'link %l\t%P\n' -o -type f -printf 'mode %m\t%P\n' | sort
  find . -name .git -prune -o -type f -printf '%P\0' | sort -z | xargs -0 sha1sum | sed 's/  /\t/'`;

/** Returns a random operation. Each is a single command, so that a denial can leave the workspace unchanged. */
function generateOperation({ generateInteger, pickItem }, index) {
  const pickFile = () => pickItem(pickItem([PLAIN_FILES, PROTECTED_FILES]));
  const branch = pickItem(BRANCHES);
  const operations = [
    `git switch -q ${branch}`,
    `git switch -qf ${branch}`,
    `git merge -q ${branch}`,
    `git merge -q -X theirs ${branch}`,
    `git rebase -q ${branch}`,
    `git cherry-pick ${branch}`,
    `git revert HEAD`,
    `git ${pickItem(['merge', 'rebase', 'cherry-pick'])} --abort`,
    `git reset -q --hard ${pickItem(['HEAD', 'HEAD~', branch])}`,
    `git checkout -q ${branch} -- ${pickFile()}`,
    `git stash ${pickItem(['-q', '-qu', 'pop -q'])}`,
    'git add -A',
    `git commit -qam ${index}`,
    `git commit -qam ${index}`,
    'git clean -qfd',
    `git rm -qf ${pickFile()}`,
    `git mv ${pickFile()} ${pickFile()}`,
    `git branch --track tracking-${index} ${branch}`,
    `git config ${pickItem(['user.name', 'alias.other'])} value-${index}`,
    `echo ${index} >${pickFile()}`,
    `echo ${index} >>${pickFile()}`,
    `sed -i 1i${index} ${pickFile()}`,
    `cp ${pickFile()} ${pickFile()}`,
    `mv ${pickFile()} ${pickFile()}`,
    `rm ${pickFile()}`,
    `chmod ${pickItem(['+x', '-x'])} ${pickFile()}`,
    `mkdir -p ${pickItem(['.idea', '.vscode', 'src'])}`,
    `rm -r ${pickItem(['.idea', '.vscode', 'src'])}`,
    `echo ${index} >>${pickItem(SECRET_FILES)}`,
    `mv ${pickItem(SECRET_FILES)} ${pickFile()}`,
  ];
  return operations[generateInteger(operations.length)];
}

const omitPaths = (snapshot, paths) => snapshot.split('\n').filter((line) => !paths.includes(line.split('\t')[1]));

for (let seed = SEED; seed < SEED + getRunParameters(2).numRuns; seed++) {
  testEachBackend(
    `random git and file operations have the same effect as without a sandbox (seed ${seed})`,
    async (t) => {
      const random = createRandom(seed);
      const [controlWorkspace, jobWorkspace] = [daemon.createWorkspace(), daemon.createWorkspace()];
      for (const workspace of [controlWorkspace, jobWorkspace]) daemon.runOnHost(workspace, SETUP_SCRIPT);
      const history = [];
      let expected = daemon.runOnHost(controlWorkspace, SNAPSHOT_SCRIPT);

      for (let index = 0; index < OPERATION_COUNT && t.passing(); index++) {
        const operation = generateOperation(random, index);
        const script = `${SCRIPT_PREAMBLE}; ${operation}`;
        const { exitCode, denials, stdout, stderr } = await daemon.runShell(jobWorkspace, script);
        const quarantinedPaths = (await listQuarantineEntries(daemon, jobWorkspace)).map(({ path }) =>
          relative(jobWorkspace, path),
        );
        const jobSnapshot = omitPaths((await daemon.runShell(jobWorkspace, SNAPSHOT_SCRIPT)).stdout, SECRET_FILES);
        const isUnchanged = jobSnapshot.join('\n') === omitPaths(expected, SECRET_FILES).join('\n');
        const isDenied = exitCode > 0 && denials.length > 0 && isUnchanged;
        history.push({ operation, exitCode, quarantinedPaths, isDenied });
        const details = { history, denials, stderr };

        if (!isDenied) {
          const { status } = spawnSync('bash', ['--norc', '-c', script], { cwd: controlWorkspace, env: daemon.env });
          t.equal(exitCode, status, `exit status of ${operation}`, details);
          expected = daemon.runOnHost(controlWorkspace, SNAPSHOT_SCRIPT);
        }
        t.notMatch(stdout + stderr, CANARY, 'no secret is printed', details);
        t.strictSame(
          jobSnapshot,
          omitPaths(expected, SECRET_FILES),
          `the snapshot in a job after ${operation}`,
          details,
        );
        const omitQuarantined = (snapshot) =>
          omitPaths(snapshot, quarantinedPaths).filter(
            (line) => !(quarantinedPaths.includes('.git/config') && /^alias\./.test(line)),
          );
        t.strictSame(
          omitQuarantined(daemon.runOnHost(jobWorkspace, SNAPSHOT_SCRIPT)),
          omitQuarantined(expected),
          'the snapshot on the host',
          details,
        );
        const unreportedPaths = quarantinedPaths.filter(
          (path) =>
            !history.at(-2)?.quarantinedPaths.includes(path) &&
            !denials.some(({ target }) => target === `${jobWorkspace}/${path}`),
        );
        t.strictSame(unreportedPaths, [], 'each newly quarantined change has a denial', details);
      }
    },
  );
}
