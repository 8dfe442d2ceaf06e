/**
 * The files of one history entry. `journal.jsonl` and `names` exist while it is recorded, and `changes.jsonl` and
 * `summary.json` afterwards. Each other file is the saved content of one inode. docs/undo.md describes the format.
 */
import { createReadStream } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { z } from 'zod';
import { ignoreError } from '../../common/protocol/refusal.ts';
import type { HistoryEntry } from '../../common/protocol/results.ts';
import type { UserAccount } from '../../os/user-account.ts';
import type { Path } from '../staging/paths.ts';
import type { FileState } from './file-state.ts';

export const FORMAT_VERSION = 1;
const LINES_PER_WRITE = 1000;

/** The run and principal that made an entry's changes. `owner` is the key that owns the principal's sandboxes. */
export type EntryOrigin = Pick<HistoryEntry, 'runId' | 'kind' | 'description' | 'principal' | 'sandbox'> & {
  owner: string;
  policy?: string | undefined;
};

/** The workspace, credentials and guards under which an entry's changes were made. */
export interface RecordingScope {
  readonly workspace: string;
  /** The user for whom a root daemon acts. */
  readonly client: UserAccount | undefined;
  /** The result of `createGuardPolicy`. */
  readonly guards: Record<string, unknown>;
  /** The recording's start time, since the Unix epoch. */
  readonly startTimeMs: number;
  /** The git checkout that contained the workspace at that time. */
  readonly checkout: string | undefined;
}

/** A file with the content of a change's `before`. `wasHardLinked` is true if it was already linked to that file. */
export type ContentSource = Readonly<{ path: Path; state: FileState; wasHardLinked: boolean }>;

/** Every `Path` in an entry is relative to the root directory. A state is undefined if the path is absent. */
export interface PathChange {
  readonly path: Path;
  readonly before?: FileState | undefined;
  readonly after?: FileState | undefined;
  readonly source?: ContentSource | undefined;
  /** True if `before` was the config or a hook of a bare repository, and so was protected. */
  readonly wasInRepository?: boolean;
}

/** `complete` is a directory whose original descendants are all in the journal. */
export type JournalLine = { origin: EntryOrigin } | Omit<PathChange, 'after' | 'source'> | { complete: Path };

const pathsSchema = z.array(z.string());
export const summarySchema = z.object({
  format: z.literal(FORMAT_VERSION),
  ...{ runId: z.string(), description: z.string(), principal: z.string(), owner: z.string(), workspace: z.string() },
  kind: z.enum(['job', 'files', 'apply', 'undo', 'rollback']),
  sandbox: z.string().optional(),
  /** The name of a job's policy. */
  policy: z.string().optional(),
  checkout: z.string().optional(),
  /** True if its run has an earlier entry. */
  isContinuation: z.boolean().optional(),
  time: z.iso.datetime(),
  changes: z.object({ added: pathsSchema, modified: pathsSchema, deleted: pathsSchema, omitted: z.int() }),
  /** The sequence numbers of the entries that this one undid completely. */
  undoes: z.array(z.int()),
  byteCount: z.number(),
  rebuildableByteCount: z.number(),
});
export type EntrySummary = z.output<typeof summarySchema>;
export type EntryLocation = Pick<EntrySummary, 'workspace' | 'checkout'>;

export const getEntryFiles = (
  directory: string,
): Record<'journal' | 'names' | 'changes' | 'summary' | 'unlockRecord', string> => ({
  journal: join(directory, 'journal.jsonl'),
  names: join(directory, 'names'),
  changes: join(directory, 'changes.jsonl'),
  summary: join(directory, 'summary.json'),
  unlockRecord: join(directory, 'unlocked.json'),
});

export const REBUILDABLE_PREFIX = 'rebuildable-';

export const getBlobPath = (directory: string, { inode }: FileState, isRebuildable: boolean): string =>
  join(directory, `${isRebuildable ? REBUILDABLE_PREFIX : 'content-'}${inode}`);

export const formatHeader = (scope: RecordingScope): string =>
  `${JSON.stringify({ format: FORMAT_VERSION, ...scope })}\n`;

export function writeChanges(file: string, scope: RecordingScope, changes: readonly PathChange[]): Promise<void> {
  function* formatChunks(): Generator<string> {
    yield formatHeader(scope);
    for (let index = 0; index < changes.length; index += LINES_PER_WRITE)
      yield changes
        .slice(index, index + LINES_PER_WRITE)
        .map((change) => `${JSON.stringify(change)}\n`)
        .join('');
  }
  return writeFile(file, formatChunks());
}

/** Reads a journal or a list of changes. A journal's truncated lines are skipped: their changes were never made. */
export async function readEntryFile<Line>(file: string): Promise<{ scope: RecordingScope | undefined; lines: Line[] }> {
  const lines: unknown[] = [];
  for await (const text of createInterface({ input: createReadStream(file) })) {
    const line = ignoreError((): unknown => JSON.parse(text));
    if (line) lines.push(line);
    else if (!file.endsWith('journal.jsonl')) throw new Error(`line ${lines.length + 1} of ${file} is corrupt`);
  }
  const header = lines.shift() as (RecordingScope & { format: unknown }) | undefined;
  if (header && header.format !== FORMAT_VERSION)
    throw new Error(`${file} has format ${String(header.format)}, not ${FORMAT_VERSION}`);
  return { scope: header, lines: lines as Line[] };
}
