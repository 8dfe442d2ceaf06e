import type { JobEnding, WatchedJob } from '../../../../common/protocol/monitoring.ts';
import type { Tone } from '../components.ts';
import { formatDuration, formatWholeSeconds } from '../format.ts';

const OUTCOME_BADGES: Record<JobEnding['outcome'], [Tone, string]> = {
  exited: ['success', 'done'],
  signaled: ['error', 'killed'],
  threw: ['error', 'threw'],
  cancelled: ['plain', 'cancelled'],
  wallTime: ['error', 'time limit'],
  cpuTime: ['error', 'CPU limit'],
  memory: ['error', 'memory limit'],
  refused: ['error', 'refused'],
  failed: ['error', 'failed'],
  interrupted: ['warn', 'interrupted'],
};

export function getJobState(job: WatchedJob, isOffline: boolean): { tone: Tone; label: string; time?: string } {
  const { ending, started, asked } = job;
  if (!ending) {
    if (isOffline) return { tone: 'plain', label: 'unknown' };
    const time = formatWholeSeconds(Date.now() - Date.parse(started ?? asked));
    return started ? { tone: 'info', label: 'running', time } : { tone: 'warn', label: 'waiting', time };
  }
  const { outcome, exitCode, signal, usage } = ending;
  const time = started && usage && formatDuration(usage.wallTime);
  if (outcome === 'exited' && exitCode) return { tone: 'error', label: `exit ${exitCode}`, time };
  const [tone, label] = OUTCOME_BADGES[outcome];
  return { tone, label: outcome === 'signaled' ? (signal ?? label) : label, time };
}
