import t from 'tap';
import { TerminalFilter } from '../../../../src/apps/cli/terminal-filter.ts';

function filterChunks(...chunks) {
  const filter = new TerminalFilter();
  return chunks.map((chunk) => filter.filterChunk(Buffer.from(chunk))).join('');
}

/** Asserts that the filter returns `expected` for `input` split at each byte offset. */
function assertFilteredOutput(t, input, expected) {
  const bytes = Buffer.from(input);
  const outputs = [...bytes.keys()].map((index) => filterChunks(bytes.subarray(0, index), bytes.subarray(index)));
  t.strictSame([...new Set(outputs)], [expected], JSON.stringify(input));
}

t.test('filterChunk passes text, drawing sequences, input modes and fixed queries', async (t) => {
  for (const input of [
    'héllo Ý 日本 😀\r\n\t\b\x07',
    '\x1b[1;38;2;1;2;3m\x1b[4:3m\x1b[m',
    '\x1b[2J\x1b[3;4H\x1b[1;20r\x1bM\x1b7\x1b8\x1b(0q\x1b(B\x1b[2 q',
    '\x1b[?1049;1006h\x1b=\x1b[?2004l\x1b[>4;2m\x1b[>1u',
    '\x1b[6n\x1b[>c\x1b[18t\x1b[?2026$p\x1b]11;?\x07\x1b]10;?\x1b\\',
  ])
    assertFilteredOutput(t, input, input);
});

t.test('filterChunk drops every other sequence', async (t) => {
  for (const sequence of [
    ...['\x1b]52;c;eA==\x07', '\x1b]52;c;?\x1b\\', '\u009d52;c;eA==\u009c', '\x1b\0]52;c;eA==\x07'],
    ...['\x1b]0;title\x07', '\x1bktitle\x1b\\', '\x1b]8;;https://example.com\x1b\\', '\x1b]11;?;red\x07'],
    ...['\x1bP$qtext\x1b\\', '\x1b_G\x07data\x1b\\', '\x1b^text\x1b\\', '\x1bXtext\x18', '\u0090+q41\u009c'],
    '\x1bPtmux;\x1b\x1b]52;c;eA==\x07\x1b\\',
    ...['\x1b[21t', '\u009b21t', '\x1b[8;1;1t', '\x1b[5i', '\x1b[?12345$p', '\x1b[1;1;1;1;1;1*y', '\x1b[?2l'],
    ...['\x05', '\x1bZ', '\x1b%@', '\x1b G', '\x1b[12l', `\x1b[${'1;'.repeat(200)}m`],
  ])
    assertFilteredOutput(t, `a${sequence}b`, 'ab');
});

t.test('filterChunk normalizes C1 controls, mixed modes and interrupted sequences', async (t) => {
  assertFilteredOutput(t, '\u009b31m', '\x1b[31m');
  assertFilteredOutput(t, Buffer.from('\x9d52;c;eA==\x9c.', 'latin1'), '\ufffd52;c;eA==\ufffd.');
  assertFilteredOutput(t, '\x1b[?1046;25;3h', '\x1b[?25h');
  assertFilteredOutput(t, '\x1b[3\n1m', '\n\x1b[31m');
  assertFilteredOutput(t, '\x1b]52;c;\x1b[1mx', '\x1b[1mx');
  assertFilteredOutput(t, '\x1b[😀', '😀');
});

t.test('filterChunk withholds an incomplete sequence, so another stream cannot complete it', async (t) => {
  for (const prefix of ['\x1b', '\x1b[2', '\x1b]52;', Buffer.of(0xc2)]) t.equal(filterChunks(prefix), '');
  t.equal(filterChunks('\x1b]52;', ...Array(64).fill('A'.repeat(65536)), '\x07end'), 'end');
});
