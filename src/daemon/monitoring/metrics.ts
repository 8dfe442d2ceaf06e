// The package's entry point also loads its cluster, push gateway and default collectors, which take 70 ms.
import Counter from 'prom-client/lib/counter.js';
import Histogram from 'prom-client/lib/histogram.js';
import type { MetricFamily } from '../../common/protocol/monitoring.ts';
import { REFUSAL_CODES } from '../../common/protocol/refusal.ts';

const JOB_OUTCOMES = ['exited', 'signaled', 'threw', 'cancelled', 'wallTime', 'cpuTime', 'memory', 'failed'];
const BUCKET_SECONDS = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600];

/** Each of `labelValues` starts at 0, so that its series exists before the first event. */
function createCounter(name: string, help: string, labelValues: Record<string, readonly string[]> = {}) {
  const counter = new Counter({ name, help, labelNames: Object.keys(labelValues), registers: [] });
  for (const [label, values] of Object.entries(labelValues))
    for (const value of values) counter.inc({ [label]: value }, 0);
  return counter;
}

const createHistogram = (name: string, help: string) =>
  new Histogram({ name, help, buckets: BUCKET_SECONDS, registers: [] });

/** The daemon's counters and histograms since it started. */
export class Metrics {
  readonly jobs = createCounter('cordon_jobs_total', 'Completed jobs.', { outcome: JOB_OUTCOMES });
  readonly refusals = createCounter('cordon_refusals_total', 'Requests that were refused, or that failed.', {
    code: [...Object.keys(REFUSAL_CODES), 'FAILED'],
  });
  readonly denials = createCounter('cordon_denials_total', 'Reads, writes and connections that a policy blocked.', {
    kind: ['read', 'write', 'network', 'syscall'],
  });
  readonly waitSeconds = createHistogram(
    'cordon_job_wait_seconds',
    'Latency from request to job start, including approval.',
  );
  readonly durationSeconds = createHistogram('cordon_job_duration_seconds', 'Wall time from job start to job end.');
  readonly cpuSeconds = createCounter('cordon_job_cpu_seconds_total', 'CPU time of completed jobs.');

  async collectFamilies(): Promise<MetricFamily[]> {
    const metrics = [this.jobs, this.refusals, this.denials, this.waitSeconds, this.durationSeconds, this.cpuSeconds];
    return (await Promise.all(metrics.map((metric) => metric.get()))).map(({ name, help, type, values }) => ({
      name,
      help,
      type: String(type) as MetricFamily['type'],
      values: values.map((sample) => ({
        ...('metricName' in sample && { metricName: String(sample.metricName) }),
        labels: Object.fromEntries(Object.entries(sample.labels).map(([label, value]) => [label, String(value)])),
        value: sample.value,
      })),
    }));
  }
}
