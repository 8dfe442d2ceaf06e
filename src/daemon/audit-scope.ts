import type { Budgets } from '../access/budgets/budgets.ts';
import type { BudgetScope } from '../access/budgets/scopes.ts';
import type { AuditEvent, AuditContext } from '../audit/events.ts';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import type { Denial, OmittedDenials } from '../common/protocol/results.ts';
import type { Redaction } from '../common/redaction/redactor.ts';
import { DenialLimiter } from '../jobs/denial-limiter.ts';
import { DeniedError, type GatewayEvent } from '../network/connection-tracker.ts';
import type { SandboxEventListener } from '../sandbox/event-listeners.ts';
import type { Loggers } from './log.ts';
import type { Metrics } from './monitoring/metrics.ts';

interface AuditServices extends Pick<Loggers, 'auditLog' | 'redaction' | 'secrets'> {
  readonly budgets: Budgets;
  readonly metrics: Metrics;
}

/** The audited job or sandbox. Its redaction is undefined until it has a sandbox; a reload replaces its scopes. */
interface AuditSubject {
  getRedaction(): Redaction | undefined;
  getBudgetScopes(): readonly BudgetScope[];
}

const SUMMARY_DELAY_MS = 60_000;

/** Writes the audit records of one job or sandbox, and charges its network requests to its budgets. */
export class AuditScope implements SandboxEventListener {
  readonly #services: AuditServices;
  readonly #context: AuditContext;
  readonly #subject: AuditSubject;
  readonly #usedSecrets = new Set<string>();
  readonly #denialLimiter = new DenialLimiter();
  #summaryTimer: NodeJS.Timeout | undefined;
  readonly redact = (text: string): string => {
    const { redaction, secrets } = this.#services;
    return redaction.redactText(text, this.#subject.getRedaction()?.mergeWith(secrets.redaction) ?? secrets.redaction);
  };

  constructor(services: AuditServices, context: AuditContext, subject: AuditSubject) {
    this.#services = services;
    this.#context = context;
    this.#subject = subject;
  }

  /** Call before the action. Throws AUDIT_UNAVAILABLE, in which case the action must not be performed. */
  append(event: AuditEvent): void {
    this.#services.auditLog.append({ ...this.#context, ...event }, this.redact);
  }

  appendOrBuffer(event: AuditEvent): void {
    this.#services.auditLog.appendOrBuffer({ ...this.#context, ...event }, this.redact);
  }

  /** Records a denial that belongs to no run, and so has not passed a run's `DenialLimiter`. */
  reportDenial(denial: Denial): void {
    const status = this.#denialLimiter.classifyDenial(denial);
    if (status === 'listed') this.recordDenial(denial);
    if (status === 'omitted')
      this.#summaryTimer ??= setTimeout(() => this.flushOmittedDenials(), SUMMARY_DELAY_MS).unref();
  }

  flushOmittedDenials(): void {
    clearTimeout(this.#summaryTimer);
    this.#summaryTimer = undefined;
    this.recordOmittedDenials(this.#denialLimiter.takeOmittedDenials());
  }

  recordOmittedDenials(summaries: readonly OmittedDenials[]): void {
    for (const summary of summaries) {
      this.#services.metrics.denials.inc({ kind: summary.kind }, summary.count);
      this.appendOrBuffer({ type: 'denials.omitted', ...summary });
    }
  }

  recordDenial(denial: Denial): void {
    this.#services.metrics.denials.inc({ kind: denial.kind });
    this.appendOrBuffer({ type: 'denial', ...denial });
  }

  handleNetworkEvent(event: GatewayEvent): void {
    if (event.type === 'request') this.#chargeRequest();
    else if (event.type === 'secret') this.#recordSecretUse(event.name, event.target);
    else this.appendOrBuffer({ ...event, type: 'network' });
  }

  /** Writes one record for each secret and host, because retention never deletes these records. */
  #recordSecretUse(secret: string, host: string): void {
    if (this.#usedSecrets.has(`${secret} ${host}`)) return;
    this.#usedSecrets.add(`${secret} ${host}`);
    this.appendOrBuffer({ type: 'secret.use', secret, host });
  }

  #chargeRequest(): void {
    try {
      this.#services.budgets.chargeNetworkRequest(this.#subject.getBudgetScopes(), this.#context);
    } catch (error) {
      throw new DeniedError({ rule: 'budget.networkRequests', hint: getErrorMessage(error) });
    }
  }
}
