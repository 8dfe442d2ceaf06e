import { setTimeout as sleep } from 'node:timers/promises';

export const DEFAULT_DELAY_MS = 25;
const WARM_UP_FRACTION = 0.2;

export function getPercentiles(timesMs) {
  const sortedTimes = timesMs.toSorted((a, b) => a - b);
  const getPercentile = (fraction) => sortedTimes[Math.ceil(fraction * sortedTimes.length) - 1];
  return { p50: getPercentile(0.5), p99: getPercentile(0.99) };
}

/**
 * Times the candidates in interleaved rounds. Each has a `run` function, and may have an untimed `prepare` whose result
 * is passed to it. A `run` that measures itself returns `{ timesMs }`.
 */
export async function measureCandidates(candidates, { rounds = 200, delayMs = DEFAULT_DELAY_MS }) {
  const timesMs = candidates.map(() => []);
  for (let round = -Math.ceil(WARM_UP_FRACTION * rounds); round < rounds; round++) {
    for (const [index, { prepare, run }] of candidates.entries()) {
      const preparedInput = await prepare?.();
      if (delayMs > 0) await sleep(delayMs);
      const startTime = performance.now();
      const reportedTimes = (await run(preparedInput))?.timesMs;
      if (round >= 0) timesMs[index].push(...(reportedTimes ?? [performance.now() - startTime]));
    }
  }
  return timesMs.map(getPercentiles);
}

const formatNumber = (value) => (value < 1 ? value.toFixed(2) : value < 100 ? value.toPrecision(3) : value.toFixed(0));
export const formatTime = (ms) => `${formatNumber(ms)} ms`;
export const formatRatio = (ratio) => `${formatNumber(ratio)}x`;
