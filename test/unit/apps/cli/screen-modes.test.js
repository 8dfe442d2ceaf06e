import t from 'tap';
import { ScreenModes } from '../../../../src/apps/cli/screen-modes.ts';

function scanAndGetResetSequence(...chunks) {
  const modes = new ScreenModes();
  for (const chunk of chunks) modes.scanOutput(Buffer.from(chunk));
  return modes.getResetSequence();
}

t.test('getResetSequence resets the modes that are still changed, at any chunk boundary', async (t) => {
  const output = 'a\x1b[?1049;1000h\x1b[?25lb\x1b[?1000l';
  for (let splitIndex = 0; splitIndex <= output.length; splitIndex++) {
    t.ok(
      scanAndGetResetSequence(output.slice(0, splitIndex), output.slice(splitIndex)).endsWith(
        '\x1b8\x1b[?1049l\x1b[?25h',
      ),
    );
  }
});

t.test('getResetSequence is empty if the job restored its modes', async (t) => {
  t.equal(scanAndGetResetSequence('plain\n'), '');
  t.equal(scanAndGetResetSequence('\x1b[?1049h\x1b[?25l', 'x', '\x1b[?25h\x1b[?1049l'), '');
});
