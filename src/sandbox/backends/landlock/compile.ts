/** Pure: compiles a plan to the landlock backend's two rulesets. */
import { BASELINE } from '../../../policy/baselines.ts';
import type { BackendRequirements } from '../../backend.ts';
import { findUnsupportedHostedRule } from '../hosted/unsupported-rules.ts';
import { getWorkspaceOwner } from '../hosted/workspace-owner.ts';
import {
  createGrantRules,
  createHostRules,
  createSandboxRuleset,
  type RulesetInputs,
} from '../linux/landlock-config.ts';
import { createPathRule, MIN_ABI, type Ruleset } from '../linux/rulesets.ts';
import type { UnsupportedRule } from '../unsupported-rule.ts';

export interface LandlockProfile {
  readonly sandboxRuleset: Ruleset;
  /** A second ruleset for each job. Denies the access that only the launcher needs: TCP, /proc and host terminals. */
  readonly jobRuleset: Ruleset;
}

export const findUnsupportedLandlockRule = (requirements: BackendRequirements): UnsupportedRule | undefined =>
  findUnsupportedHostedRule(requirements, getWorkspaceOwner(requirements.plan));

export function compileLandlock(inputs: RulesetInputs): LandlockProfile {
  const ptmxRules = createHostRules(['/dev/ptmx'], 'device', inputs.resolvePath);
  const sandboxRuleset = createSandboxRuleset(inputs, [...createGrantRules(inputs), ...ptmxRules]);
  const topLevelPaths = new Set(
    sandboxRuleset.rules.map(({ path }) => /^\/(?:dev\/shm\/)?[^/]*/.exec(path)?.[0] ?? path),
  );
  const allowedEntries = [...topLevelPaths]
    .filter((path) => path !== '/proc' && path !== '/dev')
    .flatMap((path) => inputs.resolvePath(path) ?? []);
  return {
    sandboxRuleset,
    jobRuleset: {
      handledRights: ['readFile', 'writeFile', 'ioctlDev', 'refer'],
      deniesTcp: true,
      // A connect() that the job races could otherwise reveal the host's source address.
      deniesUdp: inputs.abi >= MIN_ABI.udp,
      rules: [
        ...allowedEntries.map(({ path, isDirectory }) => createPathRule(path, 'write', isDirectory)),
        ...createHostRules(BASELINE.system.devices, 'device', inputs.resolvePath),
        createPathRule('', 'device', false),
        ...createHostRules(BASELINE.system.proc, 'read', inputs.resolvePath),
      ],
    },
  };
}
