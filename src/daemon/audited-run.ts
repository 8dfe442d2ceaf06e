import type { BudgetScope } from '../access/budgets/scopes.ts';
import type { AuditContext } from '../audit/events.ts';
import { detectInjectionInResult } from '../common/injection-signals.ts';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import type { RunResult } from '../common/protocol/results.ts';
import type { Redaction } from '../common/redaction/redactor.ts';
import { createBufferedOutput, type Output } from '../jobs/output.ts';
import { getPolicyName } from '../jobs/planner.ts';
import type { Run } from '../jobs/run.ts';
import type { JobSpec } from '../jobs/runtimes/process.ts';
import type { Plan } from '../policy/plan.ts';
import type { Sandbox } from '../sandbox/sandbox.ts';
import { AuditScope } from './audit-scope.ts';
import type { AccessRequest } from './authorization.ts';
import { getLogLevel } from './log.ts';
import { formatCommandLine } from './monitoring/command-line.ts';
import type { MonitoredJob } from './monitoring/monitored-job.ts';
import { createOrigin, type RequestContext } from './request-context.ts';
import type { DaemonServices } from './services.ts';

/** The size of the output sample (prefix and suffix) for the audit log, if the result has no output as text. */
const SAMPLE_BYTES = 64 * 2 ** 10;

interface AuditedRunOptions {
  readonly access: AccessRequest;
  readonly plan: Plan;
  readonly spec: JobSpec;
  readonly params: object;
  readonly auditContext: AuditContext;
  readonly budgetScopes: readonly BudgetScope[];
}

const getRuntimeName = ({ request: { code, runtime } }: JobSpec): string =>
  code === undefined ? 'process' : (runtime ?? 'isolate');

const getToolArguments = (params: object): unknown => ('arguments' in params ? params.arguments : undefined);

/** Reports one run to the audit log, the job monitor and the metrics. Lists it in `services.runs` until disposal. */
export class AuditedRun implements Disposable {
  readonly #services: DaemonServices;
  readonly #run: Run;
  readonly #options: AuditedRunOptions;
  readonly #scope: AuditScope;
  readonly #monitoredJob: MonitoredJob;
  readonly #sample: Output | undefined;
  readonly #requestedAt = performance.now();
  readonly #disposalResolvers = Promise.withResolvers<undefined>();
  #redaction: Redaction | undefined;
  #hasStarted = false;

  constructor(context: RequestContext, run: Run, options: AuditedRunOptions) {
    const { services, principal } = context;
    const { access, plan, spec, params, auditContext, budgetScopes } = options;
    const { argv, shell, code, stream, encoding } = spec.request;
    const { tool } = access;
    this.#services = services;
    this.#run = run;
    this.#options = options;
    if (stream || run.isBackground || encoding !== 'utf8') this.#sample = createBufferedOutput(SAMPLE_BYTES, 'utf8');
    const scope = new AuditScope(services, auditContext, {
      getRedaction: () => this.#redaction,
      getBudgetScopes: () => budgetScopes,
    });
    this.#scope = scope;
    run.on('denial', (denial) => scope.recordDenial(denial));
    run.on('network', (event) => scope.handleNetworkEvent(event));
    run.on('toolResult', (call, content) => scope.appendOrBuffer({ type: 'tool.result', call, content }));
    // Prepended, so that the call is recorded before it is sent to the client.
    run.prependListener('toolCall', (call, name, args) =>
      scope.appendOrBuffer({ type: 'tool.call', tool: name, call, content: { arguments: args } }),
    );
    const request = tool ? { tool: tool.name, arguments: getToolArguments(params) } : { argv, shell, code };
    // Redaction is costly, and most jobs change no file.
    const getDescription = (): string => scope.redact(formatCommandLine(request));
    run.origin = createOrigin(context, {
      kind: 'job',
      policy: getPolicyName(access.confinement),
      runId: run.id,
      sandbox: auditContext.sandbox,
      getDescription,
    });
    this.#monitoredJob = services.monitor.addJob({
      job: {
        runId: run.id,
        principal: principal.name,
        runtime: tool ? 'tool' : getRuntimeName(spec),
        policy: getPolicyName(access.confinement),
        workspace: plan.workspace?.path,
        sandbox: auditContext.sandbox,
        traceId: auditContext.traceId,
      },
      request,
      redact: scope.redact,
      createStreamRedactor: () => services.secrets.redaction.createStream(),
    });
    services.runs.set(run, this.#disposalResolvers.promise);
  }

  get hasStarted(): boolean {
    return this.#hasStarted;
  }

  /** Wraps `output`, so that the audit sample and the job monitor also receive each chunk. */
  observeOutput(output: Output): Output {
    const write: Output['write'] = (stream, chunk) => {
      void this.#sample?.write(stream, chunk);
      this.#monitoredJob.appendOutput(stream, chunk);
      return output.write(stream, chunk);
    };
    return { write, finish: () => output.finish() };
  }

  /** Throws AUDIT_UNAVAILABLE if a record cannot be written. */
  recordStart({ redaction, spec: sandboxSpec, plan }: Sandbox, approvalId: string | undefined): void {
    const { access, spec, params } = this.#options;
    const { argv, shell, code, stdin = '', input, env, encoding } = spec.request;
    const { secrets, backend } = sandboxSpec;
    this.#redaction = redaction;
    for (const { name, reveal } of secrets) if (reveal) this.#scope.append({ type: 'secret.use', secret: name });
    this.#scope.append({
      type: 'run.start',
      runId: this.#run.id,
      policy: getPolicyName(access.confinement),
      workspace: plan.workspace?.path,
      cwd: spec.processSpec.cwd,
      uid: plan.account.uid,
      backend: backend.name,
      runtime: getRuntimeName(spec),
      tool: access.tool?.name,
      env: env && Object.keys(env),
      secrets: secrets.length > 0 ? secrets.map(({ name }) => name) : undefined,
      approval: approvalId,
      content: {
        ...{ argv, shell, code, input },
        stdin: encoding === 'utf8' ? stdin : Buffer.from(stdin, encoding).toString(),
        arguments: getToolArguments(params),
      },
    });
    this.#hasStarted = true;
    this.#monitoredJob.markStarted();
    this.#services.metrics.waitSeconds.observe((performance.now() - this.#requestedAt) / 1000);
  }

  recordEnd(result: RunResult): void {
    const [services, scope] = [this.#services, this.#scope];
    const { access, params, auditContext } = this.#options;
    const { runId, outcome, exitCode, signal, usage, value, error, denials } = result;
    if (this.#hasStarted) {
      services.metrics.durationSeconds.observe(usage.wallTime / 1000);
      services.metrics.cpuSeconds.inc(Math.max(0, usage.cpuTime) / 1000);
    } else scope.appendOrBuffer({ type: 'request', method: access.method, content: { params } });
    services.metrics.jobs.inc({ outcome });
    scope.recordOmittedDenials(result.omittedDenials ?? []);
    const message = error ? `${error.name}: ${error.message}` : undefined;
    this.#monitoredJob.markEnded({
      outcome,
      exitCode,
      signal,
      usage,
      value,
      message,
      denials,
      changes: result.changes,
    });
    const { stdout, stderr } = this.#sample?.finish() ?? result;
    services.monitor.retainResult(this.#monitoredJob.describeResult({ stdout, stderr }));
    const injection = detectInjectionInResult({ ...result, stdout, stderr });
    if (injection)
      scope.appendOrBuffer({ type: 'injection', rules: injection.rules, content: { excerpt: injection.excerpt } });
    const content = { stdout, stderr, value, error, changes: result.changes };
    scope.appendOrBuffer({ type: 'run.end', runId, outcome, exitCode, signal, usage, content });
    services.finishedJobCount++;
    const { traceId, spanId } = auditContext;
    services.log[getLogLevel(auditContext)]({ runId, outcome, exitCode, traceId, spanId }, 'job ended');
  }

  /** A job that did not start gets no `run.end` record: the request handler records its refusal. */
  recordFailure(error: unknown): void {
    const message = getErrorMessage(error);
    this.#monitoredJob.markEnded({ outcome: this.#hasStarted ? 'failed' : 'refused', message, denials: [] });
    if (!this.#hasStarted) return;
    this.#services.metrics.jobs.inc({ outcome: 'failed' });
    this.#scope.recordOmittedDenials(this.#run.takeOmittedDenials());
    this.#scope.appendOrBuffer({ type: 'run.end', runId: this.#run.id, outcome: 'failed', message });
  }

  [Symbol.dispose](): void {
    this.#services.runs.delete(this.#run);
    this.#disposalResolvers.resolve(undefined);
  }
}
