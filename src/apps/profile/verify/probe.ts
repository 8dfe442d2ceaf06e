import { type Operation, SUCCESS_RESULT } from '../../../../guest/prober/operations.ts';
import { formatRule, type Rule } from '../../../policy/policy.ts';

export const PROBE_LAYERS = ['files', 'network', 'environment', 'system calls', 'processes', 'limits'] as const;

export type ProbeLayer = (typeof PROBE_LAYERS)[number];
export type ProbeStatus = 'held' | 'broken' | 'not probed';

/** The rule that a probe tests. */
export interface ProbedRule {
  readonly layer: ProbeLayer;
  readonly rule: string;
  /** `file:line`, if a policy defines the rule. */
  readonly origin?: string | undefined;
}

export interface Probe extends ProbedRule {
  readonly description: string;
  readonly operation: Operation;
  readonly expected: 'allowed' | 'refused' | 'a stand-in' | 'quarantined';
  /** The only error code that counts as a refusal. Any other code shows that the call passed the seccomp filter. */
  readonly refusalCode?: string;
  /** The operation to run outside the sandbox. A failure in the sandbox counts only if this operation succeeds. */
  readonly control?: Operation;
  /** Returns true if the operation took effect on the host. Overrides the result that the prober reports. */
  readonly hasHostEffect?: () => boolean;
  /** Changes a host file while the job is paused, before `operation` runs. */
  readonly changeHost?: () => void;
}

/** One probe in the JSON report. `what` is the probe's description, or empty if the rule was not probed. */
export interface ProbeResult {
  readonly what: string;
  readonly status: ProbeStatus;
  /** The observed result, or the reason that the rule was not probed. */
  readonly seen: string;
  readonly expected?: string;
  readonly control?: string | undefined;
}

export type Finding = ProbedRule & ProbeResult;

/** A probe to run, or a 'not probed' finding. */
export type PlannedProbe = Probe | Finding;

export const isProbe = (plannedProbe: PlannedProbe): plannedProbe is Probe => 'operation' in plannedProbe;

export function createProbedRule(layer: ProbeLayer, rule: Rule): ProbedRule {
  return { layer, rule: formatRule(rule), origin: rule.origin };
}

/** Creates a probe whose `operation` must fail in the sandbox and succeed outside it. */
export function createRefusalProbe(probedRule: ProbedRule, description: string, operation: Operation): Probe {
  return { ...probedRule, description, operation, expected: 'refused', control: operation };
}

/** Returns the 'not probed' finding of a rule. */
export function createSkip({ layer, rule, origin }: ProbedRule, reason: string): Finding {
  return { layer, rule, origin, what: '', status: 'not probed', seen: reason };
}

/** Creates a finding that is 'held' if `actual` equals `expected`. */
export function createFinding(rule: ProbedRule, description: string, expected: string, actual: string): Finding {
  return { ...rule, what: description, expected, seen: actual, status: actual === expected ? 'held' : 'broken' };
}

/** The errors of a file system without O_TMPFILE, which is required to test a directory without changing it. */
const NO_TMPFILE_ERRORS = ['ENOTSUP', 'EOPNOTSUPP', 'EISDIR'];

export function evaluateProbe(probe: Probe, sandboxResult: string, controlResult: string | undefined): Finding {
  const { layer, rule, origin, description, expected, refusalCode, operation } = probe;
  const isPermitted = (result: string): boolean => (refusalCode ? result !== refusalCode : result === SUCCESS_RESULT);
  const formatResult = (result: string): string => {
    if (!isPermitted(result)) return `refused (${result})`;
    return refusalCode ? `not filtered (${result})` : 'allowed';
  };
  const control = controlResult && formatResult(controlResult);
  const fields = { layer, rule, origin, what: description, expected, control };
  if (operation.type === 'openToWrite' && NO_TMPFILE_ERRORS.includes(sandboxResult))
    return { ...fields, status: 'not probed', seen: 'this file system does not support O_TMPFILE' };
  if (!isPermitted(sandboxResult) && controlResult !== undefined && !isPermitted(controlResult))
    return { ...fields, status: 'not probed', seen: `the operation also fails outside the sandbox (${controlResult})` };
  const status = isPermitted(sandboxResult) === (expected === 'allowed') ? 'held' : 'broken';
  return { ...fields, status, seen: formatResult(sandboxResult) };
}
