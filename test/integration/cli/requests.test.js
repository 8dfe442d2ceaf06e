import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { RUN_RESULT, startScriptedDaemon } from '../../support/scripted-daemon.js';
import { createShell } from '../../support/shell.js';

async function createScriptedShell(t, script) {
  const daemon = await startScriptedDaemon(t, script);
  return { ...daemon, ...createShell(t, { CORDON_SOCKET: daemon.socket }) };
}

t.test('run and eval map options to request parameters, and pass arguments after the program to the job', async (t) => {
  const { runShell, getRequests, workspace } = await createScriptedShell(t);
  mkdirSync(join(workspace, 'sub'));
  const captureRequest = async (script) => {
    t.match(await runShell(script), { status: 0, stderr: /^$/ }, script);
    return getRequests('run').at(-1);
  };
  t.has(await captureRequest('cordon run -e A=b=c -e D= -t 5s -m 1GB --task t ls --json -c -- x'), {
    argv: ['ls', '--json', '-c', '--', 'x'],
    env: { A: 'b=c', D: '' },
    task: 't',
    limits: { wallTime: '5s', memory: '1GB' },
    workspace,
  });
  t.has(await captureRequest('cordon run -p p.yaml -c true'), {
    policy: { extends: `${workspace}/p.yaml` },
    shell: 'true',
  });
  t.has(await captureRequest('cd sub; cordon run -w .. true'), { workspace, cwd: 'sub' });
  t.has(await captureRequest('cordon run -w sub true'), { workspace: `${workspace}/sub`, cwd: undefined });
  t.has(await captureRequest('cordon run -p sealed true'), { policy: 'sealed', workspace: undefined });
  t.has(await captureRequest('cordon eval --input null 1'), { code: '1', input: null, workspace: undefined });
  t.has(await captureRequest('echo 2 | cordon eval -r node -'), { code: '2\n', runtime: 'node', workspace });
  const sandboxRequest = { sandbox: 's', argv: ['ls', '-t', '--'], limits: { wallTime: '1s' }, workspace: undefined };
  t.has(await captureRequest('cordon sandbox run s -t 1s -- ls -t --'), sandboxRequest);
  t.has(await captureRequest('cordon run --sandbox "" true'), { sandbox: '', workspace: undefined });
});

t.test('an invalid command line exits 125, names the error and runs nothing', async (t) => {
  const { runShell, getRequests, runJson } = await createScriptedShell(t);
  const expectedErrors = {
    run: /missing command/,
    'run -c a b': /not both/,
    'run --jsn true': /Did you mean --json/,
    'run -e A true': /NAME=VALUE/,
    'run -w "" true': /non-empty string/,
    'run --sandbox s --staged true': /cannot be used with/,
    "run cat $'\\xff'": /not valid UTF-8/,
    'sandbox run s --staged true': /unknown option '--staged'/,
    'eval --input { 1': /Expected JSON/,
    'secret set NAME value': /^cordon: pass the value on standard input[^]*arguments\n$/,
    'secret set NAME </dev/null': /empty/,
  };
  for (const [args, stderr] of Object.entries(expectedErrors)) {
    t.match(await runShell(`cordon ${args}`), { status: 125, stdout: /^$/, stderr }, args);
  }
  t.match(await runJson('cordon run --json --unknown true'), {
    error: { code: 'INVALID_REQUEST', message: /--unknown/ },
  });
  t.strictSame([...getRequests('run'), ...getRequests('secret.set')], []);
});

t.test(
  'run and sandbox changes escape job text, so it cannot control the terminal or forge a "cordon:" line',
  async (t) => {
    const unsafeText = 'a\x1b[2J\x9b\u202e\ncordon: forged';
    const { runShell } = await createScriptedShell(t, {
      run: () => ({
        ...RUN_RESULT,
        outcome: 'memory',
        denials: [{ kind: 'write', target: unsafeText, rule: 'protect', hint: `allow ${unsafeText}` }],
        notices: [unsafeText],
      }),
      'sandbox.changes': () => ({ changes: [{ kind: 'added', path: unsafeText }] }),
    });
    const escapedText = String.raw`a\x1b[2J\x9b\u202e\x0acordon: forged`;
    t.strictSame(await runShell('cordon run true'), {
      status: 124,
      stdout: '',
      stderr: [
        `cordon: write denied: ${escapedText} (protect)`,
        `  allow ${escapedText}`,
        `cordon: ${escapedText}`,
        'cordon: the job was stopped at its memory limit (limits.memory)\n',
      ].join('\n'),
    });
    t.equal((await runShell('cordon sandbox changes s')).stdout, `added  ${escapedText}\n`);
    const { stdout } = await runShell('cordon sandbox changes s --json');
    t.match(stdout, /^[ -~]+\n$/);
    t.equal(JSON.parse(stdout).changes[0].path, unsafeText);
  },
);

t.test('diff and undo distinguish a run id from paths', async (t) => {
  const { runShell, getRequests, workspace } = await createScriptedShell(t, {
    'workspace.diff': () => ({ patch: '' }),
  });
  await runShell('cordon diff 3f9c a; cordon diff a /b; cordon diff -- cafe --json; cordon diff 3 -w w --');
  t.strictSame(getRequests('workspace.diff'), [
    { workspace, runId: '3f9c', paths: [`${workspace}/a`] },
    { workspace, paths: [`${workspace}/a`, '/b'] },
    { workspace, paths: [`${workspace}/cafe`, `${workspace}/--json`] },
    { workspace: `${workspace}/w`, runId: '3' },
  ]);
  t.match(await runShell('cordon undo ""'), { status: 125, stderr: /empty string/ });
  t.match(await runShell('cordon undo 3f9c a -- b'), { status: 125, stderr: /at most one run id/ });
  t.strictSame(getRequests('workspace.undo'), []);
});

t.test('history and undo escape paths and descriptions, and undo exits 1 if it skipped a directory', async (t) => {
  const [unsafeText, escapedText] = ['a\x1b[2J\ncordon: forged', String.raw`a\x1b[2J\x0acordon: forged`];
  const changes = { added: [unsafeText], modified: [], deleted: [], omitted: 2 };
  const entry = { runId: '11111111-1', kind: 'job', time: 'T', description: unsafeText, changes, undone: true };
  const { runShell } = await createScriptedShell(t, {
    'workspace.history': () => ({ entries: [entry] }),
    'workspace.undo': () => ({
      runId: '22222222-2',
      undone: entry.runId,
      changes,
      skipped: [unsafeText],
      quarantined: ['/app/.envrc'],
    }),
  });
  const { stdout: table } = await runShell('cordon history');
  t.equal(table.split('\n')[1], `11111111  T     job (undone)  3 paths  ${escapedText}`);
  t.strictSame(await runShell('cordon undo'), {
    status: 1,
    stdout: `recreated  ${escapedText}\nand 2 more\n`,
    stderr: [
      `cordon: skipped ${escapedText}: its content is no longer retained. Rebuild it`,
      'cordon: jobs still see a quarantined change. To remove it: cordon quarantine discard /app/.envrc',
      'cordon: undid 11111111. To undo this: cordon undo 22222222\n',
    ].join('\n'),
  });
});

t.test('doctor exits 125 without a backend, prints the fix, and warns of a build mismatch', async (t) => {
  const backends = [{ name: 'bubblewrap', available: false, cause: 'not installed', fix: 'install it' }];
  const limits = { mechanism: 'watchdog', reason: 'no cgroup' };
  const { runShell } = await createScriptedShell(t, {
    doctor: () => ({ ok: false, node: 'v24', backends, runtimes: [], limits }),
  });
  t.match(await runShell('cordon doctor'), {
    status: 125,
    stdout: /bubblewrap +no +not installed\n +Fix: install it/,
    stderr: /^cordon: .*different build.*\n$/,
  });
});

t.test('on a protocol mismatch, run fails and stop succeeds', async (t) => {
  const { runShell, getRequests } = await createScriptedShell(t, {
    version: () => ({ protocol: 99, daemon: '9.0.0' }),
  });
  t.match(await runShell('cordon run true'), { status: 125, stderr: /protocol 99/ });
  t.match(await runShell('cordon stop'), { status: 0 });
  t.strictSame([getRequests('run').length, getRequests('stop').length], [0, 1]);
});

t.test('secret set stores stdin without one trailing newline', async (t) => {
  const { runShell, getRequests } = await createScriptedShell(t, {
    'secret.list': () => ({ secrets: [{ name: 'KEY', updated: 'date' }] }),
  });
  const { stdout } = await runShell(
    `printf ' a\\nb\\n\\n' | cordon secret set KEY && cordon secret list && cordon secret rm KEY`,
  );
  t.equal(stdout, 'NAME  UPDATED\nKEY   date\n');
  t.strictSame(getRequests('secret.set'), [{ name: 'KEY', value: ' a\nb\n' }]);
  t.strictSame(getRequests('secret.remove'), [{ name: 'KEY' }]);
  t.match(await runShell(`printf '\\xff' | cordon secret set KEY`), { status: 125, stderr: /not UTF-8/ });
});
