import { formatDuration } from '../common/protocol/quantities.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Principal } from './authorize.ts';

/** A token bucket for each principal: a burst of `requests`, refilled evenly over `per`. */
export class RateLimiter {
  readonly #buckets = new Map<string, { usedTokens: number; timeMs: number }>();
  readonly #getTimeMs: () => number;

  constructor(getTimeMs = (): number => performance.now()) {
    this.#getTimeMs = getTimeMs;
  }

  /** Throws BUSY, with `retryAfter` in milliseconds. A refused request consumes no token. */
  consumeToken({ name, rateLimit }: Pick<Principal, 'name' | 'rateLimit'>): void {
    if (!rateLimit) return;
    const retryAfter = this.tryConsumeToken(name, rateLimit);
    if (retryAfter === 0) return;
    const rateText = `${rateLimit.requests} requests in ${formatDuration(rateLimit.per)}`;
    throw new Refusal('BUSY', `"${name}" is limited to ${rateText}. Try again in ${retryAfter}ms.`, { retryAfter });
  }

  /** Returns 0 if a token was consumed, otherwise the milliseconds until one is available. */
  tryConsumeToken(name: string, { requests, per }: NonNullable<Principal['rateLimit']>): number {
    const timeMs = this.#getTimeMs();
    const bucket = this.#buckets.get(name) ?? { usedTokens: 0, timeMs };
    const refilledTokens = ((timeMs - bucket.timeMs) * requests) / per;
    const usedTokens = Math.max(Math.min(bucket.usedTokens, requests) - refilledTokens, 0) + 1;
    if (usedTokens > requests) return Math.ceil(((usedTokens - requests) * per) / requests);
    this.#buckets.set(name, { usedTokens, timeMs });
    return 0;
  }
}
