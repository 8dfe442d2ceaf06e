import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { parse } from 'acorn';
import t from 'tap';
import { CLI_PATH, CHECKOUT_DIRECTORY } from '../../support/daemon.js';

function runNodeAsVersion(version, ...args) {
  const versionOverride = `data:text/javascript,Object.defineProperty(process.versions, 'node', { value: '${version}' })`;
  return spawnSync(process.execPath, ['--import', versionOverride, ...args], {
    cwd: CHECKOUT_DIRECTORY,
    encoding: 'utf8',
  });
}

t.test('the CLI and connect report an unsupported Node version', async (t) => {
  t.equal(runNodeAsVersion('26.0.0', CLI_PATH, '--version').status, 0);
  t.match(runNodeAsVersion('25.9.0', CLI_PATH, '--version'), {
    status: 125,
    stderr: /^cordon: Cordon needs Node 26 .*\n$/,
  });
  const connectScript = 'import("cordon").then(({ connect }) => connect({ autostart: false }))';
  t.match(runNodeAsVersion('20.19.0', '-e', connectScript).stderr, 'Cordon needs Node 26');
  t.doesNotThrow(() => parse(readFileSync(CLI_PATH, 'utf8'), { ecmaVersion: 2019, allowHashBang: true }));
});
