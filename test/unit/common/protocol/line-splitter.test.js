import t from 'tap';
import { splitLines } from '../../../../src/common/protocol/line-splitter.ts';

function splitChunks(maxLineBytes, chunks) {
  const events = [];
  const feedChunk = splitLines(maxLineBytes, {
    onLine: (text) => events.push(text),
    onOverflow: (prefix) => events.push({ prefix }),
  });
  for (const chunk of chunks) feedChunk(Buffer.from(chunk));
  return events;
}

t.test('splitLines emits complete lines for any chunk boundary', async (t) => {
  const bytes = Buffer.from('één\n\ntwee €\n');
  for (let splitOffset = 0; splitOffset <= bytes.length; splitOffset++) {
    t.strictSame(splitChunks(99, [bytes.subarray(0, splitOffset), bytes.subarray(splitOffset)]), ['één', '', 'twee €']);
  }
});

t.test('splitLines reports an overlong line once, before its newline, and emits the next line', async (t) => {
  t.strictSame(splitChunks(4, ['abc', 'def']), [{ prefix: 'abcdef' }]);
  t.strictSame(splitChunks(4, ['abc', 'def', 'ghi\nfour\n']), [{ prefix: 'abcdef' }, 'four']);
});
