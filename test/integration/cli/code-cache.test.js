import { execFileSync } from 'node:child_process';
import { cpSync, mkdtempSync, readdirSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { CHECKOUT_DIRECTORY, SYSTEM_PATH } from '../../support/daemon.js';

t.test('the code cache is writable only by its owner, even with umask 0', async (t) => {
  const installDirectory = mkdtempSync(join(tmpdir(), 'cordon-'));
  t.teardown(() => rmSync(installDirectory, { recursive: true }));
  for (const path of ['package.json', 'dist/bin'])
    cpSync(join(CHECKOUT_DIRECTORY, path), join(installDirectory, path), { recursive: true });
  // `serve` enables Node's compile cache, and then fails because its bundle is missing.
  const script = 'umask 0; "$0" dist/bin/cordon.cjs --version && ! "$0" dist/bin/cordon.cjs serve 2>/dev/null';
  const shellArgs = ['-c', script, process.execPath];
  execFileSync('sh', shellArgs, { cwd: installDirectory, env: { PATH: SYSTEM_PATH } });
  const cacheDirectory = join(installDirectory, 'dist/.cache');
  const names = readdirSync(cacheDirectory, { recursive: true });
  t.ok(names.length > 1);
  t.strictSame(
    ['', ...names].filter((name) => statSync(join(cacheDirectory, name)).mode & 0o022),
    [],
  );
});
