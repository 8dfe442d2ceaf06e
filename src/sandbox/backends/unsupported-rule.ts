import { Refusal } from '../../common/protocol/refusal.ts';
import type { BackendName } from '../../common/protocol/results.ts';

/** A rule that a backend cannot enforce. */
export interface UnsupportedRule {
  readonly rule: string;
  /** A verb phrase that completes "landlock cannot …". */
  readonly action: string;
  /** How to avoid the refusal without changing the backend. */
  readonly workaround?: string;
}

export const formatUnsupportedRule = (backend: BackendName, { rule, action, workaround }: UnsupportedRule): string =>
  `${backend} cannot ${action} (${rule}).${workaround ? ` ${workaround}.` : ''}`;

export function createUnenforceableError(backend: BackendName, unsupportedRule: UnsupportedRule): Refusal {
  const suggestion = backend === 'seatbelt' ? '' : ' The bubblewrap backend can.';
  const { rule } = unsupportedRule;
  return new Refusal('UNENFORCEABLE', formatUnsupportedRule(backend, unsupportedRule) + suggestion, { rule });
}
