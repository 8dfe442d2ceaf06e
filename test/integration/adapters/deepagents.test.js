import { spawnSync } from 'node:child_process';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { cordonBackend } from 'cordon/deepagents';
import { testCordon } from 'cordon/testing';
import { createDeepAgent, LangSmithSandbox } from 'deepagents';
import t from 'tap';
import { createLangchainModel } from './models.js';
import { assertTaskResults, assertFailsClosed, TASK_FILES, DENIED_COMMAND, RUN_COMMAND, SUM_SCRIPT } from './task.js';

const cordon = await testCordon(t, { files: { ...TASK_FILES, 'src/a.txt': 'alpha\nbeta\n' } });
const backend = await cordonBackend(cordon.options);
const toWorkspacePath = (path) => join(cordon.workspace, path);

t.test('cordonBackend under createDeepAgent writes and runs a file, and returns a denial and a refusal', async (t) => {
  const model = await createLangchainModel([
    ['write_file', { file_path: toWorkspacePath('sum.sh'), content: SUM_SCRIPT }],
    ['execute', { command: RUN_COMMAND }],
    ['execute', { command: DENIED_COMMAND }],
    ['read_file', { file_path: toWorkspacePath('.env') }],
    ['read_file', { file_path: 'src/a.txt' }],
  ]);
  const { messages } = await createDeepAgent({ model, backend, middleware: [backend.middleware] }).invoke(
    { messages: 'Add' },
    { recursionLimit: 100 },
  );
  const toolMessages = model.calls.at(-1).messages.filter(({ type }) => type === 'tool');
  const [, runText, deniedText, refusalText, fileText] = toolMessages.map(({ text }) => text);
  t.equal(messages.at(-1).text, 'done');
  assertTaskResults(t, cordon.workspace, runText, deniedText);
  t.match(refusalText, /FORBIDDEN[^]*Cannot read .*\.env/);
  t.match(fileText, /alpha\n.*beta/);
});

t.test("cordonBackend's file operations act on the workspace, and report the reason for a refusal", async (t) => {
  const file = toWorkspacePath('src/a.txt');
  t.match(await backend.edit(file, 'beta', '$& gamma'), { occurrences: 1 });
  t.strictSame((await backend.grep('gamma')).matches, [{ path: file, line: 2, text: '$& gamma' }]);
  t.strictSame((await backend.grep('canary')).matches, []);
  t.strictSame(
    (await backend.glob('**/*.txt', '/')).files.map(({ path }) => path),
    [file],
  );
  t.match(
    (await backend.ls('/')).files.find(({ is_dir }) => is_dir),
    { path: toWorkspacePath('src/') },
  );
  t.match((await backend.write('.envrc', 'x')).error, /Cannot write .*\.envrc/);
  t.match((await backend.write('text.txt', 'a\ud83e')).error, /unpaired surrogate U\+D83E at index 1/);
  t.match((await backend.readRaw('.env')).error, /Cannot read/);
  const uploadResults = await backend.uploadFiles([
    ['.envrc', Buffer.of(1)],
    ['bytes', Buffer.of(0, 255)],
  ]);
  t.strictSame(
    uploadResults.map(({ error }) => error),
    ['permission_denied', null],
  );
  t.match(await backend.downloadFiles(['bytes', 'absent']), [
    { content: Buffer.of(0, 255) },
    { error: 'file_not_found' },
  ]);
  t.match(await backend.delete('src'), { path: 'src' });
  t.match((await backend.read(file)).error, /not found/);
});

t.test("execute output and file errors equal those of deepagents' LangSmithSandbox", async (t) => {
  const referenceBackend = new LangSmithSandbox({
    sandbox: {
      async run(command) {
        const { stdout, stderr, status } = spawnSync('bash', ['-c', command], { encoding: 'utf8' });
        return { stdout, stderr, exit_code: status };
      },
      read: (path) => readFile(path),
    },
  });
  await backend.execute(
    `mkdir compared; printf "x\\nx 2>/dev/null 'y'\\n" >compared/file; printf 'x\\0' >compared/binary`,
  );
  const [directory, file, absentPath] = ['compared', 'compared/file', 'absent'].map(toWorkspacePath);
  for (const [method, ...args] of [
    ...['true', 'echo out', 'echo err >&2', 'echo out; echo err >&2; exit 3'].map((command) => ['execute', command]),
    ...['read', 'readRaw', 'ls', 'delete'].map((name) => [name, absentPath]),
    ...[file, directory].flatMap((path) => [
      ['read', path],
      ['ls', path],
    ]),
    ...['', 'x', 'z'].map((oldText) => ['edit', file, oldText, 'new']),
    ['edit', absentPath, 'x', 'new'],
    ...[directory, absentPath].flatMap((path) => [
      ['grep', 'x', path],
      ['glob', '*', path],
    ]),
    ['grep', "x 2>/dev/null 'y'", directory, 'f*'],
  ])
    t.strictSame(
      await backend[method](...args),
      await referenceBackend[method](...args),
      `${method} ${args.join(' ')}`,
    );
});

t.test('an operation above limits.output or on an unreadable directory is not reported as complete', async (t) => {
  await using limitedBackend = await cordonBackend({ ...cordon.options, limits: { output: '4KB' } });
  await backend.execute(
    'mkdir many; cd many; seq -f "match %g end" 400 >lines; touch $(seq 400); mkdir -m 0 ../inaccessible',
  );
  const { matches, truncated } = await limitedBackend.grep('match', toWorkspacePath('many'));
  t.equal(truncated, true);
  t.ok(matches.length > 0 && matches.every(({ line, text }) => text === `match ${line} end`));
  t.equal((await limitedBackend.glob('*', toWorkspacePath('many'))).truncated, true);
  t.match((await limitedBackend.ls(toWorkspacePath('many'))).error, /limits\.output/);
  t.match((await limitedBackend.read(toWorkspacePath('many/lines'))).error, /limits\.output/);
  t.equal((await backend.grep('match', toWorkspacePath('inaccessible'))).truncated, true);
  t.match((await backend.ls(toWorkspacePath('inaccessible'))).error, /Permission denied/);
  await backend.execute('rmdir inaccessible');
});

t.test('grep and execute report a timeout as an error', async (t) => {
  await using limitedBackend = await cordonBackend({ ...cordon.options, limits: { wallTime: '300ms' } });
  await backend.execute('mkfifo fifo');
  t.match((await limitedBackend.grep('x', toWorkspacePath('fifo'))).error, /timed out/);
  t.match(await limitedBackend.execute('sleep 600'), {
    output: /^Error: Command timed out after [\d.]+ seconds\.$/,
    exitCode: 124,
  });
  await backend.execute('rm fifo');
});

t.test('downloadFiles refuses a file over 16 MB', async (t) => {
  await backend.execute('truncate -s 17M AGENTS.md');
  t.match(await backend.downloadFiles(['AGENTS.md']), [{ content: null, error: /TOO_LARGE.*16 MB/s }]);
});

t.test('a file written to /large_tool_results can be read back', async (t) => {
  t.notOk((await backend.write('/large_tool_results/call.txt', 'content')).error);
  t.match((await backend.read('/large_tool_results/call.txt')).content, 'content');
});

t.test('cordonBackend throws and runs nothing when the daemon is unreachable', async (t) => {
  await backend.close();
  await assertFailsClosed(t, cordon, cordonBackend, (adapter, command) => adapter.execute(command));
});
