import { Refusal } from '../../common/protocol/refusal.ts';
import type { Availability, BackendName, Doctor } from '../../common/protocol/results.ts';
import type { Plan } from '../../policy/plan.ts';
import type { Backend, BackendRequirements } from '../backend.ts';
import { formatUnsupportedRule } from './unsupported-rule.ts';

/** The lifetime of a failed probe result, which lets a backend be installed without a daemon restart. */
const RETRY_DELAY_MS = { withoutFallback: 1000, withFallback: 60_000 };

/** This host's backends, strongest first. A backend is used only after its probe has succeeded. */
export class BackendSelector implements AsyncDisposable {
  readonly #backends: readonly Backend[];
  readonly #getSealedPlan: () => Plan;
  readonly #pinnedName: BackendName | undefined;
  readonly #probes = new Map<Backend, { availability: Promise<Availability>; failedAt: number }>();

  constructor(backends: readonly Backend[], getSealedPlan: () => Plan, pinnedName?: BackendName) {
    this.#backends = backends;
    this.#getSealedPlan = getSealedPlan;
    this.#pinnedName = pinnedName;
  }

  /** Returns the strongest available backend that meets `requirements`, if any. */
  async selectBackend(requestedName: BackendName | undefined, requirements?: BackendRequirements): Promise<Backend> {
    const name = this.#pinnedName ?? requestedName;
    if (requestedName !== undefined && requestedName !== name) {
      const message = `The configuration pins the ${name} backend, so ${requestedName} cannot be used.`;
      throw new Refusal('FORBIDDEN', message, { rule: 'backends.pin' });
    }
    const candidates = this.#backends.filter((backend) => name === undefined || backend.name === name);
    for (const retryDelayMs of [RETRY_DELAY_MS.withFallback, RETRY_DELAY_MS.withoutFallback]) {
      for (const backend of candidates) {
        const { available } = await this.#getAvailability(backend, retryDelayMs);
        if (!available || (requirements && backend.findUnsupportedRule(requirements))) continue;
        if (requirements && backend.assertEnforceable) await backend.assertEnforceable(requirements.plan);
        return backend;
      }
    }
    throw await this.#createSelectionError(candidates, name, requirements);
  }

  /** Discards the cached results, and probes every backend. */
  probeAllBackends(): Promise<Doctor['backends']> {
    this.invalidateProbes();
    const describeBackend = async (backend: Backend): Promise<Doctor['backends'][number]> => {
      const entry = { name: backend.name, ...(await this.#getAvailability(backend, 0)) };
      if (!entry.available || this.#pinnedName === undefined || this.#pinnedName === backend.name) return entry;
      const cause = `the backend works, but the configuration pins ${this.#pinnedName}`;
      return { name: backend.name, available: false, cause, fix: 'To use this backend, remove backends.pin.' };
    };
    return Promise.all(this.#backends.map(describeBackend));
  }

  /** Call when a sandbox fails to start, so that the next request probes again. */
  invalidateProbes(): void {
    this.#probes.clear();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.allSettled([...this.#probes.values()].map(({ availability }) => availability));
    for (const backend of this.#backends) await backend[Symbol.asyncDispose]();
  }

  async #createSelectionError(
    candidates: readonly Backend[],
    name: BackendName | undefined,
    requirements?: BackendRequirements,
  ): Promise<Refusal> {
    const [unsupportedMessages, causes]: [string[], string[]] = [[], []];
    let rule;
    for (const backend of candidates) {
      const availability = await this.#getAvailability(backend, Infinity);
      const unsupportedRule = requirements && backend.findUnsupportedRule(requirements);
      if (!availability.available) causes.push(`${backend.name}: ${availability.cause}. ${availability.fix}`);
      else if (unsupportedRule) unsupportedMessages.push(formatUnsupportedRule(backend.name, unsupportedRule));
      if (availability.available) rule ??= unsupportedRule?.rule;
    }
    if (rule === undefined) {
      const backendNames = this.#backends.map((backend) => backend.name).join(', ');
      const reason = causes.join(' ') || `${name} does not run on this system, whose backends are: ${backendNames}.`;
      return new Refusal('NO_BACKEND', `No backend can confine the job, so it was not started. ${reason}`);
    }
    const supportingNames = this.#backends
      .filter((backend) => requirements && !backend.findUnsupportedRule(requirements))
      .map((backend) => backend.name);
    const suggestions = supportingNames.length > 0 ? [`${supportingNames.join(' or ')} can enforce this policy.`] : [];
    return new Refusal('UNENFORCEABLE', [...unsupportedMessages, ...suggestions, ...causes].join(' '), { rule });
  }

  #getAvailability(backend: Backend, retryDelayMs: number): Promise<Availability> {
    const cachedProbe = this.#probes.get(backend);
    if (cachedProbe && performance.now() - cachedProbe.failedAt < retryDelayMs) return cachedProbe.availability;
    const probe = { availability: backend.probeAvailability(this.#getSealedPlan()), failedAt: Infinity };
    this.#probes.set(backend, probe);
    const recordFailure = (): void => void (probe.failedAt = performance.now());
    probe.availability.then(({ available }) => available || recordFailure(), recordFailure);
    return probe.availability;
  }
}
