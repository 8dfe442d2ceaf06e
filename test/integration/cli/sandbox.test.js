import { randomBytes } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { createShell, createSuccessResult } from '../../support/shell.js';

const { runShell, runJson, workspace } = createShell(t);
const readStdout = async (script) => (await runShell(script)).stdout.trim();

t.test('run --staged stages the changes, and prints working diff, apply and discard commands', async (t) => {
  const { status, stderr } = await runShell(`cordon run --staged -c 'echo 1 >applied; echo 2 >discarded; exit 4'`);
  t.equal(status, 4);
  t.match(stderr, /2 changes are staged.*\n +added +applied\n +added +discarded\n/);
  const [diffCommand, applyCommand, discardCommand] = stderr.match(/cordon sandbox .*/g);
  t.equal(await readStdout('ls'), '');
  t.match(await readStdout(`${diffCommand} applied`), /\+\+\+ b\/applied\n@@.*\n\+1$/);
  t.strictSame(
    await runShell(`${applyCommand} applied && ${discardCommand} && ls`),
    createSuccessResult('added  applied\nadded  discarded\napplied\n'),
  );
});

t.test('run --staged --json returns the sandbox id, and run --staged removes a sandbox with no changes', async (t) => {
  const { sandbox, changes } = await runJson('cordon run --staged --json touch new');
  t.strictSame(changes, [{ path: 'new', kind: 'added' }]);
  t.match(await readStdout('cordon sandbox list'), new RegExp(`${sandbox} +closed +staged`));
  await runShell(`cordon sandbox discard ${sandbox}`);
  t.match(await runShell('cordon run --staged true'), { status: 0, stderr: /changed nothing/ });
  t.strictSame(await runJson('cordon sandbox list --json'), { sandboxes: [] });
});

t.test('sandbox run and sandbox eval preserve scratch files and variables until sandbox close', async (t) => {
  const id = await readStdout('cordon sandbox open');
  await runShell(`cordon sandbox run ${id} -c 'echo content >/tmp/note'; cordon sandbox eval ${id} 'let n = 41'`);
  t.strictSame(await runShell(`cordon run --sandbox ${id} cat /tmp/note`), createSuccessResult('content\n'));
  t.strictSame(await runShell(`cordon eval --sandbox ${id} 'n + 1'`), createSuccessResult('42\n'));
  t.strictSame(await runShell(`cordon sandbox eval ${id} --no-repl 'typeof n'`), createSuccessResult('undefined\n'));
  t.strictSame(await runShell(`cordon sandbox close ${id}`), createSuccessResult(''));
  t.has(await runJson(`cordon sandbox run ${id} --json true`), { error: { code: 'NOT_FOUND' } });
});

t.test('sandbox send, logs, resize, kill and wait control a background process', async (t) => {
  const id = await readStdout('cordon sandbox open');
  const trProcess = `${id} ${await readStdout(`cordon sandbox start ${id} -c 'tr a-z A-Z; echo done >&2; exit 5'`)}`;
  t.match(await runShell(`cordon sandbox wait ${trProcess} -t 10ms`), { status: 124, stderr: /still running/ });
  t.strictSame(
    await runShell(`echo abc | cordon sandbox send ${trProcess} --end; cordon sandbox logs -f ${trProcess}`),
    createSuccessResult('ABC\n'),
  );
  t.match(await runShell(`cordon sandbox wait ${trProcess}`), { status: 5 });
  t.strictSame(await runShell(`cordon sandbox logs ${trProcess} --stderr --offset 2`), createSuccessResult('ne\n'));

  const ptyProcess = `${id} ${await readStdout(`cordon sandbox start ${id} --pty -c 'read; stty size'`)}`;
  t.match(
    await readStdout(
      `cordon sandbox resize ${ptyProcess} 99 33; echo | cordon sandbox send ${ptyProcess}; cordon sandbox logs -f ${ptyProcess}`,
    ),
    '33 99',
  );

  const sleepProcess = `${id} ${await readStdout(`cordon sandbox start ${id} sleep 600`)}`;
  t.match(await readStdout(`cordon sandbox ps ${id}`), /exited 5 [^]*running +sleep 600/);
  t.match(await runShell(`cordon sandbox kill ${sleepProcess} -s hup; cordon sandbox wait ${sleepProcess}`), {
    status: 129,
  });
});

t.test('sandbox upload and download preserve content, and a failed download keeps the local file', async (t) => {
  writeFileSync(join(workspace, 'large'), randomBytes(5 * 2 ** 20 + 1), { mode: 0o700 });
  const id = await readStdout('cordon sandbox open');
  const [uploadCommand, downloadCommand, catCommand] = ['upload', 'download', 'cat'].map(
    (name) => `cordon sandbox ${name} ${id}`,
  );
  t.strictSame(
    await runShell(`${uploadCommand} large /tmp/large && ${downloadCommand} /tmp/large copy && cmp large copy`),
    createSuccessResult(''),
  );
  t.strictSame(
    await runShell(`${downloadCommand} copy copy && ${catCommand} copy | cmp large`),
    createSuccessResult(''),
  );
  t.has(await runJson(`cordon sandbox stat ${id} /tmp/large --json`), { type: 'file', size: 5 * 2 ** 20 + 1 });
  t.match(await readStdout(`cordon sandbox ls ${id} /tmp`), /^file +700 +5242881 .* large$/m);
  t.equal(
    await readStdout(
      `echo abcdef | cordon sandbox write ${id} /tmp/large; ${catCommand} /tmp/large --offset 1 --length 2`,
    ),
    'bc',
  );
  t.match(await runShell(`cordon sandbox rm ${id} /tmp/large && ${downloadCommand} /tmp/large copy`), {
    status: 125,
    stderr: '/tmp/large',
  });
  t.strictSame(await runShell('cmp large copy && find . -name ".cordon-*"'), createSuccessResult(''));
});

t.test('sandbox expose forwards a granted port until unexpose, and refuses any other port', async (t) => {
  writeFileSync(join(workspace, 'web.yaml'), 'extends: workspace\nnetwork: { expose: [8000] }\n');
  writeFileSync(join(workspace, 'page'), 'served');
  const id = await readStdout('cordon sandbox open -p web.yaml');
  await runShell(`cordon sandbox start ${id} python3 -m http.server -b 127.0.0.1 8000`);
  await runShell(`cordon sandbox run ${id} -c 'until curl -s 127.0.0.1:8000; do sleep 0.05; done'`);
  const address = await readStdout(`cordon sandbox expose ${id} 8000`);
  t.equal(await readStdout(`curl -s ${address}/page`), 'served');
  t.match(await runShell(`cordon sandbox unexpose ${id} 8000 && curl -s ${address}/page`), { status: 7 });
  t.has(await runJson(`cordon sandbox expose ${id} 8001 --json`), { error: { code: 'FORBIDDEN' } });
});
