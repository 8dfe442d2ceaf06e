/**
 * Records the objects of one repository that were unreachable from refs when first listed, with the paths that the index
 * and the reflogs gave them then. A job can make a ref or an index entry for any id, so `classifyNewObjects` must precede
 * each of its writes to the repository, and later evidence never removes a record by itself.
 */
import { hash } from 'node:crypto';
import type { Stats } from 'node:fs';
import { z } from 'zod';
import { Mutex } from '../../common/mutex.ts';
import { ignoreError } from '../../common/protocol/refusal.ts';
import { getFileVersion, isRecentlyChanged, tryLstat } from '../../os/paths.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import { listGitDirectory, openFile, readRange } from './files.ts';
import { readIndex } from './index-file.ts';
import { getLooseObjectPath, ObjectStore } from './object-store.ts';
import { type NewPack, ObjectWalk } from './object-walk.ts';
import { filterPackNames, MAX_PACK_COUNT } from './pack-files.ts';
import { createPackSelector, IDX_HEADER_BYTES, PackIndex } from './pack-index.ts';
import { listGitDirectories, readTips, readUnreferencedRoots } from './refs.ts';

/** The search of a smaller pack is fast, so it is done even for the pack of a clone. */
const MIN_UNSEARCHED_OBJECT_COUNT = 50_000;
const MAX_RECORD_COUNT = 1_000_000;
/** Above this count, the records of deleted objects are dropped. */
const PRUNE_RECORD_COUNT = 50_000;
const MAX_PATH_COUNT = 4;
const MAX_ATTEMPT_COUNT = 3;
const LOOSE_NAME_PATTERN = /^(?:[\da-f]{38}|[\da-f]{62})$/;
/** The first reflog entry of a clone from a URL, with its time. */
const CLONE_ENTRY_PATTERN = /^0+ .*> (\d+) \S+\tclone: from [^/\n]+:/;

const stateSchema = z.object({
  format: z.literal(1),
  /** Pairs of object id and relative paths. A dangling blob, a tree and a commit have no paths. */
  objects: z.array(z.tuple([z.string(), z.array(z.string())])),
  /** The searched packs. `ids` are the recorded objects in one, and `indexHash` is set if there are any. */
  packs: z.array(z.object({ name: z.string(), key: z.string(), ids: z.array(z.string()), indexHash: z.string() })),
});
export type PackRecord = z.infer<typeof stateSchema>['packs'][number];

export interface ObjectRecord {
  readonly paths: readonly string[];
  /** The paths that the object got later, possibly from a job. */
  readonly laterPaths: string[];
}

/** Identifies an object file. It omits st_dev, which can change at a reboot, and the times, which git refreshes. */
export const getObjectFileKey = ({ ino, birthtimeMs, size }: Stats): string => `${ino} ${birthtimeMs} ${size}`;

export class ObjectInventory {
  readonly records: Map<string, ObjectRecord>;
  /** Changes whenever a ref, the index or a record may have changed. */
  version = '';
  readonly #file: string;
  readonly #mutex = new Mutex();
  #packs: Map<string, PackRecord>;
  /** False until the first search, before which no job has written to the repository. */
  #isStored: boolean;
  /** The loose objects that have been classified, whether or not they have a record. */
  readonly #knownLooseIds = new Set<string>();
  /** The version of each directory of loose objects whose objects are all in `#knownLooseIds`. */
  readonly #directoryVersions = new Map<string, string>();
  /** Each record's id, by the name of its loose file. */
  readonly #idsByFileName: Map<string, string>;
  readonly #visitedFromRefs = new Set<string>();
  readonly #visitedFromReflogs = new Set<string>();

  /** Throws if the stored state is corrupt. */
  constructor(file: string) {
    const state = readStateFile(stateSchema, file);
    const { objects = [], packs = [] } = state ?? {};
    this.#isStored = state !== undefined;
    this.#file = file;
    this.records = new Map(objects.map(([id, paths]) => [id, { paths, laterPaths: [] }]));
    this.#idsByFileName = new Map(objects.map(([id]) => [id.slice(2), id]));
    this.#packs = new Map(packs.map((pack) => [pack.name, pack]));
  }

  isKnownLooseId(id: string): boolean {
    return this.#knownLooseIds.has(id);
  }

  /** Ignores the id's first two digits, since a job can rename the directory that they name. */
  findRecordedId(fileName: string): string | undefined {
    return this.#idsByFileName.get(fileName);
  }

  getPack(name: string, stats: Stats): PackRecord | undefined {
    const pack = this.#packs.get(name);
    return pack?.key === getObjectFileKey(stats) ? pack : undefined;
  }

  /**
   * Classifies the new objects. With `findsLaterPaths`, also updates `laterPaths` if there are none. Rejects if the
   * refs cannot be read or the state cannot be written: refuse the job's access.
   */
  classifyNewObjects(directory: string, isJobFile: (stats: Stats) => boolean, findsLaterPaths = false): Promise<void> {
    return this.#mutex.withLock(async () => {
      const { looseIds, packNames } = this.#listNewObjects(directory);
      if (!findsLaterPaths && looseIds.size === 0 && packNames.length === 0) return;
      for (let attemptCount = 0; attemptCount < MAX_ATTEMPT_COUNT; attemptCount++)
        if (await this.#tryClassifyObjects(directory, isJobFile)) return;
      throw new Error(`the packs of ${directory} changed during each of ${MAX_ATTEMPT_COUNT} searches`);
    });
  }

  #listNewObjects(directory: string): { looseIds: Set<string>; packNames: string[]; versions: [string, string][] } {
    const looseIds = new Set<string>();
    const versions: [string, string][] = [];
    for (const { name: prefix } of listGitDirectory(`${directory}/objects`)) {
      const stats = /^[\da-f]{2}$/.test(prefix) ? tryLstat(`${directory}/objects/${prefix}`) : undefined;
      if (!stats?.isDirectory() || this.#directoryVersions.get(prefix) === getFileVersion(stats)) continue;
      if (!isRecentlyChanged(stats)) versions.push([prefix, getFileVersion(stats)]);
      const previousCount = looseIds.size;
      for (const { name } of ignoreError(() => listGitDirectory(`${directory}/objects/${prefix}`)) ?? [])
        if (LOOSE_NAME_PATTERN.test(name) && !this.#knownLooseIds.has(prefix + name)) looseIds.add(prefix + name);
      if (looseIds.size === previousCount && !isRecentlyChanged(stats))
        this.#directoryVersions.set(prefix, getFileVersion(stats));
    }
    const packNames = listPackNames(directory).filter((name) => {
      const stats = tryLstat(`${directory}/objects/pack/${name}`);
      return stats?.isFile() && !this.getPack(name, stats);
    });
    return { looseIds, packNames, versions };
  }

  /** Returns false, and records nothing, if git repacked the objects during the search. */
  async #tryClassifyObjects(directory: string, isJobFile: (stats: Stats) => boolean): Promise<boolean> {
    // git writes objects before the refs to them, so every object beneath these roots is then listed.
    const tips = readTips(directory);
    if (!tips) throw new Error(`the refs of ${directory} cannot be read`);
    const otherRoots = readUnreferencedRoots(directory);
    const gitDirectories = listGitDirectories(directory);
    const indexVersions = gitDirectories.flatMap((path) => tryLstat(`${path}/index`) ?? []).map(getFileVersion);
    const version = hash('sha256', [...tips, '', ...otherRoots, ...indexVersions].join());
    const allPackNames = listPackNames(directory).join();
    const { looseIds, packNames, versions } = this.#listNewObjects(directory);
    if (version === this.version && looseIds.size === 0 && packNames.length === 0) return true;

    const packRecords = new Map(
      listPackNames(directory)
        .flatMap((name) => this.#packs.get(name) ?? [])
        .map((pack) => [pack.name, pack]),
    );
    const packs: (NewPack & PackRecord)[] = [];
    for (const name of packNames) {
      const path = `${directory}/objects/pack/${name}`;
      const stats = tryLstat(path);
      if (!stats) return false;
      const record = { name, key: getObjectFileKey(stats), ids: [], indexHash: '' };
      packRecords.delete(name);
      // In a partial clone, a promisor pack has a remote's blobs that commits in other packs refer to.
      const isRemote =
        tryLstat(path.replace(/pack$/, 'promisor')) ?? (!this.#isStored && isLargeClonedPack(directory, path, stats));
      if (isRemote || isJobFile(stats)) packRecords.set(name, record);
      else {
        // A pack whose index is unreadable gets no record, so it stays hidden.
        using file = ignoreError(() => openFile(path.replace(/pack$/, 'idx')));
        const index = file && ignoreError(() => new PackIndex(file));
        if (index) packs.push({ ...record, index, isReached: new Uint8Array(index.objectCount) });
      }
    }

    using store = new ObjectStore(directory, Infinity);
    const newPaths = new Map<string, string[]>();
    const laterPaths: [string, string][] = [];
    const [visitedFromRefs, visitedFromReflogs] = [new Set(this.#visitedFromRefs), new Set(this.#visitedFromReflogs)];
    const reachedIds = new Set<string>();
    const refWalk = new ObjectWalk(store, {
      packs,
      needsAllPaths: false,
      visitedKeys: visitedFromRefs,
      isIncluded: (id) => looseIds.has(id) || this.records.has(id),
      onBlob: (id, path) => (this.records.has(id) ? laterPaths.push([id, path]) : reachedIds.add(id)),
    });
    const listUnreachedIds = (): string[] =>
      [
        ...looseIds.values().filter((id) => !reachedIds.has(id) && !visitedFromRefs.has(id)),
        ...packs.flatMap(({ index, isReached }) => [
          ...isReached
            .keys()
            .filter((position) => !isReached[position])
            .map((position) => index.getId(position)),
        ]),
      ].filter((id) => !this.records.has(id) && !this.#knownLooseIds.has(id));
    await refWalk.visitRoots(tips);

    const commitTimes = new Map<string, number>();
    for (const id of listUnreachedIds()) {
      await refWalk.yieldIfDue();
      const stats = looseIds.has(id) ? tryLstat(getLooseObjectPath(directory, id)) : undefined;
      if ((stats && isJobFile(stats)) || store.isInPack(id, (name) => packRecords.has(name))) continue;
      newPaths.set(id, []);
      const time = store.readCommit(id)?.time;
      if (time !== undefined) commitTimes.set(id, time);
    }
    if (commitTimes.size > 0)
      await refWalk.visitBoundaryAncestors(commitTimes.values().reduce((a, b) => Math.min(a, b)));
    for (const id of new Set(newPaths.keys()).difference(new Set(listUnreachedIds()))) newPaths.delete(id);
    // The walk marks the stash commits at which it stops.
    for (const id of refWalk.stashIds) if (!this.records.has(id)) newPaths.set(id, []);

    const addPath = (id: string, path: string): void => {
      const paths = newPaths.get(id);
      if (!paths) laterPaths.push([id, path]);
      else if (paths.length < MAX_PATH_COUNT && !paths.includes(path)) paths.push(path);
    };
    const isIncluded = (id: string): boolean => newPaths.has(id) || this.records.has(id);
    // git puts a commit in an ordinary pack only if it is reachable, so the paths in such a commit are the user's.
    const ordinaryPackNames = new Set(
      packNames.filter((name) => !tryLstat(`${directory}/objects/pack/${name.replace(/pack$/, 'mtimes')}`)),
    );
    const packedCommitIds = commitTimes
      .keys()
      .filter((id) => store.isInPack(id, (name) => ordinaryPackNames.has(name)));
    if (newPaths.size + this.records.size > 0) {
      const scope = { packs: [], needsAllPaths: true, visitedKeys: visitedFromReflogs, isIncluded, onBlob: addPath };
      await new ObjectWalk(store, scope).visitRoots([...otherRoots, ...refWalk.stashIds, ...packedCommitIds]);
      for (const gitDirectory of gitDirectories)
        for (const { id, path } of readIndex(gitDirectory)?.entries ?? []) if (isIncluded(id)) addPath(id, path);
    }
    if (listPackNames(directory).join() !== allPackNames) return false;
    if (this.records.size + newPaths.size > MAX_RECORD_COUNT)
      throw new RangeError(
        `${directory} has over ${MAX_RECORD_COUNT} objects that are unreachable from refs; run git gc`,
      );

    const isPruned = (id: string): boolean =>
      this.records.size > PRUNE_RECORD_COUNT && !store.isLoose(id) && !store.isInPack(id, () => true);
    const objects = [
      ...[...this.records].flatMap(([id, { paths }]) => (isPruned(id) ? [] : [[id, paths] as const])),
      ...newPaths,
    ];
    const selectPacks = createPackSelector(packs);
    for (const [id] of objects) {
      const idBytes = Buffer.from(id, 'hex');
      for (const { index, ids } of selectPacks(idBytes, 0)) if (index.findPosition(idBytes) >= 0) ids.push(id);
    }
    for (const { name, key, index, ids } of packs)
      packRecords.set(name, { name, key, ids, indexHash: ids.length > 0 ? hash('sha256', index.bytes) : '' });
    const state = { format: 1, objects, packs: [...packRecords.values()] };
    if (!this.#isStored || newPaths.size > 0 || packNames.some((name) => packRecords.has(name)))
      writeStateFile(this.#file, state);
    this.#isStored = true;

    for (const id of new Set(this.records.keys()).difference(new Map(objects))) this.records.delete(id);
    for (const [id, paths] of newPaths) {
      this.records.set(id, { paths, laterPaths: [] });
      this.#idsByFileName.set(id.slice(2), id);
    }
    for (const [id, path] of laterPaths) {
      const paths = this.records.get(id)?.laterPaths ?? [];
      if (!paths.includes(path) && paths.unshift(path) > MAX_PATH_COUNT) paths.pop();
    }
    for (const id of visitedFromRefs) if (this.records.has(id)) this.#visitedFromRefs.add(id);
    for (const key of visitedFromReflogs) this.#visitedFromReflogs.add(key);
    for (const id of looseIds) this.#knownLooseIds.add(id);
    for (const [prefix, directoryVersion] of versions) this.#directoryVersions.set(prefix, directoryVersion);
    this.#packs = packRecords;
    this.version = version;
    return true;
  }
}

/** Returns the file names of the packs that have an index. */
function listPackNames(directory: string): string[] {
  const packNames = filterPackNames(listGitDirectory(`${directory}/objects/pack`));
  if (packNames.length > MAX_PACK_COUNT)
    throw new RangeError(`${directory} has over ${MAX_PACK_COUNT} packs; run git gc`);
  return packNames;
}

/**
 * Whether `git clone` received the pack from a server, which sends only reachable objects. It does so before it creates
 * the reflogs and the index. A clone from a path copies the source's packs, and a copy of the repository has later birth times.
 */
function isLargeClonedPack(directory: string, packPath: string, { birthtimeMs }: Stats): boolean {
  const readPrefix = (path: string): Buffer => {
    using file = openFile(path);
    return file ? readRange(file, 0, IDX_HEADER_BYTES) : Buffer.of();
  };
  const isCloned = (): boolean => {
    const [, cloneSeconds] = CLONE_ENTRY_PATTERN.exec(readPrefix(`${directory}/logs/HEAD`).toString()) ?? [];
    const maxTimeMs = Math.min((Number(cloneSeconds) + 1) * 1000, tryLstat(`${directory}/logs`)?.birthtimeMs ?? 0);
    const objectCount = readPrefix(packPath.replace(/pack$/, 'idx')).readUInt32BE(IDX_HEADER_BYTES - 4);
    return birthtimeMs < maxTimeMs && objectCount >= MIN_UNSEARCHED_OBJECT_COUNT;
  };
  return ignoreError(isCloned) ?? false;
}
