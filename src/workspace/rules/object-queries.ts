import { closeSync, fstatSync, openSync, type Stats } from 'node:fs';
import { basename, dirname, join, relative } from 'node:path';
import { LRUCache } from 'lru-cache';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { createMemfd, O_PATH } from '../../os/ffi/descriptors.ts';
import { getFileIdentity, tryLstat } from '../../os/paths.ts';
import { listGitDirectory, readRange } from '../git/files.ts';
import { getLooseObjectPath, MAX_OBJECT_BYTES, parseLooseObject } from '../git/object-store.ts';
import { MAX_REDACTED_PACK_BYTES, type Redaction } from '../git/redacted-packs.ts';
import { createDenial, CREDENTIAL_RULE, HIDDEN_OBJECT_OUTCOME, type HideGuard } from './guard.ts';
import type { HiddenObjects } from './hidden-objects.ts';
import type { PathInspector } from './path-inspector.ts';
import {
  createErrorVerdict,
  createFileVerdict,
  type Query,
  type Reporter,
  VERDICT_ALLOW,
  type Verdict,
} from './query.ts';

const MAX_WRITTEN_FILE_COUNT = 64;
const LOOSE_PATH_PATTERN = /^[\da-f]{2}\/(?:[\da-f]{38}|[\da-f]{62})$/;
/** The files of one pack, which all differ for a job if it gets a redacted copy. */
const PACK_FILE = /^pack\/([^./][^/]*)\.(pack|idx|rev|bitmap|mtimes|keep)$/;
const MULTI_PACK_INDEX = /^pack\/multi-pack-index/;
/** The files that contain no object. */
const METADATA_FILE =
  /^(?:pack\/[^/]+\.promisor|[^/]+\.lock|info\/(?:.*\/)?(?!.*\.pack$|tmp_|\.tmp-|[\da-f]{38,}$)[^/]+)$/;

type GuardedRedaction = Redaction & { readonly guard: HideGuard };

async function findRedaction(
  inspector: PathInspector,
  objects: HiddenObjects,
  packPath: string,
): Promise<GuardedRedaction | 'unsearched' | undefined> {
  const findRecord = () => {
    const stats = tryLstat(packPath);
    return stats && objects.inventory.getPack(basename(packPath), stats);
  };
  if (!findRecord()) await objects.classifyNewObjects();
  const record = findRecord();
  if (!record) return 'unsearched';
  const guards = await objects.findGuards(record.ids);
  const [guard] = guards.values();
  if (!guard) return undefined;
  inspector.refresh(packPath);
  const isStaged = (id: string): boolean =>
    inspector.rules.getGuards(getLooseObjectPath(objects.commonDirectory, id), false).hide !== undefined;
  const { unreadableIds = [], omittedIds = [] } = Object.groupBy(guards.keys(), (id) =>
    isStaged(id) ? 'unreadableIds' : 'omittedIds',
  );
  return {
    packPath,
    indexHash: record.indexHash,
    omittedIds,
    unreadableIds,
    guard: guards.get(unreadableIds[0] ?? '') ?? guard,
  };
}

/** Returns the guard that hides the host's file at `path` in a git object directory. */
export async function findObjectGuard(
  inspector: PathInspector,
  path: string,
  stats: Stats,
  getRedaction = findRedaction,
): Promise<HideGuard | undefined> {
  const objects = inspector.getHiddenObjects(path);
  if (!objects || path.endsWith('.keep') || inspector.isJobObjectFile(stats)) return undefined;
  const objectDirectory = join(objects.commonDirectory, 'objects');
  const relativePath = relative(objectDirectory, path);
  if (LOOSE_PATH_PATTERN.test(relativePath)) {
    const id = relativePath.replace('/', '');
    if (!objects.inventory.isKnownLooseId(id)) await objects.classifyNewObjects();
    const recordedId = objects.inventory.findRecordedId(basename(path));
    if (recordedId !== undefined) return (await objects.findGuards([recordedId])).get(recordedId);
    if (objects.inventory.isKnownLooseId(id)) return undefined;
  }
  const unknownGuard = { mode: 'always', rule: CREDENTIAL_RULE, path } as const;
  const [, packName] = PACK_FILE.exec(relativePath) ?? [];
  const packNames = MULTI_PACK_INDEX.test(relativePath)
    ? listGitDirectory(join(objectDirectory, 'pack')).flatMap(({ name }) => /^([^.].*)\.idx$/.exec(name)?.[1] ?? [])
    : packName && [packName];
  // Any other file may be an object that the host's git is still writing.
  if (!packNames) return METADATA_FILE.test(relativePath) ? undefined : unknownGuard;
  for (const name of packNames) {
    const packPath = join(objectDirectory, 'pack', `${name}.pack`);
    const redaction = tryLstat(packPath) && (await getRedaction(inspector, objects, packPath));
    if (redaction) return redaction === 'unsearched' ? unknownGuard : redaction.guard;
  }
  return undefined;
}

/** The members of `JobView` that are used here. */
type ObjectView = Readonly<{
  inspector: PathInspector;
  getStagedPath(path: string): string | undefined;
  isBeingRemoved(path: string): boolean;
}>;

/** Checks the files that one job uses in git object directories. */
export class ObjectQueries implements Disposable {
  readonly #view: ObjectView;
  readonly #reporter: Reporter;
  /** The files that the job wrote last, by inode number. Each descriptor prevents the reuse of its number. */
  readonly #writtenFiles = new LRUCache<string, number>({
    max: MAX_WRITTEN_FILE_COUNT,
    dispose: (fd) => closeSync(fd),
  });
  /** By pack file identity and path. A job keeps its first redaction of a pack, so that the copy matches the index's. */
  readonly #redactions = new Map<string, GuardedRedaction>();
  #redactedBytes = 0;

  constructor(view: ObjectView, reporter: Reporter) {
    this.#reporter = reporter;
    this.#view = view;
  }

  /** Records that the job wrote the file `fd`. */
  recordWrite(fd: number): void {
    const { inspector } = this.#view;
    const stats = fstatSync(fd);
    this.#writtenFiles.set(getFileIdentity(stats), openSync(`/proc/self/fd/${fd}`, O_PATH));
    inspector.recordJobObjectFile(stats);
    // A zlib stream starts with 0x78, which excludes packs.
    const isLoose = stats.size <= MAX_OBJECT_BYTES && readRange({ fd }, 0, 1)[0] === 0x78;
    const object = isLoose && ignoreError(() => parseLooseObject(readRange({ fd }, 0, stats.size), MAX_OBJECT_BYTES));
    if (object && object.type === 'blob') inspector.recordJobBlob(object.content);
  }

  /** Replaces a pack that has hidden objects, and its index, with redacted copies. Returns undefined for another file. */
  async openRedactedFile({ operation, path }: Query): Promise<Verdict | undefined> {
    const redaction = await this.#findRedaction(path);
    if (!redaction) return undefined;
    // git would otherwise repack what it can read, and delete the pack with the hidden objects.
    if (path.endsWith('.keep')) return createFileVerdict(createMemfd());
    const extension = path.endsWith('.pack') ? 'pack' : path.endsWith('.idx') ? 'idx' : undefined;
    if (!extension) return createErrorVerdict('ENOENT');
    const { guard, unreadableIds } = redaction;
    if (this.#redactedBytes > MAX_REDACTED_PACK_BYTES) {
      const hint = `It has a hidden git object, and is too large to be copied without it. To remove the objects that nothing refers to, run git gc --prune=now on the host.`;
      this.#reporter.reportDenial({ kind: 'read', target: path, rule: guard.rule, hint });
      return createErrorVerdict('EACCES');
    }
    if (operation === 'read' && extension === 'pack' && unreadableIds.length > 0)
      this.#reporter.addNotice(
        `A git pack contains an uncommitted version of ${JSON.stringify(guard.path)}, which is hidden (${guard.rule}). git reports that object as corrupt. The repository is intact.`,
      );
    return createFileVerdict(await this.#view.inspector.store.redactedPacks.openCopy(redaction, extension));
  }

  /** A hidden file in a git object directory gives ENOENT, and can only be removed. */
  async inspectFile(path: string, operation: string, stats: Stats | undefined): Promise<Verdict> {
    const isListing = operation === 'list';
    const guard = await this.#findGuard(path, stats, operation);
    if (!guard || operation === 'remove' || (isListing && this.#view.isBeingRemoved(path))) return VERDICT_ALLOW;
    const hint =
      'It is a git object that you have not committed, or a file that git is still writing. The repository is intact. To allow it, add to the policy: filesystem: { hideCredentials: false }';
    // git works without a pack's auxiliary files, and writes a copy of a file that it cannot link or touch.
    if (!['list', 'link', 'modify'].includes(operation) && !/\.(?:rev|bitmap)$|multi-pack-index/.test(path))
      this.#reporter.reportDenial(
        guard.rule === CREDENTIAL_RULE
          ? { kind: operation === 'read' ? 'read' : 'write', target: path, rule: CREDENTIAL_RULE, hint }
          : createDenial(this.#view.inspector.plan, { hide: guard }, 'read', guard.path, HIDDEN_OBJECT_OUTCOME),
      );
    return createErrorVerdict(isListing || operation === 'read' ? 'ENOENT' : 'EACCES');
  }

  /** Returns the guard that hides the file at `path` from the job. `stats` is undefined if it is unreadable. */
  async #findGuard(path: string, stats: Stats | undefined, operation: string): Promise<HideGuard | undefined> {
    const { inspector } = this.#view;
    if (this.#view.getStagedPath(path)) return undefined;
    if (!stats) return { mode: 'always', rule: CREDENTIAL_RULE, path };
    if (this.#writtenFiles.has(getFileIdentity(stats))) return undefined;
    const guard = await findObjectGuard(inspector, path, stats, this.#getRedaction);
    // A local clone links the objects before it has any ref to them.
    if (!guard && (operation === 'link' || operation === 'rename')) inspector.recordJobObjectFile(stats);
    const isListedCopy = operation === 'list' && /\.(?:pack|idx)$/.test(path) && (await this.#findRedaction(path));
    return isListedCopy ? undefined : guard;
  }

  /** If `path` is a file of a pack that has hidden objects, returns how that pack is redacted for the job. */
  async #findRedaction(path: string): Promise<GuardedRedaction | undefined> {
    const { inspector } = this.#view;
    const objects = inspector.getHiddenObjects(path);
    const [, name] = (objects && PACK_FILE.exec(relative(join(objects.commonDirectory, 'objects'), path))) ?? [];
    const packPath = join(dirname(path), `${name}.pack`);
    if (!objects || !name || this.#view.getStagedPath(path) || !tryLstat(packPath)) return undefined;
    const redaction = await this.#getRedaction(inspector, objects, packPath);
    return redaction === 'unsearched' ? undefined : redaction;
  }

  [Symbol.dispose](): void {
    this.#writtenFiles.clear();
  }

  readonly #getRedaction: typeof findRedaction = async (inspector, objects, packPath) => {
    const stats = tryLstat(packPath);
    const key = `${stats && getFileIdentity(stats)} ${packPath}`;
    const redaction = this.#redactions.get(key) ?? (await findRedaction(inspector, objects, packPath));
    if (typeof redaction !== 'object' || this.#redactions.has(key)) return redaction;
    this.#redactions.set(key, redaction);
    this.#redactedBytes += stats?.size ?? 0;
    return redaction;
  };
}
