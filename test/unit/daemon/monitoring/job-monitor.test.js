import t from 'tap';
import { RecordRedaction } from '../../../../src/audit/record-redaction.ts';
import { Redaction } from '../../../../src/common/redaction/redactor.ts';
import { JobMonitor } from '../../../../src/daemon/monitoring/job-monitor.ts';
import { OutputFeed } from '../../../../src/daemon/monitoring/output-feed.ts';
import { waitUntil } from '../../../support/daemon.js';

const redaction = Redaction.createWithLabels([{ name: 'NOTE', value: 'first canary\nsecond canary' }]);
const redactText = (text) => new RecordRedaction([/card \d+ \d+/g]).redactText(text, redaction);
const createFeed = (startPosition = { bytes: 0, isMidLine: false }) =>
  new OutputFeed(redaction.createStream(), redactText, startPosition);
const PRIVATE_KEY = `-----BEGIN PRIVATE KEY-----\n${'canary\n'.repeat(40)}-----END PRIVATE KEY-----`;

function feedChunks(feed, chunks) {
  const outputs = chunks.map((chunk, index) => {
    feed.append(Buffer.from(chunk));
    return feed.takeText(index === chunks.length - 1);
  });
  return {
    data: outputs.map(({ data }) => data).join(''),
    skipped: outputs.reduce((sum, { skipped }) => sum + skipped, 0),
  };
}

t.test('OutputFeed redacts identically for every chunk boundary', async (t) => {
  const text = `é one ghp_${'a'.repeat(30)}\ncard 12 34\n${PRIVATE_KEY}\nfirst canary\nsecond canary\nlast ☃`;
  const bytes = Buffer.from(text);
  const outputs = Array.from(
    bytes,
    (_, boundary) => feedChunks(createFeed(), [bytes.subarray(0, boundary), bytes.subarray(boundary)]).data,
  );
  t.same([...new Set(outputs)], ['é one [redacted]\n[redacted]\n[redacted]\n[redacted:NOTE]\nlast ☃']);
});

t.test('OutputFeed returns no part of a key that a gap splits, and counts the skipped bytes', async (t) => {
  for (const tailLength of [48 * 1024 - 100, 64 * 1024 - 100]) {
    const text = `${'x\n'.repeat(50_000)}${PRIVATE_KEY}\n${'y\n'.repeat(tailLength / 2)}`;
    const { data, skipped } = feedChunks(createFeed(), [text]);
    t.notMatch(data, /canary/);
    t.ok(data.endsWith('y\n') && Math.abs(data.length + skipped - text.length) < PRIVATE_KEY.length);
  }
});

t.test('OutputFeed keeps the last bytes when its buffer overflows, for any chunk size', async (t) => {
  const text = Array.from({ length: 40_000 }, (_, index) => `${index}\n`).join('');
  for (const chunkBytes of [1000, 2 ** 16, 100_000]) {
    const feed = createFeed();
    for (let offset = 0; offset < text.length; offset += chunkBytes)
      feed.append(Buffer.from(text.slice(offset, offset + chunkBytes)));
    const { data, skipped } = feed.takeText(true);
    t.ok(data.length > 47 * 1024 && data === text.slice(skipped), `chunks of ${chunkBytes} bytes`);
  }
});

t.test('OutputFeed omits the rest of a line that began before the first watcher', async (t) => {
  t.same(feedChunks(createFeed({ bytes: 6, isMidLine: true }), ['can', 'ary\nnext\n']), {
    data: 'next\n',
    skipped: 13,
  });
  t.same(feedChunks(createFeed({ bytes: 6, isMidLine: false }), ['next\n']), { data: 'next\n', skipped: 6 });
});

function addJob(monitor, runId, onRedact = () => undefined) {
  const redactWithSpy = (text) => onRedact() ?? text;
  const createStreamRedactor = () => redaction.createStream();
  return monitor.addJob({
    job: { runId },
    request: { argv: ['echo', "it's"] },
    redact: redactWithSpy,
    createStreamRedactor,
  });
}

t.test('JobMonitor buffers and redacts nothing without a watcher', async (t) => {
  let callCount = 0;
  const job = addJob(new JobMonitor(), 'one', () => void callCount++);
  job.markStarted();
  job.appendOutput('stdout', Buffer.from('text\n'));
  job.markEnded({ outcome: 'exited', denials: [] });
  t.same({ callCount, bufferedBytes: job.bufferedBytes }, { callCount: 0, bufferedBytes: 0 });
});

t.test('JobMonitor queues nothing for a blocked watcher, then sends a complete update', async (t) => {
  const monitor = new JobMonitor();
  const [blockedUpdates, unblockedUpdates, drainResolvers] = [[], [], Promise.withResolvers()];
  const createWatcher = (updates, backpressure) => ({
    canWatchJobs: true,
    listApprovals: () => [],
    sendUpdate: (update) => (updates.push(update) === 1 ? backpressure : undefined),
  });
  const subscriptions = [
    monitor.addWatcher(createWatcher(blockedUpdates, drainResolvers.promise)),
    monitor.addWatcher(createWatcher(unblockedUpdates)),
  ];
  t.teardown(() => subscriptions.forEach((subscription) => subscription[Symbol.dispose]()));
  const job = addJob(monitor, 'one');
  for (let index = 0; index < 200; index++) job.appendOutput('stdout', Buffer.alloc(2 ** 16, 'line\n'));
  t.equal(job.bufferedBytes, 2 ** 16);
  await waitUntil(() => unblockedUpdates.some(({ output }) => output.length > 0));
  t.equal(blockedUpdates.length, 1);
  drainResolvers.resolve();
  await waitUntil(() => blockedUpdates.length > 1);
  t.match(blockedUpdates[1], { complete: true, jobs: [{ runId: 'one', command: "echo 'it'\\''s'" }] });
});
