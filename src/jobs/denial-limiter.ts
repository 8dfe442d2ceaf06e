import type { Denial, OmittedDenials } from '../common/protocol/results.ts';

export const MAX_DENIALS = 100;
/** Above this number of distinct targets, duplicates are no longer detected, and each one is counted. */
const MAX_TRACKED_TARGETS = 10_000;

/** Lists the first `MAX_DENIALS` denials and the first denial of each rule. Counts the omitted denials by rule. */
export class DenialLimiter {
  readonly #seenKeys = new Set<string>();
  readonly #countsByRule = new Map<string, OmittedDenials>();

  classifyDenial({ kind, target, rule }: Denial): 'listed' | 'duplicate' | 'omitted' {
    const ruleKey = `${kind} ${rule}`;
    const key = `${ruleKey}\0${target}`;
    if (this.#seenKeys.has(key)) return 'duplicate';
    if (this.#seenKeys.size < MAX_TRACKED_TARGETS) this.#seenKeys.add(key);
    const ruleCounter = this.#countsByRule.get(ruleKey);
    if (!ruleCounter) this.#countsByRule.set(ruleKey, { kind, rule, count: 0 });
    if (!ruleCounter || this.#seenKeys.size <= MAX_DENIALS) return 'listed';
    ruleCounter.count++;
    return 'omitted';
  }

  /** Returns the omitted-denial count of each rule, and resets the counts. */
  takeOmittedDenials(): OmittedDenials[] {
    const omittedDenials = [...this.#countsByRule.values()].flatMap((entry) => (entry.count > 0 ? { ...entry } : []));
    for (const entry of this.#countsByRule.values()) entry.count = 0;
    return omittedDenials;
  }
}
