/** Lists, shows and undoes the entries of a workspace's history. */
import { isAbsolute, join, relative, resolve } from 'node:path';
import { authorizeWorkspace, canUseWorkspace, isOwner } from '../../access/authorize.ts';
import { truncateChangeSummary } from '../../common/change-summary.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Request } from '../../common/protocol/requests.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import type { BeforeWriteHook } from '../../jobs/persistent/staged-changes.ts';
import { isWithin } from '../../os/paths.ts';
import { findCheckout } from '../../workspace/git/repository.ts';
import type { EntryLocation } from '../../workspace/history/entry-files.ts';
import type { Entry } from '../../workspace/history/entry-store.ts';
import { toTreePath } from '../../workspace/history/file-state.ts';
import { RecordedOperation } from '../../workspace/history/operation.ts';
import { renderEntryPatch } from '../../workspace/history/review.ts';
import { type EntryChanges, findUndoneEntries } from '../../workspace/history/undo.ts';
import { findEnclosingPath } from '../../workspace/staging/paths.ts';
import { resolveRealPath } from '../authorization.ts';
import { assertRecordsHistory, getInspector, readSelections, undoSelections } from '../history-selections.ts';
import { createAuditContext, createOrigin, type MethodGroup, type RequestContext } from '../request-context.ts';

interface RunSelection {
  readonly runId: string;
  /** True if retention has removed the run's first entries. */
  readonly isTruncated: boolean;
  /** The real path of the requested workspace. */
  readonly workspace: string;
  /** Newest first. */
  readonly selections: readonly EntryChanges[];
}

/** Returns the real path of `requestedPath`, after the same authorization checks as `run`. */
function resolveWorkspace({ principal, peer }: RequestContext, requestedPath: string): string {
  assertRecordsHistory();
  authorizeWorkspace(principal, resolve(requestedPath));
  const workspace = resolveRealPath(requestedPath, peer.account);
  authorizeWorkspace(principal, workspace);
  return workspace;
}

/** Returns a predicate for the entries in `workspace`, and in its authorized ancestors and descendants in one checkout. */
function createWorkspaceMatcher(
  { principal }: RequestContext,
  workspace: string,
): (location: EntryLocation) => boolean {
  const checkout = findCheckout(workspace);
  return ({ workspace: candidate, checkout: candidateCheckout }) =>
    candidate === workspace ||
    (checkout !== undefined &&
      candidateCheckout === checkout &&
      (isWithin(candidate, workspace) || isWithin(workspace, candidate)) &&
      canUseWorkspace(principal, candidate));
}

/** Returns a function that makes a path of an entry in `entryWorkspace` relative to `workspace`. */
const createPathConverter =
  (entryWorkspace: string, workspace: string) =>
  (path: string): string =>
    isAbsolute(path) ? path : relative(workspace, join(entryWorkspace, path)) || '.';

/** Returns the entries, newest first. Includes other principals' only for an owner who is the daemon's user. */
async function listVisibleEntries(context: RequestContext, workspace: string) {
  const { services, principal, peer, owner } = context;
  const matchesWorkspace = createWorkspaceMatcher(context, workspace);
  const allEntries = await services.history.entryStore.listEntries(matchesWorkspace);
  const isVisible = ({ summary }: Entry): boolean => summary.owner === owner || (isOwner(principal) && !peer.account);
  return { entries: allEntries.filter(isVisible), undoneEntries: findUndoneEntries(allEntries) };
}

/** Returns the id and the entries of the selected run, newest first. A long job can have several entries. */
async function selectRun(context: RequestContext, workspace: string, runIdPrefix: string | undefined) {
  const { entries, undoneEntries } = await listVisibleEntries(context, workspace);
  const isUndoable = (entry: Entry): boolean =>
    !undoneEntries.has(entry) && !['undo', 'rollback'].includes(entry.summary.kind);
  const matchingEntries =
    runIdPrefix === undefined
      ? entries.filter(isUndoable).slice(0, 1)
      : entries.filter(({ summary }) => summary.runId.startsWith(runIdPrefix));
  const [runId, otherRunId] = new Set(matchingEntries.map(({ summary }) => summary.runId));
  if (otherRunId !== undefined)
    throw new Refusal('INVALID_REQUEST', `Several run ids start with ${quoteText(runIdPrefix ?? '')}.`);
  if (runId === undefined) {
    const subject = runIdPrefix === undefined ? 'no change that can be undone' : `no run ${quoteText(runIdPrefix)}`;
    throw new Refusal(
      'NOT_FOUND',
      `The history of ${quoteText(workspace)} has ${subject}. It omits a job that changed nothing, and one that history.maxAge or history.maxSize has removed.`,
    );
  }
  const runEntries = entries.filter(({ summary }) => summary.runId === runId);
  const activeEntries = runEntries.filter((entry) => !undoneEntries.has(entry));
  const isTruncated = runEntries.at(-1)?.summary.isContinuation === true;
  return { runId, isTruncated, entries: activeEntries.length > 0 ? activeEntries : runEntries };
}

/** Runs `operation` on the changes that `request` selects. Throws NOT_FOUND for a path that the run did not change. */
function withSelection<T>(
  context: RequestContext,
  request: Request<'workspace.diff'>,
  operation: (run: RunSelection) => Promise<T>,
): Promise<T> {
  const { history } = context.services;
  const workspace = resolveWorkspace(context, request.workspace);
  const requestedRoot = resolve(request.workspace);
  const toSelectedPath = (path: string): string => {
    const absolutePath = resolve(requestedRoot, path);
    return toTreePath(
      isWithin(absolutePath, requestedRoot) ? workspace + absolutePath.slice(requestedRoot.length) : absolutePath,
    );
  };
  return history.undoMutex.withLock(async () => {
    using cleanup = new DisposableStack();
    await history.rotateRecordings(createWorkspaceMatcher(context, workspace));
    const { runId, isTruncated, entries } = await selectRun(context, workspace, request.runId);
    const selections = await readSelections(
      context,
      cleanup,
      entries,
      request.paths && new Set(request.paths.map(toSelectedPath)),
    );
    const isChanged = (paths: Set<string>): boolean =>
      selections.some(({ changes }) => changes.some(({ path }) => findEnclosingPath(path, paths) !== undefined));
    const unchangedPath = request.paths?.find((path) => !isChanged(new Set([toSelectedPath(path)])));
    if (unchangedPath !== undefined)
      throw new Refusal('NOT_FOUND', `Run ${runId} did not change ${quoteText(unchangedPath)}. Name the run that did.`);
    return await operation({ runId, isTruncated, workspace, selections });
  });
}

/** Returns the hook that saves the host files before a `sandbox.apply`. `cleanup` ends the recording. */
export function recordApply(context: RequestContext, sandbox: string, cleanup: AsyncDisposableStack): BeforeWriteHook {
  const origin = createOrigin(context, { kind: 'apply', sandbox, getDescription: () => `apply ${sandbox}` });
  return async (hostPaths, { plan }) => {
    const operation = cleanup.use(new RecordedOperation(context.services.history, plan, { origin }));
    // A copy leaves the ctime unchanged, which the apply compares.
    for (const path of hostPaths) await operation.preservePath(path, 'write');
  };
}

export const workspaceMethods: MethodGroup<'workspace'> = {
  async 'workspace.history'(context, request) {
    const workspace = resolveWorkspace(context, request.workspace);
    const { entries, undoneEntries } = await listVisibleEntries(context, workspace);
    return {
      entries: entries.slice(0, request.limit).map((entry) => {
        const { runId, kind, time, description, principal, sandbox } = entry.summary;
        const convertPath = createPathConverter(entry.summary.workspace, workspace);
        const changes = truncateChangeSummary(entry.summary.changes, Infinity, convertPath);
        return { runId, kind, time, description, principal, sandbox, changes, undone: undoneEntries.has(entry) };
      }),
    };
  },
  'workspace.diff': (context, request) =>
    withSelection(context, request, async ({ runId, workspace, selections }) => {
      const { history } = context.services;
      const { entries } = await listVisibleEntries(context, workspace);
      let patch = '';
      for (const selection of selections.toReversed()) {
        const { entry, scope } = selection;
        patch += await renderEntryPatch(history, selection, getInspector(context, scope), {
          baseDirectory: isWithin(scope.workspace, workspace) ? workspace : scope.workspace,
          laterEntries: entries.filter(({ sequence }) => sequence > entry.sequence).reverse(),
        });
      }
      return { runId, patch };
    }),
  'workspace.undo': (context, request) =>
    withSelection(context, request, async ({ runId: undoneRunId, isTruncated, workspace, selections }) => {
      if (isTruncated && !request.paths && !request.force) {
        const cause = `history.maxAge or history.maxSize has removed the first changes of run ${undoneRunId}`;
        throw new Refusal(
          'NOT_FOUND',
          `Nothing was undone: ${cause}. To undo the others, name their paths or use force.`,
        );
      }
      const { sandbox, policy, workspace: entryWorkspace = workspace } = selections[0]?.entry.summary ?? {};
      const getDescription = (): string => `undo ${undoneRunId.slice(0, 8)}`;
      const origin = createOrigin(context, { kind: 'undo', policy, getDescription, sandbox });
      const options = { origin, isPartial: request.paths !== undefined, shouldOverwrite: request.force };
      const result = await undoSelections(context, selections, options);
      const convertPath = createPathConverter(entryWorkspace, workspace);
      const changes = truncateChangeSummary(result.changes, Infinity, convertPath);
      const record = { workspace: request.workspace, undone: undoneRunId, runId: origin.runId, content: { changes } };
      context.services.auditLog.appendOrBuffer({ type: 'workspace.undo', ...createAuditContext(context), ...record });
      return { ...result, undone: undoneRunId, changes, skipped: result.skipped.map(convertPath) };
    }),
};
