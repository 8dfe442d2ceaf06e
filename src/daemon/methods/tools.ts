import { type PathRules, prepareCall } from '../../access/tools.ts';
import { resolveWorkingDirectory } from '../../jobs/process-spec.ts';
import { findCoveringGrant } from '../../policy/plan.ts';
import type { CachedPlan } from '../../workspace/plan-cache.ts';
import { decideAccess, isSecret } from '../../workspace/rules/decide-access.ts';
import { getWorkspaceRoots, resolveAuthorizedPlan, resolveRealPath, type AccessRequest } from '../authorization.ts';
import { executeJob } from '../execute.ts';
import { createRun, type MethodGroup, registerRun } from '../request-context.ts';

/** A path argument must be granted by the policy itself. The system files that every job can read do not qualify. */
function createPathRules({ plan, inspector }: CachedPlan): PathRules {
  return {
    cwd: resolveWorkingDirectory(plan),
    isAllowed(inputPath, access) {
      const path = resolveRealPath(inputPath, plan.account);
      const grant = findCoveringGrant(plan, path);
      if (grant?.source !== 'policy' || (access === 'write' && grant.access !== 'write')) return false;
      inspector.refresh(path);
      const state = inspector.inspect(path);
      if (isSecret(state)) return false;
      return access === 'read' || (!state.guards.protect && decideAccess('write', state) !== 'refuse');
    },
  };
}

export const toolMethods: MethodGroup<'tools'> = {
  'tools.list': ({ settings, principal }) => ({ tools: settings.manifest.list(principal) }),
  async 'tools.call'(context, { notify, ...request }, id) {
    const notificationTarget = notify ? context.connection : undefined;
    const tool = context.settings.manifest.find(context.principal, request.name);
    const confinement = {
      policy: tool.policy,
      workspace: tool.workspace ?? request.workspace,
      // No `path`, so the daemon's PATH applies: a caller's PATH could select another program.
      caller: { env: {} },
      account: context.peer.account,
      workspaceRoots: getWorkspaceRoots(context.principal),
    };
    const run = createRun(context, { encoding: 'utf8' });
    const runId = run.id;
    using _ = registerRun(context, id, run);
    run.on('start', () => void notificationTarget?.notify('run.started', { id, runId }));
    const onApproval = (reasons: readonly string[]): void =>
      void notificationTarget?.notify('run.approval', { id, runId, reasons });
    const access: AccessRequest = { method: 'tools.call', confinement, tool, onApproval };
    const command = await prepareCall(tool, request.arguments, createPathRules(resolveAuthorizedPlan(context, access)));
    return await executeJob(context, run, {
      method: access.method,
      command: { ...command, limits: request.limits, task: request.task, encoding: 'utf8' },
      toolCall: { access, params: { ...request, ...command } },
    });
  },
};
