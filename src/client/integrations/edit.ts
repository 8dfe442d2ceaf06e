import { isUtf8 } from 'node:buffer';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import type { Files } from '../files.ts';
import type { AgentSession } from './agent-session.ts';

interface Replacement {
  readonly oldText: string;
  readonly newText: string;
  readonly all?: boolean | undefined;
}

export const createInvalidRequestError = (message: string): Refusal => new Refusal('INVALID_REQUEST', message);

/** Thrown when `oldText` is empty, absent from the file, or ambiguous. */
export class ReplacementError extends Refusal {
  readonly reason: 'empty' | 'absent' | 'ambiguous';

  constructor(reason: ReplacementError['reason'], message: string) {
    super('INVALID_REQUEST', message);
    this.reason = reason;
  }
}

export async function readUtf8(files: Files, path: string): Promise<string> {
  const bytes = await files.read(path);
  if (!isUtf8(bytes))
    throw createInvalidRequestError(`${quoteText(path)} is not UTF-8 text. Edit it with a shell command.`);
  return bytes.toString();
}

/** Applies `editText` to the UTF-8 file at `path`, without normalizing line endings or a BOM. */
export const rewriteFile = (session: AgentSession, path: string, editText: (text: string) => string): Promise<void> =>
  session.withEditLock(() =>
    session.withSandbox(async ({ files }) => files.write(path, editText(await readUtf8(files, path)))),
  );

/** Returns the number of occurrences replaced. */
export async function replaceText(session: AgentSession, path: string, replacement: Replacement): Promise<number> {
  const { oldText, newText, all: replacesAll } = replacement;
  let matchCount = 0;
  await rewriteFile(session, path, (text) => {
    if (oldText === '' && text !== '') throw new ReplacementError('empty', '`oldText` is empty, but the file is not.');
    // Rendering normalizes CRLF to "\n", so a model's text is converted back for a CRLF file.
    const isCrlf = text.includes('\r\n') && !/(?<!\r)\n/.test(text);
    const convertNewlines = (input: string): string => (isCrlf ? input.replace(/\r?\n/g, '\r\n') : input);
    const segments = oldText === '' ? ['', ''] : text.split(convertNewlines(oldText));
    matchCount = segments.length - 1;
    if (matchCount === 1 || (matchCount > 1 && replacesAll)) return segments.join(convertNewlines(newText));
    const quotedPath = quoteText(path);
    if (matchCount === 0) throw new ReplacementError('absent', `${quotedPath} does not contain the text to replace.`);
    const hint = 'Add context to make it unique, or replace all.';
    throw new ReplacementError('ambiguous', `${quotedPath} contains the text to replace ${matchCount} times. ${hint}`);
  });
  return matchCount;
}
