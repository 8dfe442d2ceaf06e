import type { Principal } from '../access/authorize.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Request } from '../common/protocol/requests.ts';
import { createClosedError, type PersistentSandbox } from '../jobs/persistent/persistent-sandbox.ts';
import type { ConfinementRequest } from '../jobs/planner.ts';
import type { AuditScope } from './audit-scope.ts';

export interface SandboxRegistration {
  /** The parameters with which the sandbox was opened. A fork reuses them. */
  readonly request: Request<'sandbox.open'>;
  readonly confinement: ConfinementRequest;
  readonly auditScope: AuditScope;
  /** Disposed when the sandbox closes. */
  readonly resources: Disposable;
}

export class SandboxRegistrations {
  readonly #registrations = new WeakMap<PersistentSandbox, SandboxRegistration>();
  readonly #openCounts = new Map<string, number>();

  /** Counts one sandbox against the principal's `sandboxes` limit, until disposal. Throws BUSY at the limit. */
  reserveSlot({ name, sandboxes: maxSandboxes }: Principal): Disposable {
    const getOpenCount = (): number => this.#openCounts.get(name) ?? 0;
    if (getOpenCount() >= maxSandboxes)
      throw new Refusal('BUSY', `Principal "${name}" has reached its "sandboxes" limit of ${maxSandboxes}.`);
    this.#openCounts.set(name, getOpenCount() + 1);
    return { [Symbol.dispose]: () => void this.#openCounts.set(name, getOpenCount() - 1) };
  }

  addEntry(persistentSandbox: PersistentSandbox, registration: SandboxRegistration): void {
    this.#registrations.set(persistentSandbox, registration);
  }

  getEntry(persistentSandbox: PersistentSandbox): SandboxRegistration {
    const registration = this.#registrations.get(persistentSandbox);
    if (!registration) throw createClosedError(persistentSandbox.options.id);
    return registration;
  }

  recordClose(persistentSandbox: PersistentSandbox, reason: string): void {
    const { auditScope, resources } = this.#registrations.get(persistentSandbox) ?? {};
    resources?.[Symbol.dispose]();
    auditScope?.flushOmittedDenials();
    auditScope?.appendOrBuffer({ type: 'sandbox.close', sandbox: persistentSandbox.options.id, reason });
  }
}
