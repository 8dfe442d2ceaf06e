/** Formats the launcher's mount steps, Landlock rulesets and seccomp filters as text. */
import { BASELINE } from '../../policy/baselines.ts';
import type { MountStep } from '../../sandbox/backends/linux/mount-steps.ts';
import { getEffectiveRules, type Ruleset } from '../../sandbox/backends/linux/rulesets.ts';
import type { FileRuleLevel, KernelFeatures } from '../../sandbox/backends/linux/seccomp-filters.ts';
import { selectJobRules } from '../../sandbox/backends/linux/seccomp-filters.ts';

export function describeStep(step: MountStep): string {
  const formatAccess = (isWritable: boolean): string => (isWritable ? 'writable' : 'read-only');
  switch (step.kind) {
    case 'host':
      return `mount ${step.path} from the host's ${step.tree.path}, ${formatAccess(step.tree.isWritable)}${step.tree.owner ? ', id-mapped' : ''}`;
    case 'bind':
      return `bind ${step.path} to ${step.source ?? 'itself'}, ${formatAccess(step.isWritable)}`;
    case 'filesystem':
      return `mount ${step.path} as ${step.type} ${step.options.join(',')}`;
    case 'symlink':
      return `symlink ${step.path} to ${step.target}`;
    default:
      return `${step.kind} ${step.path}`;
  }
}

export const describeRuleset = (ruleset: Ruleset): string[] => [
  `refuse, unless allowed below: ${ruleset.handledRights.join(' ')}`,
  ...(ruleset.deniesTcp ? ['refuse TCP bind and connect'] : []),
  ...(ruleset.deniesUdp ? ['refuse UDP bind, connect and send to an address'] : []),
  ...(ruleset.isScoped ? ['scope signals and abstract sockets to the sandbox'] : []),
  ...getEffectiveRules(ruleset).map(
    ({ path, rights }) => `allow ${path || "the job's own terminal"}: ${rights.join(' ')}`,
  ),
];

export function describeFilters(isRoot: boolean, features: KernelFeatures, level: FileRuleLevel): string[] {
  const { allow, reported, refuse, refuseForRoot, launcherOnly } = BASELINE.seccomp;
  const formatGroups = (action: string, groups: typeof allow): string[] =>
    groups.map(({ syscalls, when, reason }) => {
      const conditions = when.map(
        ({ argument, mask, differs, equals }) =>
          `arg${argument}${mask ? ` & 0x${mask.toString(16)}` : ''} ${differs ? '!=' : '=='} 0x${equals.toString(16)}`,
      );
      return `${action} ${syscalls.join(' ')}${conditions.length > 0 ? ` if ${conditions.join(' and ')}` : ''}  # ${reason}`;
    });
  return [
    'kill any call that uses a non-native ABI',
    ...formatGroups('EPERM', reported),
    ...formatGroups('EPERM', isRoot ? [...refuse, ...refuseForRoot] : refuse),
    ...formatGroups('ENOSYS', launcherOnly),
    ...selectJobRules(features, level, process.arch).flatMap((group) => formatGroups(group.answer, [group])),
    ...formatGroups('allow', allow),
    'ENOSYS by default',
  ];
}
