import { fstatSync, writeFileSync } from 'node:fs';
import { isatty } from 'node:tty';
import { styleText } from 'node:util';
import { escapeCodeUnit, escapeControlCharacters } from '../../common/escape.ts';
import type { StreamName } from '../../common/protocol/results.ts';
import { TerminalFilter } from './terminal-filter.ts';

export type Colour = 'red' | 'green' | 'yellow' | 'cyan' | 'bold';
export type JsonFlag = { json?: boolean };

const STREAM_FDS = { stdout: 1, stderr: 2 };

/** Resolves when all of `data` has been written to the descriptor. */
export async function writeOutput(streamName: StreamName, data: string | Uint8Array): Promise<void> {
  // For a regular file, Node's stream treats a short write, as on a full disk, as complete.
  if (fstatSync(STREAM_FDS[streamName]).isFile()) {
    writeFileSync(STREAM_FDS[streamName], data);
    return;
  }
  const stream = process[streamName];
  if (stream.listenerCount('error') === 0) stream.on('error', () => undefined);
  return new Promise((resolve, reject) => stream.write(data, (error) => (error ? reject(error) : resolve())));
}

/** Returns a stateful filter for job output, or the identity function if `streamName` is not a terminal. */
export function createOutputFilter(streamName: StreamName): (chunk: Buffer) => Buffer {
  if (!isatty(STREAM_FDS[streamName])) return (chunk) => chunk;
  const filter = new TerminalFilter();
  return (chunk) => Buffer.from(filter.filterChunk(chunk));
}

function escapeCharacter(character: string): string {
  const code = character.charCodeAt(0);
  return code < 0x100 ? `\\x${code.toString(16).padStart(2, '0')}` : escapeCodeUnit(character);
}

/** Escapes the characters with which a job's text could control the terminal, reorder text or forge a line. */
export const escapeLine = (text: string): string =>
  text.replace(/[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu, escapeCharacter);

/** Like `escapeLine`, but preserves newlines and tabs. */
export const escapeText = (text: string): string => text.replace(/[^\n\t]+/g, escapeLine);

export function colourText(colour: Colour, text: string, streamName: StreamName = 'stdout'): string {
  const hasColour = isatty(STREAM_FDS[streamName]) && process[streamName].hasColors();
  return hasColour ? styleText(colour, text, { validateStream: false }) : text;
}

export const printLines = (lines: string[]): Promise<void> =>
  writeOutput('stdout', lines.map((line) => `${line}\n`).join(''));

/** Also escapes the control characters that JSON.stringify leaves unescaped, which a terminal would interpret. */
export const toJson = (value: unknown, indent?: number): string =>
  escapeControlCharacters(JSON.stringify(value, null, indent), '\n');

export const printJson = (value: unknown): Promise<void> => printLines([toJson(value, isatty(1) ? 2 : undefined)]);

/** Prints a command's `result`: as JSON with `--json`, otherwise as the lines that `format` returns. */
export const printResult = <T>(flags: JsonFlag, result: T, format?: (result: T) => string[]): Promise<void> =>
  flags.json ? printJson(result) : printLines(format?.(result) ?? []);

/** Replaces an empty list with `placeholder` if stdout is a terminal. */
export const withPlaceholder = (lines: string[], placeholder: string): string[] =>
  lines.length === 0 && isatty(1) ? [placeholder] : lines;

/** Prints `message` to stderr with the "cordon:" prefix. A write error is ignored, since it cannot be reported. */
export async function printMessage(message: string, colour: Colour = 'yellow'): Promise<void> {
  const text = `${colourText(colour, 'cordon:', 'stderr')} ${escapeText(message).replaceAll('\n', '\n  ')}\n`;
  await writeOutput('stderr', text).catch(() => undefined);
}

/** Formats `rows` as aligned columns, escaping every cell. Returns no lines, not even `headerRow`, if `rows` is empty. */
export function formatTable(rows: (string | number)[][], headerRow?: string[]): string[] {
  if (rows.length === 0) return [];
  const cells = [...(headerRow ? [headerRow] : []), ...rows].map((row) => row.map((cell) => escapeLine(String(cell))));
  const widths: number[] = [];
  for (const row of cells) row.forEach((cell, column) => (widths[column] = Math.max(cell.length, widths[column] ?? 0)));
  return cells.map((row, rowIndex) => {
    const paddedCells = row.map((cell, column) => (column < row.length - 1 ? cell.padEnd(widths[column] ?? 0) : cell));
    const line = paddedCells.join('  ');
    return headerRow && rowIndex === 0 ? colourText('bold', line) : line;
  });
}
