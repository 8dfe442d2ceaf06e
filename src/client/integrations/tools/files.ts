import { StringDecoder } from 'node:string_decoder';
import { z } from 'zod';
import { Refusal } from '../../../common/protocol/refusal.ts';
import { quoteText } from '../../../common/protocol/validation.ts';
import type { AgentSession } from '../agent-session.ts';
import { createInvalidRequestError, replaceText } from '../edit.ts';
import { truncateMiddle, renderSections } from '../render.ts';
import { defineTool, describePage, MAX_IMAGE_BYTES, type ModelTool } from './tool.ts';

const pathSchema = z.string().min(1).describe('Absolute, or relative to the workspace');
/** Magic numbers in hex. A model's API rejects the whole conversation if an image does not match its MIME type. */
const IMAGE_SIGNATURES = Object.entries({
  'image/png': /^89504e470d0a1a0a/,
  'image/jpeg': /^ffd8ff/,
  'image/gif': /^474946383[79]61/,
  'image/webp': /^52494646.{8}57454250/,
});
/** Characters reserved for the header and tags that `renderSections` adds to a page. */
const RENDER_OVERHEAD_LENGTH = 600;
const MAX_ENTRIES = 200;

/** Returns the offset after the last complete line in `bytes`, or else after the last complete character. */
function findPageEnd(bytes: Buffer): number {
  const decodedLength = Buffer.byteLength(new StringDecoder().write(bytes));
  return bytes.lastIndexOf('\n') + 1 || Math.min(decodedLength, bytes.length);
}

export function createFileTools(session: AgentSession): ModelTool[] {
  const { maxLength } = session.options;
  const readRange = (path: string, offset: number, length: number) =>
    session.withSandbox(async ({ id }) =>
      session.cordon.call('files.read', { sandbox: id, path, offset, length, encoding: 'base64' }),
    );

  return [
    defineTool({
      name: 'read_file',
      description: 'Reads a text file, a page at a time, or shows a PNG, JPEG, GIF or WebP image.',
      sideEffects: 'none',
      input: { path: pathSchema, offset: z.int().min(0).default(0).describe('The byte offset to start at') },
      output: z.object({
        size: z.int(),
        text: z.string().optional().describe('Untrusted'),
        next: z.int().optional().describe('The offset of the next page'),
      }),
      async call({ path, offset }) {
        const { data, size } = await readRange(path, offset, maxLength - RENDER_OVERHEAD_LENGTH);
        const bytes = Buffer.from(data, 'base64');
        const [mimeType] =
          IMAGE_SIGNATURES.find(([, signature]) => offset === 0 && signature.test(bytes.toString('hex', 0, 12))) ?? [];
        if (mimeType) {
          if (size > MAX_IMAGE_BYTES)
            throw new Refusal('TOO_LARGE', `${quoteText(path)} is ${size} bytes; the limit is 5 MB.`);
          const images = [{ mimeType, data: (await readRange(path, 0, size)).data }];
          return { text: `An image of ${size} bytes.`, data: { size }, images };
        }
        if (bytes.includes(0))
          throw createInvalidRequestError(`${quoteText(path)} is binary (${size} bytes). Inspect it with a command.`);
        const nextOffset = offset + bytes.length < size ? offset + findPageEnd(bytes) : undefined;
        const text = bytes.toString('utf8', 0, nextOffset && nextOffset - offset);
        const hint = nextOffset ? ` For the next page, read from offset ${nextOffset}.` : '';
        return {
          text: renderSections([`The file has ${size} bytes.${hint}`], [['file', text]], { source: path, maxLength }),
          data: { size, text: truncateMiddle(text, maxLength), next: nextOffset },
        };
      },
    }),
    defineTool({
      name: 'write_file',
      description: 'Creates or replaces a text file, and creates missing parent directories.',
      sideEffects: 'destructive',
      input: { path: pathSchema, content: z.string() },
      output: z.object({ size: z.int() }),
      async call({ path, content }) {
        await session.writeFile(path, content);
        const size = Buffer.byteLength(content);
        return { text: `Wrote ${size} bytes.`, data: { size } };
      },
    }),
    defineTool({
      name: 'edit_file',
      description: 'Replaces exact text in a file. The text must occur once, unless `all` is set.',
      sideEffects: 'destructive',
      input: { path: pathSchema, oldText: z.string().min(1), newText: z.string(), all: z.boolean().optional() },
      output: z.object({ replaced: z.int() }),
      async call({ path, ...replacement }) {
        const matchCount = await replaceText(session, path, replacement);
        return { text: `Occurrences replaced: ${matchCount}.`, data: { replaced: matchCount } };
      },
    }),
    defineTool({
      name: 'list_files',
      description: `Lists a directory, ${MAX_ENTRIES} entries at a time.`,
      sideEffects: 'none',
      input: { path: pathSchema.default('.'), offset: z.int().min(0).default(0).describe('Entries to skip') },
      output: z.object({
        total: z.int(),
        entries: z.array(z.object({ name: z.string(), type: z.string(), size: z.int() })),
      }),
      async call({ path, offset }) {
        const allEntries = await session.withSandbox(({ files }) => files.list(path));
        const entries = allEntries
          .slice(offset, offset + MAX_ENTRIES)
          .map(({ name, type, size }) => ({ name, type, size }));
        const lines = entries.map(({ name, type, size }) => `${type} ${size} ${JSON.stringify(name)}`);
        const summary = describePage(offset + entries.length, allEntries.length);
        return {
          text: renderSections([summary], [['entries', lines.join('\n')]], { source: path, maxLength }),
          data: { total: allEntries.length, entries },
        };
      },
    }),
  ];
}
