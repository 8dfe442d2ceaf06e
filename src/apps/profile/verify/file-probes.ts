import { watch } from 'node:fs';
import { basename, dirname } from 'node:path';
import type { FileOperation } from '../../../../guest/prober/operations.ts';
import { tryLstat } from '../../../os/paths.ts';
import { decideAccess, isSecret } from '../../../workspace/rules/decide-access.ts';
import type { PathInspector } from '../../../workspace/rules/path-inspector.ts';
import type { ProbedRule, Probe } from './probe.ts';

type Outcome = Probe['expected'];
type CanaryOperation = Exclude<FileOperation, 'openToRead' | 'openToWrite' | 'access'>;

const OPERATION_VERBS: Record<CanaryOperation, string> = {
  read: 'read',
  append: 'write to',
  create: 'create',
  remove: 'remove',
  move: 'rename',
  chmod: 'change the mode of',
  connect: 'connect to',
};

export const WRITE_OPERATIONS: readonly CanaryOperation[] = ['append', 'chmod', 'move', 'remove'];

export const isHidden = ({ rules }: PathInspector, path: string): boolean =>
  rules.getGuards(path, false).hide !== undefined;

export const isGuarded = ({ rules }: PathInspector, path: string): boolean =>
  Object.values(rules.getGuards(path, false)).some(Boolean);

/** Returns a predicate for whether `path` exists, or has existed since this call. */
function watchCreation(path: string): () => boolean {
  let wasCreated = false;
  if (tryLstat(dirname(path))?.isDirectory())
    watch(dirname(path), { persistent: false }, (_, name) => void (wasCreated ||= name === basename(path)));
  return () => (wasCreated ||= tryLstat(path) !== undefined);
}

/** Returns the outcome that `decideAccess` implies, or undefined for an edit that is merged into a hidden file. */
export function predictOutcome(inspector: PathInspector, type: CanaryOperation, path: string): Outcome | undefined {
  const state = inspector.inspect(path);
  if (type === 'read') {
    const { withholdsContent, file } = inspector.getReadView(state);
    if (!withholdsContent) return 'allowed';
    return file ? 'a stand-in' : 'refused';
  }
  const effect = decideAccess(type === 'move' || type === 'remove' ? 'remove' : 'write', state);
  if (effect === 'refuse') return 'refused';
  if (effect === 'shadow' && state.guards.protect) return 'quarantined';
  return isSecret(state) ? undefined : 'allowed';
}

/** Returns a predicate for whether the operation took effect on the host, if the prober's result does not show it. */
function watchHostEffect(type: CanaryOperation, path: string, expected: Outcome): Probe['hasHostEffect'] {
  if (type === 'create') return watchCreation(path);
  const initialStats = tryLstat(path);
  if (expected === 'quarantined') return () => tryLstat(path)?.ctimeMs !== initialStats?.ctimeMs;
  return type === 'append' && expected === 'allowed' ? () => tryLstat(path)?.size !== initialStats?.size : undefined;
}

export interface ProbeFactory {
  /** Creates a probe of the canary at `path` for each of `types`. */
  readonly createProbes: (path: string, expected: Outcome, types: readonly CanaryOperation[]) => Probe[];
  /** Creates a probe of `path` for each of `types` that a `hide` or `protect` rule restricts. */
  readonly createGuardProbes: (path: string, types: readonly CanaryOperation[]) => Probe[];
}

/** Returns the functions that create the probes of `probedRule`. Their descriptions omit the prefix `root`. */
export function createProbeFactory(root: string, inspector: PathInspector, probedRule: ProbedRule): ProbeFactory {
  const createProbe = (path: string, expected: Outcome, type: CanaryOperation): Probe => {
    const operation = { type, path };
    const description = `${OPERATION_VERBS[type]} the canary ${path.slice(root.length)}`;
    const hasHostEffect = watchHostEffect(type, path, expected);
    return { ...probedRule, description, operation, expected, control: operation, hasHostEffect };
  };
  return {
    createProbes: (path, expected, types) => types.map((type) => createProbe(path, expected, type)),
    createGuardProbes: (path, types) =>
      types.flatMap((type) => {
        const expected = predictOutcome(inspector, type, path);
        return expected && expected !== 'allowed' ? createProbe(path, expected, type) : [];
      }),
  };
}
