import t from 'tap';
import { OutputBuffer, truncateOutput } from '../../../../src/sandbox/stdio/output-buffer.ts';

function createFilledBuffer(text, limitBytes, chunkSize) {
  const buffer = new OutputBuffer(limitBytes);
  const bytes = Buffer.from(text);
  for (let offset = 0; offset < bytes.length; offset += chunkSize)
    buffer.append(bytes.subarray(offset, offset + chunkSize));
  return buffer;
}

t.test('OutputBuffer returns the head, the tail and the truncated byte count for any chunk size', async (t) => {
  const text = Array.from({ length: 5000 }, (_, index) => `${index}é€😀`).join('');
  for (const chunkSize of [1, 7, 999, 2 ** 16]) {
    const output = createFilledBuffer(text, 1001, chunkSize).getTruncated(1001);
    const [head, omittedBytes, tail] = output.toString().split(/\n\[cordon: (\d+) bytes truncated\]\n/);
    t.ok(text.startsWith(head) && text.endsWith(tail) && output.length <= 1001 && output.length > 980);
    t.equal(Buffer.byteLength(head + tail) + Number(omittedBytes), Buffer.byteLength(text));
  }
});

t.test(
  'truncateOutput retains output of exactly the limit, and truncates output that is one byte longer',
  async (t) => {
    const stderr = createFilledBuffer('e'.repeat(40), 100, 3);
    t.equal(truncateOutput(createFilledBuffer('o'.repeat(60), 100, 3), stderr, 100).truncated, false);
    t.has(truncateOutput(createFilledBuffer('o'.repeat(61), 100, 3), stderr, 100), {
      truncated: true,
      stderr: Buffer.from('e'.repeat(40)),
    });
  },
);
