import { addAbortListener } from 'node:events';
import { authorizeWorkspace } from '../../access/authorize.ts';
import { retainedParamsQuota } from '../../common/heap-quota.ts';
import { decodeData } from '../../common/protocol/base64.ts';
import { getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import type { Request } from '../../common/protocol/requests.ts';
import type { Results } from '../../common/protocol/responses.ts';
import type { RunResult } from '../../common/protocol/results.ts';
import { BackgroundProcess } from '../../jobs/persistent/processes.ts';
import type { StagedChanges } from '../../jobs/persistent/staged-changes.ts';
import { checkRunRequest, getArgv } from '../../jobs/process-spec.ts';
import { applyAsBranch } from '../apply-branch.ts';
import { AuditScope } from '../audit-scope.ts';
import { executeJob } from '../execute.ts';
import { forkSandbox, openSandbox } from '../open-sandbox.ts';
import { createPortRecorder } from '../record-limiter.ts';
import { createLiveCheckpoint, rollBackLiveSandbox } from '../live-checkpoints.ts';
import type { MethodGroup, RequestContext } from '../request-context.ts';
import { createAuditContext, createRun, withSandbox } from '../request-context.ts';
import { recordApply } from './workspace.ts';

const MIN_UNPRIVILEGED_PORT = 1024;

const withProcess = <T>(
  context: RequestContext,
  request: { sandbox: string; process: string },
  operation: (backgroundProcess: BackgroundProcess) => T | Promise<T>,
): Promise<T> =>
  withSandbox(context, request.sandbox, ({ processes }) => operation(processes.getProcess(request.process)));

/** Authorizes the workspace again: staged changes outlive their sandbox, and a reload may have removed the access. */
const withStagedChanges = <T>(
  { services, owner, principal }: RequestContext,
  sandbox: string,
  operation: (stage: StagedChanges) => Promise<T>,
): Promise<T> =>
  services.sandboxes.withStagedChanges(sandbox, owner, (stage, workspace) => {
    authorizeWorkspace(principal, workspace);
    return operation(stage);
  });

/** Also accepts the id of a closed sandbox, in which case the records have no `policyHash`. */
function createAuditScope(context: RequestContext, sandbox: string): AuditScope {
  const sandboxInstance = context.services.sandboxes.findSandbox(sandbox, context.owner)?.sandbox;
  const subject = { getRedaction: () => sandboxInstance?.redaction, getBudgetScopes: () => [] };
  return new AuditScope(context.services, { ...createAuditContext(context, sandboxInstance?.plan), sandbox }, subject);
}

async function handleBranchApply(
  context: RequestContext,
  { sandbox, paths, branch }: Request<'sandbox.apply'> & { branch: string },
): Promise<Results['sandbox.apply']> {
  if (paths) throw new Refusal('INVALID_REQUEST', 'branch excludes paths. Discard the paths to omit first.');
  const auditScope = createAuditScope(context, sandbox);
  const result = await withStagedChanges(context, sandbox, () => {
    const persistentSandbox = context.services.sandboxes.findSandbox(sandbox, context.owner);
    const stage = persistentSandbox?.options.stage;
    if (stage) return applyAsBranch(context, persistentSandbox, stage, branch);
    throw new Refusal('INVALID_REQUEST', `branch runs git in the sandbox, and sandbox ${sandbox} is closed.`);
  });
  const { applied: changes, withheld, commit } = result;
  auditScope.appendOrBuffer({
    type: 'sandbox.branch',
    sandbox,
    branch,
    commit,
    count: changes.length,
    content: { changes },
  });
  for (const denial of withheld) auditScope.reportDenial(denial);
  return result;
}

export const sandboxMethods: MethodGroup<'sandbox' | 'process' | 'ports'> = {
  'sandbox.open': async (context, request) => ({ sandbox: await openSandbox(context, request) }),
  'sandbox.list': ({ services, owner }) => ({ sandboxes: services.sandboxes.listSandboxes(owner) }),
  'sandbox.close': ({ services, owner }, { sandbox }) => services.sandboxes.closeSandbox(sandbox, owner),
  'sandbox.changes': (context, { sandbox }) => withStagedChanges(context, sandbox, (stage) => stage.listChanges()),
  'sandbox.diff': (context, { sandbox, paths }) =>
    withStagedChanges(context, sandbox, (stage) => stage.diffChanges(paths)),
  async 'sandbox.apply'(context, { sandbox, paths, branch }) {
    if (branch !== undefined) return handleBranchApply(context, { sandbox, paths, branch });
    const auditScope = createAuditScope(context, sandbox);
    await using cleanup = new AsyncDisposableStack();
    const beforeWrite = recordApply(context, sandbox, cleanup);
    const { applied, withheld } = await withStagedChanges(context, sandbox, (stage) =>
      stage.applyChanges(paths, beforeWrite),
    );
    auditScope.appendOrBuffer({ type: 'sandbox.apply', sandbox, count: applied.length, content: { changes: applied } });
    for (const denial of withheld) auditScope.reportDenial(denial);
    return { applied, withheld };
  },
  async 'sandbox.discard'(context, { sandbox, paths }) {
    const { services, owner } = context;
    const auditScope = createAuditScope(context, sandbox);
    const { discarded } = await services.sandboxes.withStagedChanges(sandbox, owner, (stage) =>
      stage.discardChanges(paths),
    );
    const content = { changes: discarded };
    auditScope.appendOrBuffer({ type: 'sandbox.discard', sandbox, count: discarded.length, content });
    return { discarded };
  },
  'sandbox.checkpoint': (context, { sandbox }) =>
    withSandbox(context, sandbox, async (persistentSandbox) => {
      const checkpoints = context.services.sandboxes.getStagedCheckpoints(persistentSandbox);
      return {
        checkpoint: await (checkpoints?.createCheckpoint() ?? createLiveCheckpoint(context, persistentSandbox)),
      };
    }),
  'sandbox.rollback': (context, { sandbox, checkpoint }) =>
    withSandbox(context, sandbox, async (persistentSandbox) => {
      const checkpoints = context.services.sandboxes.getStagedCheckpoints(persistentSandbox);
      const auditScope = createAuditScope(context, sandbox);
      const result = checkpoints
        ? { ...(await checkpoints.rollBack(checkpoint)), skipped: [] }
        : await rollBackLiveSandbox(context, persistentSandbox, checkpoint);
      auditScope.appendOrBuffer({
        type: 'sandbox.rollback',
        sandbox,
        checkpoint,
        content: { changes: result.changes },
      });
      return result;
    }),
  'sandbox.fork': (context, { sandbox }) =>
    withSandbox(context, sandbox, async (parent) => ({ sandbox: await forkSandbox(context, parent) })),

  'process.start': (context, { sandbox, ...command }) =>
    withSandbox(context, sandbox, async (persistentSandbox) => {
      checkRunRequest(command);
      using resources = new DisposableStack();
      resources.use(retainedParamsQuota.reserve(JSON.stringify(command)));
      const run = createRun(context, { encoding: command.encoding, isBackground: true });
      let backgroundProcess: BackgroundProcess | undefined;
      const resultPromise = executeJob(context, run, {
        method: 'process.start',
        command: { ...command, stdinOpen: true, sandbox },
        createOutput: ({ output }) => (backgroundProcess = new BackgroundProcess(run, getArgv(command), output)),
      });
      const { spec: sandboxSpec, plan } = persistentSandbox.sandbox;
      const confinementInfo = { backend: sandboxSpec.backend.name, policyHash: plan.hash };
      const createFailureResult = (cause: unknown): RunResult => {
        const error = { name: 'Refusal', message: getErrorMessage(cause), stack: '' };
        return run.createResult({ outcome: 'threw', error }, confinementInfo);
      };
      void resultPromise.catch(createFailureResult).then((result) => backgroundProcess?.setResult(result));
      // Closing the connection cancels a process that is still waiting for approval or for a slot.
      using _ = addAbortListener(context.connection.closeSignal, () => run.hasStarted || run.cancel());
      if (!(await run.job)) await resultPromise;
      if (backgroundProcess) persistentSandbox.processes.addProcess(backgroundProcess, resources.move());
      return { process: run.id };
    }),
  'process.list': (context, { sandbox }) =>
    withSandbox(context, sandbox, ({ processes }) => ({ processes: processes.listProcesses() })),
  'process.write': (context, { data, encoding, end, ...request }) =>
    withProcess(context, request, async ({ run }) => ({ open: await run.writeStdin(decodeData(data, encoding), end) })),
  'process.signal': (context, request) => withProcess(context, request, ({ run }) => run.sendSignal(request.signal)),
  'process.resize': (context, request) => withProcess(context, request, ({ run }) => run.resizeTerminal(request)),
  'process.wait': (context, request) =>
    withProcess(context, request, (backgroundProcess) => backgroundProcess.waitForExit(request.timeout)),
  'process.read': (context, { stream, offset, encoding, wait, ...request }) =>
    withProcess(context, request, ({ logs }) => logs[stream].read(offset, encoding, wait)),

  'ports.expose'(context, { sandbox, port, hostPort }) {
    if (context.peer.account && hostPort !== undefined && hostPort < MIN_UNPRIVILEGED_PORT) {
      throw new Refusal('FORBIDDEN', `hostPort ${hostPort} is privileged. Use ${MIN_UNPRIVILEGED_PORT} or above.`);
    }
    const recorder = createPortRecorder(createAuditScope(context, sandbox), port);
    return withSandbox(context, sandbox, ({ ports }) => ports.exposePort(port, context.peer.uid, recorder, hostPort));
  },
  'ports.close': (context, { sandbox, port }) => withSandbox(context, sandbox, ({ ports }) => ports.closePort(port)),
};
