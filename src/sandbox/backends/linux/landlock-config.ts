/** Pure: the Landlock rules common to firejail and landlock, whose sandboxes share the host's root directory. */
import { BASELINE } from '../../../policy/baselines.ts';
import type { HostedLayout } from '../hosted/layout.ts';
import type { PathRule, Ruleset } from './rulesets.ts';
import { createPathRule, createSocketRules, getSupportedRights, MIN_ABI } from './rulesets.ts';

/** Resolves the symlinks in a host path. Returns undefined if the path does not exist. */
export type PathResolver = (path: string) => { readonly path: string; readonly isDirectory: boolean } | undefined;

export interface RulesetInputs {
  readonly layout: HostedLayout;
  /** The guest programs and the Node executable, if the sandbox runs code. */
  readonly programs: readonly string[];
  /** The kernel's Landlock ABI version. */
  readonly abi: number;
  readonly resolvePath: PathResolver;
}

/** Returns a rule with `access` for each of `paths` that exists on the host. */
export const createHostRules = (
  paths: readonly string[],
  access: 'read' | 'device',
  resolvePath: PathResolver,
): PathRule[] =>
  paths
    .flatMap((path) => resolvePath(path) ?? [])
    .map(({ path, isDirectory }) => createPathRule(path, access, isDirectory));

export const createGrantRules = ({ layout }: RulesetInputs): PathRule[] =>
  layout.paths.plan.grants
    .filter(({ source }) => source !== 'socket')
    .map((grant) => createPathRule(grant.path, grant.access, grant.isDirectory));

/**
 * Landlock denies a rename or link that would give a file more rights. The otherwise unused `ioctlDev` right thus
 * prevents a job from moving a host socket into a scratch directory: the call fails with EXDEV, as between mounts.
 */
const createScratchRule = (path: string): PathRule => ({
  path,
  rights: [...createPathRule(path, 'write', true).rights, 'ioctlDev'],
});

/** Returns the ruleset for the launcher and all its descendants. */
export function createSandboxRuleset(inputs: RulesetInputs, grantRules: readonly PathRule[]): Ruleset {
  const { layout, programs, abi, resolvePath } = inputs;
  const { plan, generatedDirectory } = layout.paths;
  return {
    handledRights: getSupportedRights(abi),
    isScoped: abi >= MIN_ABI.scopes,
    rules: [
      ...grantRules,
      ...createSocketRules(plan),
      ...layout.hostScratch.map(createScratchRule),
      ...[generatedDirectory, '/proc'].map((path) => createPathRule(path, 'read', true)),
      ...createHostRules([...layout.hostFiles, ...programs], 'read', resolvePath),
      ...createHostRules(BASELINE.system.devices, 'device', resolvePath),
      createPathRule('/dev/pts', 'device', true),
    ],
  };
}
