import type { BackendName } from '../../../common/protocol/results.ts';
import type { Finding, ProbedRule, ProbeLayer, ProbeResult, ProbeStatus } from './probe.ts';
import { PROBE_LAYERS } from './probe.ts';

export interface RuleResult extends ProbedRule {
  readonly status: ProbeStatus;
  readonly probes: readonly ProbeResult[];
}

export interface VerifyReport {
  readonly format: 1;
  /** ISO 8601. */
  readonly time: string;
  readonly policy: string;
  readonly policyHash: string;
  readonly workspace: string | null;
  readonly backend: BackendName;
  readonly host: Readonly<Record<'name' | 'system' | 'user' | 'backendVersion' | 'cordon', string>>;
  readonly counts: Readonly<Record<ProbeStatus, number>>;
  readonly warnings: readonly string[];
  readonly rules: readonly RuleResult[];
}

function toProbeResult({ what, status, expected, seen, control }: Finding): ProbeResult {
  return { what, status, expected, seen, control };
}

/** A rule is broken if any probe is broken, and held only if at least one probe held. */
function createRuleResult(layer: ProbeLayer, rule: string, findings: readonly Finding[]): RuleResult {
  const hasStatus = (status: ProbeStatus): boolean => findings.some((finding) => finding.status === status);
  const status = (['broken', 'held'] as const).find(hasStatus) ?? 'not probed';
  const probes = findings.map(toProbeResult);
  return { layer, rule, origin: findings.findLast(({ origin }) => origin)?.origin, status, probes };
}

export function summarizeFindings(findings: readonly Finding[]): Pick<VerifyReport, 'rules' | 'counts'> {
  const rules = PROBE_LAYERS.flatMap((layer) => {
    const layerFindings = findings.filter((finding) => finding.layer === layer);
    const findingsByRule = Map.groupBy(layerFindings, ({ rule }) => rule);
    return [...findingsByRule].map(([rule, ruleFindings]) => createRuleResult(layer, rule, ruleFindings));
  });
  const countRules = (status: ProbeStatus): number => rules.filter((rule) => rule.status === status).length;
  const counts = { held: countRules('held'), broken: countRules('broken'), 'not probed': countRules('not probed') };
  return { rules, counts };
}
