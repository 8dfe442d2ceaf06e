/** Pure: the rules that Seatbelt cannot enforce. */
import type { Plan } from '../../../policy/plan.ts';
import type { BackendRequirements } from '../../backend.ts';
import { findUnsupportedHostedRule } from '../hosted/unsupported-rules.ts';
import type { UnsupportedRule } from '../unsupported-rule.ts';

export function findUnsupportedPolicyRule({ policy }: Plan): UnsupportedRule | undefined {
  if (policy.expose.length > 0)
    return { rule: 'network.expose', action: "let a job listen, since its server would be open to the host's network" };
  if (!policy.hideCredentials) return undefined;
  return {
    rule: 'filesystem.hideCredentials',
    action: 'hide a file by its content',
    workaround: 'Add filesystem: { hideCredentials: false } to the policy, and name the files in filesystem.hide',
  };
}

export const findUnsupportedSeatbeltRule = (requirements: BackendRequirements): UnsupportedRule | undefined =>
  findUnsupportedHostedRule(requirements) ?? findUnsupportedPolicyRule(requirements.plan);
