import { execFileSync } from 'node:child_process';
import t from 'tap';

const WATCH_LIMIT_SCRIPT = `import { chmodSync, watch, writeFileSync } from 'node:fs';
import { RootOnlyFiles } from '${import.meta.resolve('../../../src/sandbox/backends/linux/root-only-files.ts')}';
// This limit belongs to the user namespace.
writeFileSync('/proc/sys/user/max_inotify_watches', '10');
const path = process.cwd();
const plan = { account: { isHostRoot: true }, grants: [{ path, source: 'system', isDirectory: true }] };
const files = new RootOnlyFiles();
const printResult = () => files.assertNoneReadable('landlock', plan).then(() => 'none', (error) => error.code).then(console.log);
await printResult();
watch(path).close();
for (let index = 0; index < 20; index++) {
  chmodSync(index + '/key', 0o600);
  await printResult();
  chmodSync(index + '/key', 0o644);
}`;

t.test('RootOnlyFiles leaves inotify watches for jobs at the limit, and still finds every change', async (t) => {
  const cwd = t.testdir(Object.fromEntries(Array.from({ length: 20 }, (_, index) => [index, { key: '' }])));
  const argv = ['-r', 'env', '-u', 'NODE_OPTIONS', process.execPath, '--input-type=module', '-e', WATCH_LIMIT_SCRIPT];
  t.equal(execFileSync('unshare', argv, { cwd, encoding: 'utf8' }), `none\n${'UNENFORCEABLE\n'.repeat(20)}`);
});
