import { isatty } from 'node:tty';
import { type Colour, colourText, escapeText, writeOutput } from './output.ts';

const PATCH_COLOURS: Partial<Record<string, Colour>> = { '+': 'green', '-': 'red', '@': 'cyan', d: 'bold' };

function formatPatchLine(line: string): string {
  const colour = PATCH_COLOURS[line.charAt(0)];
  return `${colour ? colourText(colour, line) : line}\n`;
}

/** Writes `patch` to stdout: escaped and coloured on a terminal, otherwise unchanged. */
export function printPatch(patch: string): Promise<void> {
  if (!isatty(1) || patch === '') return writeOutput('stdout', patch);
  // On a terminal, a job's escape sequences could hide lines from the reviewer.
  const lines = escapeText(patch).replace(/\n$/, '').split('\n');
  return writeOutput('stdout', lines.map(formatPatchLine).join(''));
}
