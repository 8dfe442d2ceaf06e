import { rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { startDaemon, SYSTEM_PATH, writeFiles } from '../../support/daemon.js';
import { HOSTS, formatDenials } from '../../support/network.js';
import { getNpmInstallCommand, getPipInstallCommand, startSiteServer } from '../../support/network-services.js';

const [registry, otherRegistry] = [await startSiteServer(t), await startSiteServer(t)];
const getUrl = ({ port }, credentials = '') => `http://${credentials}127.0.0.1:${port}`;
// Overrides every setting, so that the host's configuration has no effect.
const createSettings = (url) => ({
  '.npmrc': `registry=${url}/npm/\n//127.0.0.1/:_authToken=canary-token\n`,
  '.config/pip/pip.conf': `[install]\nindex-url = ${url}/pip/\nextra-index-url = ${url}/pip/\n`,
});
const daemon = await startDaemon(t, {
  config: { network: { hosts: HOSTS } },
  home: createSettings(getUrl(registry, 'me:canary-password@')),
});
const runShell = (shell, caller, workspace = daemon.createWorkspace()) =>
  daemon.runShell(workspace, shell, { policy: 'packages', caller: { path: SYSTEM_PATH, env: {}, ...caller } });
const canConnect = async ({ port }, ...runArgs) =>
  (await runShell(`curl -fsS http://127.0.0.1:${port}/file`, ...runArgs)).exitCode === 0;

t.test("npm and pip install from the user's configured registries, without the credentials", async (t) => {
  const result = await runShell(`${getNpmInstallCommand()} && ${getPipInstallCommand()}`);
  t.match(result, { exitCode: 0, stdout: /^hi\nhi\n$/, denials: { length: 0 } });
  t.notMatch((await runShell('env; cat ~/.npmrc ~/.config/pip/pip.conf')).stdout, 'canary');
  t.notMatch(JSON.stringify(registry.requests), /authorization/i);
  t.strictSame(formatDenials(await runShell('curl http://other.example.com')), ['other.example.com network.allow']);
});

t.test('the packages policy allows a registry that caller.env configures', async (t) => {
  t.notOk(await canConnect(otherRegistry));
  t.ok(await canConnect(otherRegistry, { env: { npm_config_registry: getUrl(otherRegistry) } }));
});

t.test('the packages policy ignores registry settings that a job could have written', async (t) => {
  const files = {
    ...createSettings(getUrl(otherRegistry)),
    'bin/npm': '',
    'bin/node': '',
    'etc/npmrc': `@other:registry=${getUrl(otherRegistry)}`,
  };
  const outsideDirectory = writeFiles(join(daemon.directory, 'outside'), files);
  const workspace = daemon.createWorkspace(files);
  symlinkSync(outsideDirectory, join(workspace, 'link'));
  const createCallers = (directory) => [
    { path: `${directory}/bin:${SYSTEM_PATH}` },
    { env: { npm_config_userconfig: `${directory}/.npmrc` } },
    { env: { XDG_CONFIG_HOME: `${directory}/.config` } },
  ];
  for (const caller of createCallers(outsideDirectory))
    t.ok(await canConnect(otherRegistry, caller, workspace), 'settings outside the workspace apply');
  for (const caller of [{}, ...createCallers(workspace), ...createCallers(`${workspace}/link`)]) {
    t.notOk(await canConnect(otherRegistry, caller, workspace), JSON.stringify(caller));
  }
});

t.test("a denial's hint names an unusable registry setting", async (t) => {
  writeFiles(daemon.home, { '.config/pip/pip.conf': 'index-url = https://other.example.com/' });
  const { denials } = await runShell('getent hosts other.example.com');
  t.match(denials, [{ target: 'other.example.com', hint: /pip.conf.*is not valid/ }]);
});

t.test('run with no registry settings succeeds without denials or notices', async (t) => {
  for (const path of Object.keys(createSettings())) rmSync(join(daemon.home, path));
  const result = await runShell('echo hi');
  t.match(result, { exitCode: 0, stdout: 'hi\n', denials: { length: 0 } });
  t.equal(result.notices, undefined);
  t.notOk(await canConnect(registry));
});
