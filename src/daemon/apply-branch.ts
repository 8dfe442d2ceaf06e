/** Implements `sandbox.apply` with `branch`. git runs as a job in the sandbox, and the daemon verifies its output. */
import { randomUUID } from 'node:crypto';
import { addAbortListener } from 'node:events';
import { constants, openSync, writeFileSync } from 'node:fs';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Results } from '../common/protocol/responses.ts';
import { quoteText } from '../common/protocol/validation.ts';
import type { PersistentSandbox } from '../jobs/persistent/persistent-sandbox.ts';
import { O_TMPFILE } from '../jobs/persistent/upload.ts';
import { wrapFd } from '../os/ffi/descriptors.ts';
import { BranchWriter } from '../workspace/branches/branch-writer.ts';
import { encodeExportInput, EXPORT_SCRIPT } from '../workspace/branches/export-script.ts';
import { createExportError, IncomingObjects } from '../workspace/branches/incoming-objects.ts';
import { ReachableCommits } from '../workspace/branches/reachable-commits.ts';
import { verifyBranch } from '../workspace/branches/verify-branch.ts';
import { readReflog, readTips } from '../workspace/git/refs.ts';
import { ChangeFilter } from '../workspace/rules/change-filter.ts';
import { translateDiskFull } from '../workspace/staging/errors.ts';
import { getStageLayout } from '../workspace/staging/layout.ts';
import { findRepository } from '../workspace/staging/paths.ts';
import type { Stage } from '../workspace/staging/stage.ts';
import { createYielder } from '../common/yielder.ts';
import { executeJob } from './execute.ts';
import { createOrigin, createRun, type RequestContext } from './request-context.ts';

const MAX_REFLOG_ID_COUNT = 100;

interface ExportRequest {
  readonly persistentSandbox: PersistentSandbox;
  readonly input: Buffer;
  readonly baseCommit: string | undefined;
}

/** Runs `EXPORT_SCRIPT` as a job, copies its result to `targetFd`, and returns the size in bytes. */
async function exportObjects(context: RequestContext, request: ExportRequest, targetFd: number): Promise<number> {
  const { persistentSandbox, input, baseCommit = '' } = request;
  const { files, options } = persistentSandbox;
  const { closeSignal } = context.connection;
  const directory = `/tmp/cordon-branch-${randomUUID()}`;
  const message = `Uncommitted changes of sandbox ${options.id}`;
  const argv = ['bash', '-c', EXPORT_SCRIPT, 'export-branch', directory, message, baseCommit];
  const command = { sandbox: options.id, argv, stdin: input.toString('base64'), encoding: 'base64' } as const;
  const run = createRun(context, { encoding: command.encoding });
  using _ = addAbortListener(closeSignal, () => run.cancel());
  try {
    const { outcome, exitCode, stderr } = await executeJob(context, run, { method: 'sandbox.apply', command });
    if (exitCode !== 0) {
      const lastLine = Buffer.from(stderr, 'base64').toString().trim().split('\n').at(-1) ?? '';
      throw createExportError(`git failed in the sandbox (${outcome}, exit code ${exitCode}): ${quoteText(lastLine)}`);
    }
    const limitText = `limits.disk (${options.limits.disk} bytes)`;
    let byteCount = 0;
    const writeChunk = (chunk: Buffer): undefined => {
      if ((byteCount += chunk.length) > options.limits.disk)
        throw new Refusal('TOO_LARGE', `The branch was not created: its new objects exceed ${limitText}.`);
      writeFileSync(targetFd, chunk);
    };
    await persistentSandbox.withCheckedRules(() => files.download(`${directory}/export`, writeChunk, closeSignal));
    closeSignal.throwIfAborted();
    return byteCount;
  } finally {
    // The directory is absent if the job was refused, and is deleted with the sandbox in any case.
    const origin = createOrigin(context, {
      kind: 'files',
      sandbox: options.id,
      getDescription: () => `remove ${directory}`,
    });
    await files.remove(directory, true, origin).catch(() => undefined);
  }
}

/** Creates `branch` in the host's repository. Does not modify `stage`. */
export async function applyAsBranch(
  context: RequestContext,
  persistentSandbox: PersistentSandbox,
  stage: Stage,
  branch: string,
): Promise<Required<Results['sandbox.apply']>> {
  const { inspector } = persistentSandbox.sandbox.spec.cachedPlan;
  const layout = getStageLayout(stage.directory);
  using writer = new BranchWriter(inspector, branch, layout.repositoryUnlockRecord);
  writer.assertAvailable();
  const { gitDirectory, commonDirectory } = writer.repository;

  using filter = new ChangeFilter(inspector, layout.upper, false, stage.repository);
  const { acceptedDifferences, denialsByPath } = await persistentSandbox.withJobsPaused(() =>
    stage.filterDifferences((path, file) => (findRepository(path) ? undefined : filter.checkChange(path, file))),
  );
  const differences = acceptedDifferences.filter(({ path }) => findRepository(path) === undefined);
  const changedPaths = differences.map(({ path }) => path);
  const withheldPaths = [...denialsByPath.keys()];
  // On top of a newer commit of the host's, the sandbox's version of a conflicting file would revert that commit.
  const baseCommit = differences.some(({ hasConflict }) => hasConflict) ? stage.baseCommit : undefined;

  try {
    using file = wrapFd(openSync(stage.directory, O_TMPFILE | constants.O_RDWR, 0o600));
    using objects = new IncomingObjects(commonDirectory, file);
    // A stash or an unreachable commit may contain hidden files, so neither is part of the host's history.
    const hostCommits = [
      ...(readTips(commonDirectory, 'refs/stash') ?? []),
      ...(stage.baseCommit ? [stage.baseCommit] : []),
    ];
    const hostHistory = new ReachableCommits(objects, hostCommits, createYielder());
    // The overlay may not show the host's newest commits, so earlier values of HEAD are listed too.
    for (const id of new Set(readReflog(gitDirectory, 'HEAD').slice(-MAX_REFLOG_ID_COUNT))) {
      const oldHead = objects.readCommit(id);
      if (oldHead && (await hostHistory.hasCommit(oldHead))) hostCommits.push(id);
    }
    const input = encodeExportInput({ hostCommits, changedPaths, withheldPaths });
    const byteCount = await exportObjects(context, { persistentSandbox, input, baseCommit }, file.fd);
    const commit = await objects.loadObjects(byteCount, createYielder());
    const { objectIds, changes } = await verifyBranch(objects, commit, inspector, hostHistory);
    await writer.writeObjects(objects, objectIds);
    writer.createRef(commit);
    return { applied: changes, withheld: [...denialsByPath.values()], branch, commit };
  } catch (error) {
    throw translateDiskFull(error, 'The branch was not created');
  }
}
