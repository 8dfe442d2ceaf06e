import { randomBytes } from 'node:crypto';
import fs from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { getErrorCode, getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import type { Results } from '../../common/protocol/responses.ts';
import type { QuarantineEntry } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { readFileBounded } from '../../os/fs-dependency-tracker.ts';
import { withParentDirFd } from '../../os/parent-directory-fd.ts';
import { getFileIdentity, isWithin, tryLstat, toNativePath, readLink } from '../../os/paths.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import { parseConfig } from '../../policy/git/config.ts';
import { appendSettings } from './git-config.ts';
import { type FileContent, getContentHash, readHostFile, replaceHostFile, withConfigLock } from './host-file.ts';
import type { AuthoredContent } from './authored-content.ts';

const commonFields = { path: z.string(), rule: z.string(), runId: z.string(), time: z.string() };

/** A file that was moved from the host. If `cleaned`, a copy without its unsafe settings replaced it. */
const movedFileSchema = z.object({ format: z.literal(1), ...commonFields, cleaned: z.boolean() });

/** A job's change that was not applied to the host. A `settings` change is appended to a git config. */
const changeSchema = z.object({
  format: z.literal(2),
  ...commonFields,
  change: z.enum(['write', 'delete', 'settings']),
  /** The change applies only while the host's file has this content, in the directory with this identity. */
  baseHash: z.string(),
  directoryIdentity: z.string(),
  mode: z.int(),
  mtimeMs: z.number(),
});

const recordSchema = z.discriminatedUnion('format', [movedFileSchema, changeSchema]);

type ChangeRecord = z.output<typeof changeSchema> & { readonly entry: string };

export interface QuarantinedChange extends Pick<ChangeRecord, 'path' | 'rule' | 'runId' | 'change' | 'baseHash'> {
  readonly file: FileContent;
}

const ENTRY_NAME = /^[\da-f]{12}$/;
const MAX_ENTRY_BYTES = 16 * 2 ** 20;
const MAX_ENTRIES_PER_ROOT = 1000;
const MAX_BYTES_PER_ROOT = 64 * 2 ** 20;

const createEntryName = (): string => randomBytes(6).toString('hex');

function getDirectoryIdentity(path: string): string {
  const stats = tryLstat(dirname(path));
  return stats ? getFileIdentity(stats) : '';
}

/** Renames a file or a symlink. Across file systems, copies it and removes `source`. */
function moveFile(source: string, destination: string): void {
  try {
    fs.renameSync(toNativePath(source), toNativePath(destination));
  } catch (error) {
    const stats = tryLstat(source);
    const content = readFileBounded(source, MAX_ENTRY_BYTES);
    if (getErrorCode(error) !== 'EXDEV' || !stats || !(content ?? stats.isSymbolicLink())) throw error;
    if (content)
      fs.writeFileSync(toNativePath(destination), content, { flag: 'wx', mode: stats.mode & 0o777, flush: true });
    else fs.symlinkSync(toNativePath(readLink(source)), toNativePath(destination));
    if (process.getuid?.() === 0) fs.lchownSync(toNativePath(destination), stats.uid, stats.gid);
    fs.unlinkSync(toNativePath(source));
  }
}

/** Stores jobs' changes to protected files until the user restores or discards them. */
export class Quarantine {
  readonly directory: string;
  readonly #authoredContent: AuthoredContent;
  /** The size of every quarantined entry, including those superseded on the host. Populated together with `#changeIndex`. */
  readonly #sizes = new Map<string, { path: string; byteCount: number }>();
  #changeIndex: Map<string, ChangeRecord> | undefined;

  constructor(directory: string, authoredContent: AuthoredContent) {
    this.directory = directory;
    this.#authoredContent = authoredContent;
  }

  /** The newest quarantined change of each path. */
  get #changes(): Map<string, ChangeRecord> {
    return (this.#changeIndex ??= new Map(
      this.list().entries.flatMap(({ entry, file }) => {
        const record = this.#readRecord(entry);
        if (record.format !== 2) return [];
        this.#sizes.set(entry, { path: record.path, byteCount: tryLstat(file)?.size ?? 0 });
        return [[record.path, { ...record, entry }] as const];
      }),
    ));
  }

  /** Whether an entry of `byteCount` bytes fits the limits for `root`, not counting `replacedEntry`. */
  hasCapacity(root: string, byteCount: number, replacedEntry?: string): boolean {
    const sizes = this.#changes.size === 0 && this.#sizes.size === 0 ? [] : [...this.#sizes];
    const byteCounts = sizes.flatMap(([entry, size]) =>
      entry !== replacedEntry && isWithin(size.path, root) ? size.byteCount : [],
    );
    const totalBytes = byteCounts.reduce((sum, size) => sum + size, byteCount);
    return byteCount <= MAX_ENTRY_BYTES && byteCounts.length < MAX_ENTRIES_PER_ROOT && totalBytes <= MAX_BYTES_PER_ROOT;
  }

  get quarantinedPaths(): Iterable<string> {
    return this.#changes.keys();
  }

  /** Returns the changes that jobs see, and that one of `runIds` made. */
  listChanges(runIds: ReadonlySet<string>): ChangeRecord[] {
    return [...this.#changes.values()].filter(({ runId }) => runIds.has(runId));
  }

  /** Returns the quarantined change for `path`, unless the host's file has changed since it was quarantined. */
  findChange(path: string, hostHash: string): (QuarantinedChange & { entry: string }) | undefined {
    const record = this.#changes.get(path);
    if (record?.directoryIdentity !== getDirectoryIdentity(path)) return undefined;
    const content = readFileBounded(join(this.directory, record.entry), MAX_ENTRY_BYTES);
    if (!content || (record.change !== 'settings' && record.baseHash !== hostHash)) return undefined;
    return { ...record, file: { content, mode: record.mode, mtimeMs: record.mtimeMs } };
  }

  /** Stores a change, replacing one with the same `baseHash`. Throws if it would exceed the limits for `root`. */
  addChange({ file: { content, mode, mtimeMs }, ...change }: QuarantinedChange, root: string): string {
    const oldChange = this.findChange(change.path, change.baseHash);
    if (!this.hasCapacity(root, content.length, oldChange?.entry))
      throw new Error(
        `the quarantine's limit is ${MAX_ENTRIES_PER_ROOT} files or 64 MB per workspace, and 16 MB per file`,
      );
    // Different content gets a new entry name, since the user may have reviewed the previous entry.
    const isUnchanged =
      oldChange?.change === change.change && oldChange.file.mode === mode && oldChange.file.content.equals(content);
    const entry = isUnchanged ? oldChange.entry : createEntryName();
    const directoryIdentity = getDirectoryIdentity(change.path);
    const record = { format: 2, ...change, time: new Date().toISOString(), directoryIdentity, mode, mtimeMs } as const;
    const entryPath = join(this.directory, entry);
    writeStateFile(`${entryPath}.json`, record);
    fs.writeFileSync(`${entryPath}.new`, content, { mode: 0o600, flush: true });
    fs.renameSync(`${entryPath}.new`, entryPath);
    if (oldChange && !isUnchanged) this.#removeEntry(oldChange.entry, change.path);
    this.#changes.set(change.path, { ...record, entry });
    this.#sizes.set(entry, { path: change.path, byteCount: content.length });
    return entry;
  }

  /** Updates the paths of the changes that were beneath `source`, if that directory is now at `destination`. */
  followRename(source: string, destination: string): void {
    for (const { entry, ...record } of [...this.#changes.values()].filter(({ path }) => isWithin(path, source))) {
      const movedRecord = { ...record, path: destination + record.path.slice(source.length) };
      if (getDirectoryIdentity(movedRecord.path) !== record.directoryIdentity) continue;
      writeStateFile(join(this.directory, `${entry}.json`), movedRecord);
      this.#sizes.set(entry, { byteCount: 0, ...this.#sizes.get(entry), path: movedRecord.path });
      this.#changes.delete(record.path);
      this.#changes.set(movedRecord.path, { ...movedRecord, entry });
    }
  }

  /** Moves the host file at `path` into the quarantine. Returns the entry name. */
  moveHostFile(path: string, reason: { rule: string; runId: string }): string {
    const entry = createEntryName();
    const entryPath = join(this.directory, entry);
    const record = { format: 1, path, ...reason, time: new Date().toISOString(), cleaned: false };
    writeStateFile(`${entryPath}.json`, record);
    withParentDirFd(path, (file) => moveFile(file, entryPath));
    return entry;
  }

  list(): Results['quarantine.list'] {
    const names = fs.existsSync(this.directory) ? fs.readdirSync(this.directory) : [];
    const entries: QuarantineEntry[] = [];
    const corruptEntries = [];
    for (const entry of names.filter((name) => ENTRY_NAME.test(name))) {
      try {
        const record = this.#readRecord(entry);
        const { path, rule, runId, time } = record;
        const change = record.format === 2 ? record.change : 'write';
        entries.push({ entry, path, rule, runId, time, change, file: join(this.directory, entry) });
      } catch (error) {
        corruptEntries.push({ entry, message: getErrorMessage(error) });
      }
    }
    entries.sort((a, b) => a.time.localeCompare(b.time));
    return { entries, ...(corruptEntries.length > 0 && { damaged: corruptEntries }) };
  }

  /** Applies `entry` to the host and returns its path. A file that it replaces becomes a new entry. */
  restore(entry: string): string {
    const record = this.#requireRecord(entry);
    const { path, runId } = record;
    const entryPath = join(this.directory, entry);
    try {
      const host = readHostFile(path);
      if (record.format === 2 && record.change === 'settings') {
        this.#restoreSettings(path, entryPath);
      } else {
        const isReplaceable = record.format === 2 ? record.baseHash === getContentHash(host) : record.cleaned;
        if (host && !isReplaceable) throw new Error('a different file exists at that path. Move it away first');
        if (host) this.moveHostFile(path, { rule: `replaced by restoring ${entry}`, runId });
        if (record.format === 1) withParentDirFd(path, (file) => moveFile(entryPath, file), { create: true });
        else if (record.change === 'write') this.#restoreFile(record, entryPath);
      }
    } catch (error) {
      throw new Refusal('FORBIDDEN', `${quoteText(path)} was not restored: ${getErrorMessage(error)}.`);
    }
    this.#removeEntry(entry, path);
    return path;
  }

  /** Returns the entry's path. */
  discard(entry: string): string {
    const { path } = this.#requireRecord(entry);
    this.#removeEntry(entry, path);
    return path;
  }

  #restoreFile({ path, mode, mtimeMs }: z.output<typeof changeSchema>, entryPath: string): void {
    const content = readFileBounded(entryPath, MAX_ENTRY_BYTES);
    if (!tryLstat(dirname(path)))
      withParentDirFd(dirname(path), (directory) => fs.mkdirSync(toNativePath(directory)), { create: true });
    else withParentDirFd(path, () => undefined);
    if (!content || !replaceHostFile(path, '', { content, mode, mtimeMs }))
      throw new Error('a file exists at that path');
    this.#authoredContent.addPath(path, content);
  }

  #restoreSettings(path: string, entryPath: string): void {
    const { settings } = parseConfig(readFileBounded(entryPath, MAX_ENTRY_BYTES)?.toString() ?? '');
    withConfigLock(path, () => {
      const host = readHostFile(path);
      const content = Buffer.from(appendSettings(host?.file?.content.toString() ?? '', settings));
      if (
        !replaceHostFile(path, getContentHash(host), { content, mode: host?.file?.mode ?? 0o644, mtimeMs: Date.now() })
      )
        throw new Error('the config was modified concurrently');
    });
  }

  #removeEntry(entry: string, path: string): void {
    if (this.#changes.get(path)?.entry === entry) this.#changes.delete(path);
    this.#sizes.delete(entry);
    for (const name of [entry, `${entry}.json`]) fs.rmSync(join(this.directory, name), { force: true });
  }

  #requireRecord(entry: string): z.output<typeof recordSchema> {
    if (ENTRY_NAME.test(entry) && tryLstat(join(this.directory, entry))) return this.#readRecord(entry);
    throw new Refusal('NOT_FOUND', `No quarantine entry is named ${quoteText(entry)}. See \`cordon quarantine list\`.`);
  }

  #readRecord(entry: string): z.output<typeof recordSchema> {
    const entryPath = join(this.directory, entry);
    try {
      const record = readStateFile(recordSchema, `${entryPath}.json`);
      if (!record) throw new Error(`${entryPath}.json is missing`);
      return record;
    } catch (error) {
      const recoveryHint = `The quarantined file is ${entryPath}: review it, then move it back or delete it.`;
      throw new Error(`${getErrorMessage(error)}. ${recoveryHint}`, { cause: error });
    }
  }
}
