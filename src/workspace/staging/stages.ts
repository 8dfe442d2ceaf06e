import { existsSync, fstatSync, linkSync, writeFileSync } from 'node:fs';
import { chmod, mkdir, readdir, realpath } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { getErrorCode, getErrorMessage, PrivateRefusal, Refusal } from '../../common/protocol/refusal.ts';
import type { Change } from '../../common/protocol/results.ts';
import { validateInput } from '../../common/protocol/validation.ts';
import type { Json } from '../../common/protocol/wire.ts';
import { syncDirectory } from '../../os/atomic-file.ts';
import { hasUserAttributes } from '../../os/ffi/files.ts';
import { Baseline } from './baseline.ts';
import { translateDiskFull } from './errors.ts';
import { getStageLayout, type StageLayout } from './layout.ts';
import { readRecords, writeRecords } from './records.ts';
import { getRepositoryLayer, REPOSITORY_PATH } from './roots.ts';
import { type StageDescription, removeStageDirectory, Stage } from './stage.ts';
import { openUpperTree, Tree } from './tree.ts';
import { copyUpper } from './upper-copy.ts';

const STAGE_ID_PATTERN = /^\w[\w.-]{0,127}$/;

export interface StageStoreOptions {
  /** A stored stage whose `meta` does not match is corrupt. */
  readonly metaSchema?: z.ZodType;
  /** Called when recovery finishes an apply that was committed before a crash. */
  readonly onRecoveredApply?: (stage: Stage, changes: Change[]) => void;
}

/** All stages of a daemon, each in a directory named by its id. */
export class StageStore {
  /** Stages that could not be read or recovered. Their directories are not modified. */
  readonly loadErrors: { id: string; cause: string }[] = [];
  readonly #directory: string;
  readonly #stages = new Map<string, Stage>();
  readonly #options: StageStoreOptions;

  private constructor(directory: string, options: StageStoreOptions) {
    this.#options = options;
    this.#directory = directory;
  }

  /** Completes or rolls back interrupted operations. No overlay of these stages may be mounted. */
  static async open(directory: string, options: StageStoreOptions = {}): Promise<StageStore> {
    await mkdir(directory, { recursive: true, mode: 0o700 });
    const stages = new StageStore(await realpath(directory), options);
    for (const entry of await readdir(directory, { withFileTypes: true })) {
      if (!entry.isDirectory()) continue;
      await stages.#loadStage(entry.name).catch((error: unknown) => {
        stages.loadErrors.push({ id: entry.name, cause: getErrorMessage(error) });
      });
    }
    return stages;
  }

  /** Without user xattrs an overlay still mounts, but a job that replaces a directory fails with EIO. */
  assertXattrSupport(): void {
    if (hasUserAttributes(this.#directory)) return;
    const reason = `writes: "staged" needs user extended attributes, and the file system of ${this.#directory} has none`;
    throw new PrivateRefusal('UNENFORCEABLE', `${reason}. Set CORDON_STATE_DIR to a directory on a local disk.`);
  }

  /** Call `activate` on the result before a job uses it. */
  async create(id: string, request: Omit<StageDescription, 'root'>, signal?: AbortSignal): Promise<Stage> {
    const description = { ...request, root: await realpath(request.workspace) };
    return this.#createStage(id, description, async (layout) => {
      using host = new Tree(description.root, layout.hostUnlockRecord, description.client, description.repository);
      // The overlay's root inherits its mode from the upper directory.
      await chmod(layout.upper, fstatSync(host.root.fd).mode & 0o7777);
      if (description.repository !== undefined) {
        using repository = host.openPath(REPOSITORY_PATH);
        await mkdir(getRepositoryLayer(layout.upper));
        await chmod(getRepositoryLayer(layout.upper), fstatSync(repository.fd).mode & 0o7777);
      }
      const baseline = await Baseline.scanPartially(host, signal);
      if (baseline.isPartial) writeFileSync(layout.scanMarker, '');
      await baseline.save(layout.baseline);
    });
  }

  /** Creates an independent copy of `parent`, whose jobs must be paused. Does not scan the workspace. */
  async fork(id: string, parent: Stage, meta: Json): Promise<Stage> {
    const { workspace, root, repository, client, baseCommit } = parent;
    const description = { workspace, root, repository, meta, client, baseCommit };
    return parent.withFiles(async ({ layout: parentLayout, upper, readEntries }) => {
      const stage = await this.#createStage(id, description, async (layout) => {
        using target = openUpperTree(layout.upper, layout.upperUnlockRecord, repository !== undefined);
        await copyUpper(upper, target);
        // A baseline is only ever replaced by a rename, so two stages can share its inode.
        linkSync(parentLayout.baseline, layout.baseline);
        if (parent.isPruneDue) writeFileSync(layout.pruneMarker, '');
      });
      stage.addReadEntries(readEntries);
      return stage;
    });
  }

  get(id: string): Stage | undefined {
    return this.#stages.get(id);
  }

  list(): Stage[] {
    return [...this.#stages.values()];
  }

  async #createStage(
    id: string,
    description: StageDescription,
    populateStage: (layout: StageLayout) => Promise<void>,
  ): Promise<Stage> {
    if (!STAGE_ID_PATTERN.test(id))
      throw new Refusal('INVALID_REQUEST', `${JSON.stringify(id)} is not a stage id: expected ${STAGE_ID_PATTERN}.`);
    const layout = getStageLayout(join(this.#directory, id));
    await mkdir(layout.directory, 0o700).catch((error: unknown) => {
      if (getErrorCode(error) !== 'EEXIST') throw error;
      throw new Refusal('INVALID_REQUEST', `The stage ${id} already exists.`);
    });
    try {
      await mkdir(layout.work, 0o700);
      if (description.repository !== undefined) await mkdir(getRepositoryLayer(layout.work), 0o700);
      await mkdir(layout.upper);
      await populateStage(layout);
      await writeRecords(layout.description, [description]);
      await syncDirectory(this.#directory);
    } catch (error) {
      await removeStageDirectory(layout.directory);
      throw translateDiskFull(error, 'The stage was not created');
    }
    return this.#addStage(id, description);
  }

  async #loadStage(id: string): Promise<void> {
    const layout = getStageLayout(join(this.#directory, id));
    // The stage's creation or removal was interrupted.
    if (!existsSync(layout.description)) return removeStageDirectory(layout.directory);
    const { metaSchema = z.unknown() } = this.#options;
    const schema = z.looseObject({ workspace: z.string(), root: z.string(), meta: metaSchema });
    await readRecords(layout.description, (record) => {
      validateInput(schema, record, ({ message }) => new Error(message));
      this.#addStage(id, record as StageDescription);
    });
    await this.get(id)?.recover();
  }

  #addStage(id: string, description: StageDescription): Stage {
    const stage: Stage = new Stage(
      join(this.#directory, id),
      description,
      () => this.#stages.delete(id),
      (changes) => this.#options.onRecoveredApply?.(stage, changes),
    );
    this.#stages.set(id, stage);
    return stage;
  }
}
