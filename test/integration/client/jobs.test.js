import { randomBytes } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { join } from 'node:path';
import { connect } from 'cordon';
import t from 'tap';
import { createShell, waitUntil } from '../../support/shell.js';

const { env, workspace } = createShell(t);
process.env = env;
const cordon = await connect();
const waitUntilIdle = () => waitUntil(async () => (await cordon.status()).jobs.running === 0);

t.test('standard input may be text, bytes or an iterable, of any size', async (t) => {
  const runCat = async (stdin, encoding) => (await cordon.run({ argv: ['cat'], stdin, encoding })).stdout;
  t.equal(await runCat('één'), 'één');
  t.equal(await runCat('één', 'base64'), Buffer.from('één').toString('base64'));
  t.equal(await runCat(Uint8Array.of(1, 255, 0, 2).subarray(1, 3), 'base64'), '/wA=');
  t.equal(await runCat(['a', Buffer.of(0xc3), Buffer.of(0xa9)]), 'aé');
  t.equal((await cordon.run({ argv: ['wc', '-c'], stdin: 'x'.repeat(40_000_000) })).stdout, '40000000\n');
});

t.test('onStdout receives all of stdout before the result resolves, and the result keeps stderr', async (t) => {
  const [bytes, chunks] = [randomBytes(3_000_000), []];
  const onStdout = async (chunk) => chunks.push(await new Promise((resolve) => setImmediate(resolve, chunk)));
  t.has(await cordon.run({ shell: 'cat; echo é >&2', stdin: bytes, onStdout }), { stdout: '', stderr: 'é\n' });
  t.ok(Buffer.concat(chunks).equals(bytes));
});

t.test('onStdout can call job.write', async (t) => {
  const job = cordon.job({
    shell: 'echo prompt; read status; exit $status',
    stdinOpen: true,
    onStdout: () => job.write('8\n'),
  });
  t.equal((await job.result).exitCode, 8);
  t.equal(await job.write('late'), false);
  await t.resolves(job.signal('SIGTERM'));
});

t.test("run with a pty returns all 20 KB of a fast command's output, in 100 of 100 runs", async (t) => {
  const expected = Array.from({ length: 4300 }, (_, index) => `${index + 1}\r\n`).join('');
  const runSeq = async (isStreamed) => {
    const chunks = [];
    const onStdout = isStreamed ? (chunk) => chunks.push(chunk) : undefined;
    const { stdout } = await cordon.run({ argv: ['seq', '4300'], pty: true, onStdout });
    return stdout + Buffer.concat(chunks).toString();
  };
  let completeCount = 0;
  for (let round = 0; round < 100; round++) if ((await runSeq(round % 2 === 0)) === expected) completeCount++;
  t.equal(completeCount, 100);
});

t.test('resize succeeds during and after the exit of a job', async (t) => {
  const job = cordon.job({ argv: ['true'], pty: true, stdinOpen: true });
  const endPromise = job.result.then(() => true);
  while (!(await Promise.race([endPromise, job.resize(100, 40)])));
  await job.resize(90, 30);
  t.equal((await job.result).exitCode, 0);

  const sandbox = await cordon.open();
  const backgroundProcess = await sandbox.start({ argv: ['true'], pty: true });
  await backgroundProcess.wait();
  await backgroundProcess.resize(90, 30);
  t.equal((await sandbox.run({ argv: ['stty', 'size'], pty: true })).stdout, '24 80\r\n');
});

t.test('an abort cancels the job, even while onStdout is blocked', async (t) => {
  const controller = new AbortController();
  const onStdout = () => new Promise(() => controller.abort());
  t.equal((await cordon.run({ argv: ['yes'], signal: controller.signal, onStdout })).outcome, 'cancelled');
  await t.rejects(cordon.run({ argv: ['true'], signal: controller.signal }), { name: 'AbortError' });
});

t.test('a failing handler or stdin source cancels the job without sending end-of-file', async (t) => {
  await t.rejects(cordon.run({ argv: ['yes'], onStdout: () => Promise.reject(new Error('full')) }), {
    message: 'full',
  });
  const stdin = createReadStream(join(workspace, 'absent'));
  await t.rejects(cordon.run({ shell: 'cat; touch finished', workspace, stdin }), { code: 'ENOENT' });
  await waitUntilIdle();
  t.equal((await cordon.run({ argv: ['ls'], workspace })).stdout, '');
});

t.test("eval runs tool calls concurrently, and rejects a call with its tool's error", async (t) => {
  const secondArgumentResolvers = Promise.withResolvers();
  const tools = {
    addValues: async ({ value }) => value + (await secondArgumentResolvers.promise),
    provideValue: ({ value }) => secondArgumentResolvers.resolve(value),
    throwError: () => Promise.reject(new Error('no such row')),
    returnBigInt: () => 1n,
  };
  const code = `const getMessage = (error) => error.message;
    await Promise.all([tools.addValues({ value: 1 }), tools.provideValue({ value: 2 }), tools.throwError().catch(getMessage), tools.returnBigInt().catch(getMessage)])`;
  t.match((await cordon.eval(code, { tools })).value, [3, null, /no such row/, /BigInt/]);
});

t.test('a sandbox stays open after its client closes, and closes when its handle is disposed', async (t) => {
  const secondClient = await connect();
  const { id, files } = await secondClient.open();
  await files.write('/tmp/note', 'content');
  secondClient.close();
  const sandbox = cordon.sandbox(id);
  t.equal(await sandbox.files.readText('/tmp/note'), 'content');
  await sandbox[Symbol.asyncDispose]();
  await t.rejects(sandbox.run({ argv: ['true'] }), { code: 'NOT_FOUND' });
  await t.resolves(sandbox[Symbol.asyncDispose]());
});

t.test('an interrupted transfer leaves the file unchanged and the client usable', async (t) => {
  const { files } = await cordon.open();
  const bytes = randomBytes(12_000_000);
  await files.write('/tmp/data', bytes);
  function* createFailingSource() {
    yield 'half';
    throw new Error('source failed');
  }
  await t.rejects(files.upload('/tmp/data', createFailingSource()), { message: 'source failed' });
  t.equal((await files.download('/tmp/data').take(1).toArray()).length, 1);
  t.ok(Buffer.concat(await files.download('/tmp/data').toArray()).equals(bytes));
  await t.rejects(files.download('/tmp/absent').toArray(), { code: 'NOT_FOUND' });
});

t.test(
  'an unpaired surrogate in stdin or file content is refused, and a pair split across chunks is not',
  async (t) => {
    const sandbox = await cordon.open();
    const { files } = sandbox;
    const backgroundProcess = await sandbox.start({ argv: ['cat'] });
    const job = cordon.job({ argv: ['cat'], stdinOpen: true });
    await files.write('/tmp/text', ['a\ud83e', '', '\udd14']);
    for (const [source, index] of [
      ['a\ud83e', 1],
      [`${'a'.repeat(2 ** 21)}\ud83e`, 2 ** 21],
      [['a', '🤔\ud83e'], 3],
      [['a\ud83e', 'b'], 1],
      [['a\ud83e', Buffer.of(1), '\udd14'], 1],
    ]) {
      const createRefusal = (name) => ({
        code: 'INVALID_REQUEST',
        message: `"${name}": has the unpaired surrogate U+D83E at index ${index}`,
      });
      await t.rejects(files.write('/tmp/text', source), createRefusal('data'));
      await t.rejects(sandbox.run({ argv: ['cat'], stdin: source, onStdout() {} }), createRefusal('stdin'));
      await t.rejects(backgroundProcess.write(source), createRefusal('stdin'));
      await t.rejects(job.write(source), createRefusal('stdin'));
    }
    t.equal(await files.readText('/tmp/text'), 'a🤔');
    await job.end();
    t.notMatch((await job.result).stdout, '\ufffd');
  },
);

t.test('a slow handler pauses only its own stream, and then receives every byte', async (t) => {
  const [unblockResolvers, totalBytes, input] = [Promise.withResolvers(), 2 ** 26, Buffer.alloc(2 ** 25)];
  let [receivedBytes, stderr] = [0, ''];
  const job = cordon.job({
    shell: `{ head -c ${totalBytes} /dev/zero; echo written >&2; } & wc -c >&2; wait`,
    stdin: input,
    onStdout: (chunk) => unblockResolvers.promise.then(() => (receivedBytes += chunk.length)),
    onStderr: (chunk) => (stderr += chunk),
  });
  await waitUntil(() => stderr);
  for (let index = 0; index < 300; index++) await cordon.status();
  t.equal(stderr, `${input.length}\n`, 'all of stdin was written while stdout was paused');
  unblockResolvers.resolve();
  await job.result;
  t.strictSame([receivedBytes, stderr], [totalBytes, `${input.length}\nwritten\n`]);
});
