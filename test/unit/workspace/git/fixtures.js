import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, realpathSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Repository } from '../../../../src/workspace/git/repository.ts';

// ObjectStore and readTips abort a search after 2 s. The clock is frozen so that no result depends on CPU load.
const frozenTimeMs = performance.now();
performance.now = () => frozenTimeMs;

const SHELL_PRELUDE = `set -e
commit_file() { mkdir -p "$(dirname "$1")"; printf "$2" > "$1"; git add "$1"; git commit -qm "write $1"; }
prune_objects() { git reflog expire --expire=now --all; git gc -q --prune=now; }
`;

/** Creates a repository in `root`/checkout. `runShell` runs a script there, with the functions of SHELL_PRELUDE. */
export function createRepository(t, objectFormat = 'sha1') {
  const root = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-git-')));
  t.teardown(() => rmSync(root, { recursive: true }));
  const checkout = join(root, 'checkout');
  mkdirSync(checkout);
  const env = { PATH: process.env.PATH, HOME: root, GIT_CONFIG_NOSYSTEM: '1' };
  const runShell = (script, input) =>
    execFileSync('bash', ['-c', SHELL_PRELUDE + script], {
      cwd: checkout,
      env,
      input,
      encoding: 'utf8',
      stdio: 'pipe',
    }).trim();
  runShell(`git config --global user.name test; git config --global user.email test@example.com
      git config --global protocol.file.allow always; git config --global maintenance.auto false
      git init -q -b main --object-format=${objectFormat}`);
  const repository = Repository.open(checkout);
  return {
    root,
    checkout,
    runShell,
    repository,
    gitDirectory: repository.gitDirectory,
    stateDirectory: join(root, 'state'),
  };
}

/** Returns a fast-import stream of `commitCount` commits on `branch`. Commit N writes N to `path`. */
export const createHistory = (branch, commitCount, path) =>
  Array.from({ length: commitCount }, (_, index) => {
    const header = `commit refs/heads/${branch}\ncommitter test <test@example.com> ${1e9 + index * 3600} +0000\ndata 0\n`;
    return `${header}M 100644 inline ${path}\ndata ${String(index).length}\n${index}\n`;
  }).join('');
