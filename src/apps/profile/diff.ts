import { toCanonicalJson } from '../../common/canonical-json.ts';
import { formatDuration, formatSize } from '../../common/protocol/quantities.ts';
import type { Policy, Rule } from '../../policy/policy.ts';

export interface Difference {
  /** The effect on a job's rights. An undecidable change counts as widened. */
  readonly effect: 'widened' | 'narrowed';
  readonly change: string;
}

const getValues = (rules: readonly Rule[]): string[] => rules.map(({ value }) => value);
const isNotFromHide = ({ key }: Rule): boolean => key !== 'filesystem.hide';

const formatEntries = (record: Readonly<Record<string, unknown>>): string[] =>
  Object.entries(record).map(([name, value]) => `${name} = ${toCanonicalJson(value)}`);

/** The list-valued policy keys. `grantsRights` is false if an entry removes a right. */
const LIST_KEYS: [key: string, getEntries: (policy: Policy) => readonly (string | number)[], grantsRights: boolean][] =
  [
    ['filesystem.read', ({ read }) => getValues(read), true],
    ['filesystem.write', ({ write }) => getValues(write), true],
    ['filesystem.persist', ({ persist }) => getValues(persist), true],
    ['filesystem.hide', ({ hide }) => getValues(hide), false],
    ['filesystem.hideUncommitted', ({ hideUncommitted }) => getValues(hideUncommitted.filter(isNotFromHide)), false],
    ['filesystem.hideCredentials', ({ hideCredentials }) => (hideCredentials ? ['true'] : []), false],
    ['filesystem.protect', ({ protect }) => getValues(protect), false],
    ['filesystem.protectGit', ({ protectGit }) => (protectGit ? ['true'] : []), false],
    ['filesystem.toolchains', ({ toolchains }) => (toolchains ? ['true'] : []), true],
    ['network.allow', ({ network }) => network.allow, true],
    ['network.deny', ({ network }) => network.deny, false],
    ['network.registries', ({ registries }) => (registries ? ['true'] : []), true],
    ['network.sockets', ({ sockets }) => getValues(sockets), true],
    ['network.expose', ({ expose }) => expose, true],
    ['env.pass', ({ pass }) => pass, true],
    ['secrets', ({ secrets }) => formatEntries(secrets), true],
    ['node.allow', ({ node }) => node, true],
  ];

function listChanges(key: string, oldValue: string[], newValue: string[], grantsRights: boolean): Difference[] {
  const isException = (entry: string): boolean => !grantsRights && entry.startsWith('!');
  const listAddedEntries = (oldEntries: string[], newEntries: string[], sign: '+' | '-'): Difference[] =>
    [...new Set(newEntries)]
      .filter((entry) => !oldEntries.includes(entry))
      .map((entry) => ({
        effect: (grantsRights || isException(entry)) === (sign === '+') ? 'widened' : 'narrowed',
        change: `${sign} ${key}: ${entry}`,
      }));
  // The last matching pattern takes precedence, so an exception that moved after a rule can override it.
  const hasMovedAfter = (exception: string, rule: string): boolean =>
    oldValue.lastIndexOf(exception) < oldValue.lastIndexOf(rule) &&
    newValue.lastIndexOf(exception) > newValue.lastIndexOf(rule);
  const rules = newValue.filter((entry) => !isException(entry));
  const reorderings = [...new Set(newValue)]
    .filter((entry) => isException(entry) && oldValue.includes(entry))
    .filter((exception) => rules.some((rule) => hasMovedAfter(exception, rule)))
    .map((exception): Difference => ({ effect: 'widened', change: `~ ${key}: ${exception} moved after a rule` }));
  return [...listAddedEntries(oldValue, newValue, '+'), ...listAddedEntries(newValue, oldValue, '-'), ...reorderings];
}

type Limits<Name extends string> = Record<Name, number>;

export function formatLimit(name: string, amount: number): string {
  if (name.endsWith('Time')) return formatDuration(amount);
  return /memory|output|disk|bytes/.test(name) ? formatSize(amount) : String(amount);
}

function listLimitChanges<K extends string>(key: string, oldValue: Limits<K>, newValue: Limits<K>): Difference[] {
  return (Object.keys(newValue) as K[])
    .filter((name) => oldValue[name] !== newValue[name])
    .map((name) => ({
      effect: newValue[name] > oldValue[name] ? 'widened' : 'narrowed',
      change: `~ ${key}.${name}: ${formatLimit(name, oldValue[name])} to ${formatLimit(name, newValue[name])}`,
    }));
}

const markWidened = ({ change }: Difference): Difference => ({ effect: 'widened', change });

export const diffPolicies = (oldPolicy: Policy, newPolicy: Policy): Difference[] => [
  ...LIST_KEYS.flatMap(([key, getEntries, grantsRights]) =>
    listChanges(key, getEntries(oldPolicy).map(String), getEntries(newPolicy).map(String), grantsRights),
  ),
  // Removing a variable can also widen: the variable may restrict a program, or override the caller's value.
  ...listChanges('env.set', formatEntries(oldPolicy.set), formatEntries(newPolicy.set), true).map(markWidened),
  ...listLimitChanges('limits', oldPolicy.limits, newPolicy.limits),
  ...listLimitChanges('network.limits', oldPolicy.network.limits, newPolicy.network.limits),
];
