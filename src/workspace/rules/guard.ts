import { escape } from 'minimatch';
import type { Denial } from '../../common/protocol/results.ts';
import type { Json } from '../../common/protocol/wire.ts';
import { isWithin } from '../../os/paths.ts';
import type { Plan } from '../../policy/plan.ts';
import type { Rule } from '../../policy/policy.ts';

interface GuardSource {
  /** The text of a denial's `rule`. */
  readonly rule: string;
  /** The path that the rule matches: the guarded path, a directory above it, or a symlink to either. */
  readonly path: string;
  /** True if no policy can make an exception. */
  readonly isReserved?: boolean;
}

export interface HideGuard extends GuardSource {
  /** `uncommitted` exempts public content. `unreadable` leaves the metadata visible, for git's object files. */
  readonly mode: 'always' | 'uncommitted' | 'unreadable';
}

export interface ProtectGuard extends GuardSource {
  /** `refuse` fails a write. In the other modes it succeeds, and its content determines whether it is published. */
  readonly mode: 'refuse' | 'quarantine' | 'gitConfig' | 'gitConfigLock' | 'gitPointer' | 'gitSequencer';
}

/** The rules that apply to one path. */
export interface Guards {
  readonly hide?: HideGuard | undefined;
  readonly protect?: ProtectGuard | undefined;
}

export type Guard = HideGuard | ProtectGuard;

export const GIT_RULE = 'filesystem.protectGit';
export const CREDENTIAL_RULE = 'filesystem.hideCredentials';
export const HIDDEN_OBJECT_OUTCOME =
  'It is hidden, so git reports its object as corrupt or missing. The repository is intact.';

const MODE_STRICTNESS: Record<Guard['mode'], number> = {
  ...{ uncommitted: 0, unreadable: 1, always: 2 },
  ...{ quarantine: 0, gitConfig: 1, gitConfigLock: 1, gitPointer: 1, gitSequencer: 1, refuse: 2 },
};

const selectStricterGuard = <T extends Guard>(first: T | undefined, second: T | undefined): T | undefined =>
  first && (!second || MODE_STRICTNESS[first.mode] >= MODE_STRICTNESS[second.mode]) ? first : second;

/** Of two equally strict guards, the first is kept. */
export const mergeGuards = (first: Guards, second: Guards): Guards => ({
  hide: selectStricterGuard(first.hide, second.hide),
  protect: selectStricterGuard(first.protect, second.protect),
});

/** Returns an inline policy with the guards of `plan`, which can be stored and applied after its policy file changes. */
export function createGuardPolicy({ policy, reserved }: Plan): Record<string, Json> {
  const getValues = (rules: readonly Rule[]): string[] => rules.map(({ value }) => value);
  const reservedPatterns = reserved.filter(({ effect }) => effect === 'protect').map(({ path }) => escape(path));
  const filesystem = {
    write: ['$WORKSPACE'],
    hide: getValues(policy.hide),
    hideUncommitted: getValues(policy.hideUncommitted),
    protect: [...getValues(policy.protect), ...reservedPatterns],
    hideCredentials: policy.hideCredentials,
    protectGit: policy.protectGit,
    // This key grants the enclosing checkout, and with it a repository that has no reference to the workspace.
    toolchains: policy.toolchains,
  };
  return { filesystem };
}

/** Returns the policy pattern that makes an exception for `path` only. */
export function getExceptionPattern(plan: Plan, path: string): string {
  const workspace = plan.workspace?.path;
  const policyPath = workspace && isWithin(path, workspace) ? path.slice(workspace.length + 1) || '$WORKSPACE' : path;
  const pattern = policyPath.replace(/[\\*?[{]|^(?!\$WORKSPACE$)[$~!]/g, '\\$&').replace(/\s$/, '[$&]');
  // A bare name would match at every depth.
  return /\/|^\$WORKSPACE$/.test(pattern) ? `!${pattern}` : `!./${pattern}`;
}

/** Returns the guards that block an access of `kind`, each with the policy key for its exception. */
export function getBlockingGuards({ hide, protect }: Guards, kind: Denial['kind']): ['hide' | 'protect', Guard][] {
  const blockingGuards: ['hide' | 'protect', Guard][] = hide ? [['hide', hide]] : [];
  return protect && kind === 'write' ? [...blockingGuards, ['protect', protect]] : blockingGuards;
}

/** `outcome` describes the result of the call. It defaults to the effect of the first guard. */
export function createDenial(
  plan: Plan,
  guards: Guards,
  kind: 'read' | 'write',
  target: string,
  outcome?: string,
): Denial {
  const blockingGuards = getBlockingGuards(guards, kind);
  const [key, guard] = blockingGuards[0] ?? [];
  const exceptions = blockingGuards.map(
    ([name, { path }]) => `${name}: [${JSON.stringify(getExceptionPattern(plan, path))}]`,
  );
  const policyHint = blockingGuards.some(([, { isReserved }]) => isReserved)
    ? 'No policy can allow it.'
    : `To allow it, add to the policy: filesystem: { ${exceptions.join(', ')} }`;
  const effect = key === 'hide' ? 'It is hidden.' : 'It is protected.';
  const reason = guard?.rule === GIT_RULE ? " The host's git would use it." : '';
  return { kind, target, rule: guard?.rule ?? '', hint: `${outcome ?? effect}${reason} ${policyHint}` };
}
