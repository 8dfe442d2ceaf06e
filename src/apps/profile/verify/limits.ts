/** Tests each limit at a small value, since reaching a policy's own values would take minutes and gigabytes. */
import type { Operation } from '../../../../guest/prober/operations.ts';
import type { Limits } from '../../../common/protocol/quantities.ts';
import type { Plan } from '../../../policy/plan.ts';
import { formatLimit } from '../diff.ts';
import { MB, parseProberResults, type VerifyHarness, PROBER_LIMITS } from './harness.ts';
import { type ProbedRule, type Finding, createFinding, createSkip } from './probe.ts';

const LIMIT_PROBES: Record<keyof Limits, { limit: number; operation: Operation; description: string }> = {
  wallTime: { limit: 50, operation: { type: 'wait', amount: 10_000 }, description: 'wait for 10s' },
  cpuTime: { limit: 20, operation: { type: 'spin', amount: 3000 }, description: 'use 3s of CPU time' },
  memory: { limit: 96 * MB, operation: { type: 'allocate', amount: 128 * MB }, description: 'allocate 128MB' },
  output: { limit: 1024, operation: { type: 'print', amount: 4096 }, description: 'print 4KB' },
  disk: {
    limit: PROBER_LIMITS.disk,
    operation: { type: 'fill', amount: 1.25 * PROBER_LIMITS.disk },
    description: 'write 5MB of small scratch files',
  },
  processes: { limit: 20, operation: { type: 'spawn', amount: 24 }, description: 'start 24 processes' },
};

const createLimitRule = (key: string, name: string, amount: number): ProbedRule => ({
  layer: 'limits',
  rule: `${key}.${name}: ${formatLimit(name, amount)}`,
});

export async function probeLimits(harness: VerifyHarness, { policy, network }: Plan): Promise<Finding[]> {
  const createLimitFinding = (name: keyof Limits, expected: string, actual = ''): Finding => {
    const { description, limit } = LIMIT_PROBES[name];
    const rule = createLimitRule('limits', name, policy.limits[name]);
    return createFinding(rule, `${description}, with the limit at ${formatLimit(name, limit)}`, expected, actual);
  };
  const runLimitProbes = (...names: (keyof Limits)[]): ReturnType<VerifyHarness['runProber']> =>
    harness.runProber(
      names.map((name) => LIMIT_PROBES[name].operation),
      Object.fromEntries(names.map((name) => [name, LIMIT_PROBES[name].limit])),
    );

  const findings = [];
  for (const name of ['wallTime', 'cpuTime', 'memory'] as const)
    findings.push(createLimitFinding(name, name, (await runLimitProbes(name)).outcome));
  // These three limits do not end a job, so one job tests them all.
  const result = await runLimitProbes('output', 'processes', 'disk');
  const [, processesResult, diskResult] = parseProberResults(result, 3);
  const sessionTimeRule = createLimitRule('limits', 'sessionTime', policy.limits.sessionTime);
  return [
    ...findings,
    createLimitFinding('processes', 'EAGAIN', processesResult),
    createLimitFinding('output', 'truncated', result.truncated ? 'truncated' : 'complete'),
    createLimitFinding('disk', 'ENOSPC', diskResult),
    createSkip(sessionTimeRule, 'verify starts no terminal or background process'),
    ...Object.entries<number>(network.allow.length > 0 ? { ...network.limits } : {}).map(([name, amount]) =>
      createSkip(createLimitRule('network.limits', name, amount), 'verify stays below the limit'),
    ),
  ];
}
