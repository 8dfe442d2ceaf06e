import { spawnSync } from 'node:child_process';
import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import t from 'tap';
import { parseAllDocuments } from 'yaml';
import { CHECKOUT_DIRECTORY, startDaemon } from '../../support/daemon.js';
import { runCli, expectRefusal } from '../../support/daemon-fixtures.js';

const getDeployPath = (name) => join(CHECKOUT_DIRECTORY, 'deploy', name);

function runProgram(program, ...args) {
  const { status, stdout, stderr } = spawnSync(program, args, { encoding: 'utf8' });
  return { status, output: stdout + stderr };
}

t.test('systemd-analyze verify accepts both units, and reports a misspelt key', async (t) => {
  const unitPath = join(t.testdir(), 'cordon.service');
  const verifyUnit = () => runProgram('systemd-analyze', 'verify', '--man=no', '--recursive-errors=no', unitPath);
  for (const name of ['cordon.service', 'cordon-user.service']) {
    copyFileSync(getDeployPath(`systemd/${name}`), unitPath);
    t.match(verifyUnit(), { status: 0, output: /^(?![^]*cordon\.service)/ }, name);
  }
  writeFileSync(
    unitPath,
    readFileSync(unitPath, 'utf8').replace('\nDelegate=memory pids\n', '\nDelegat=memory pids\n'),
  );
  t.match(verifyUnit().output, /cordon\.service.*Delegat\b/);
});

t.test(
  "under the sidecar's configuration and landlock, the agent can run a job, and cannot read the configuration or call stop",
  async (t) => {
    const [{ data }] = parseAllDocuments(readFileSync(getDeployPath('kubernetes.yaml'), 'utf8')).map((document) =>
      document.toJS(),
    );
    const config = data['config.yaml'].replace('[1000]', `[${process.getuid()}]`).replace('/workspace', tmpdir());
    const daemon = await startDaemon(t, { config });
    const workspace = daemon.createWorkspace();
    t.equal((await runCli(daemon, ['health'])).status, 0);
    const result = await daemon.runShell(workspace, `echo created >file; cat file ${daemon.configFile}`);
    t.match(result, { backend: 'landlock', stdout: /^created\n$/, stderr: /config.yaml: No such file/ });
    t.match(await expectRefusal(daemon.call('stop')), { code: 'FORBIDDEN' });
  },
);

t.test('the launchd file is a property list that starts the daemon', async (t) => {
  const script = 'import json, plistlib, sys; print(json.dumps(plistlib.load(open(sys.argv[1], "rb"))))';
  const plist = JSON.parse(
    runProgram('/usr/bin/python3', '-Sc', script, getDeployPath('launchd/local.cordon.plist')).output,
  );
  t.match(plist, { Label: 'local.cordon', ProgramArguments: ['/bin/sh', '-c', /^exec cordon serve 2>>/] });
});
