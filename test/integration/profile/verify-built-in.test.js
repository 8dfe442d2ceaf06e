import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempDisposableSync, realpathSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { CLI_PATH, SYSTEM_PATH, writeFiles } from '../../support/daemon.js';

const directory = mkdtempDisposableSync(join(realpathSync(tmpdir()), 'cordon-'));
t.teardown(() => directory.remove());
const home = writeFiles(join(directory.path, 'home'), { 'project/.env': 'A=1', 'project/.mcp.json': '{}' });
const cwd = join(home, 'project');
execFileSync('git', ['init', '-q', cwd]);

// The `packages` policy includes every file rule of the `workspace` policy.
const POLICIES_BY_BACKEND = { bubblewrap: ['read-only'], firejail: ['packages'], landlock: ['workspace'] };

for (const [backend, policies] of Object.entries(POLICIES_BY_BACKEND)) {
  for (const policy of policies) {
    t.test(`verify ${policy} reports no rule as "broken" under ${backend}`, async (t) => {
      const args = [
        '-u',
        'NODE_OPTIONS',
        process.execPath,
        CLI_PATH,
        'profile',
        'verify',
        policy,
        '--json',
        '--backend',
        backend,
      ];
      const env = { PATH: SYSTEM_PATH, HOME: home, TMPDIR: directory.path };
      const { status, stdout, stderr } = spawnSync('env', args, { cwd, env, encoding: 'utf8' });
      t.equal(status, 0, 'exit status', { stderr });
      const { rules } = JSON.parse(stdout);
      t.strictSame(
        rules.flatMap(({ probes }) => probes.filter((probe) => probe.status === 'broken')),
        [],
      );
      t.has(
        rules.find(({ rule }) => rule === 'filesystem.hideUncommitted: *.pem'),
        { status: 'held' },
      );
    });
  }
}
