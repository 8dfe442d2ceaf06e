import { z } from 'zod';

const DAY_MS = 864e5;

/** Each unit's multiplier, and a pattern for its names. */
type Units = readonly (readonly [number, RegExp])[];

const DURATION_UNITS: Units = [
  [1, /^(?:ms|milliseconds?)$/],
  [1e3, /^(?:s|secs?|seconds?)$/],
  [6e4, /^(?:m|mins?|minutes?)$/],
  [36e5, /^(?:h|hrs?|hours?)$/],
  [DAY_MS, /^(?:d|days?)$/],
];
const SIZE_UNITS: Units = [
  [1, /^(?:b|bytes?)$/],
  [2 ** 10, /^ki?b?$/],
  [2 ** 20, /^mi?b?$/],
  [2 ** 30, /^gi?b?$/],
  [2 ** 40, /^ti?b?$/],
];

function createQuantitySchema(units: Units, expectedText: string, maxAmount: number, requiresUnit = false) {
  const formatError = (issue: { input?: unknown }): string =>
    `expected ${expectedText}, got ${JSON.stringify(issue.input ?? null).slice(0, 200)}`;
  return z.union([z.number(), z.string()], { error: formatError }).transform((input, context) => {
    const [, digits, unit = '?'] = /^(\d+(?:\.\d+)?)\s*([a-z]*)$/.exec(String(input).trim().toLowerCase()) ?? [];
    const exactAmount =
      Number(digits) * (unit === '' && !requiresUnit ? 1 : (units.find(([, names]) => names.test(unit))?.[0] ?? NaN));
    const amount = Math.round(exactAmount);
    const hasValidPrecision = units.length > 0 || !digits?.includes('.');
    if (!(hasValidPrecision && amount >= 1 && amount <= maxAmount))
      context.issues.push({ code: 'custom', input, message: formatError({ input }) });
    return amount;
  });
}

/** In milliseconds. The maximum is that of setTimeout(). */
export const durationSchema = createQuantitySchema(
  DURATION_UNITS,
  'a time from 1ms to 24d, such as 30s or 10m',
  24 * DAY_MS,
);
/** In milliseconds. The unit is required, since `7` is more likely to mean days than milliseconds. */
export const retentionPeriodSchema = createQuantitySchema(
  DURATION_UNITS,
  'a time with a unit, up to 3650d, such as 12h or 30d',
  3650 * DAY_MS,
  true,
);
export const sizeSchema = createQuantitySchema(SIZE_UNITS, 'a positive size, such as 512MB or 4GB', 2 ** 50);
export const countSchema = createQuantitySchema([], `an integer from 1 to ${2 ** 22}`, 2 ** 22);

function formatQuantity(amount: number, units: [string, number][]): string {
  const [unit, scale] = units.find(([, scale]) => amount % scale === 0) ?? ['', 1];
  return `${amount / scale}${unit}`;
}

export const formatDuration = (durationMs: number): string =>
  formatQuantity(durationMs, [['h', 36e5], ['m', 6e4], ['s', 1e3], ['ms', 1]]); // prettier-ignore

export const formatSize = (byteCount: number): string =>
  formatQuantity(byteCount, [['GB', 2 ** 30], ['MB', 2 ** 20], ['KB', 2 ** 10], ['B', 1]]); // prettier-ignore

export const limitsSchema = z.strictObject({
  wallTime: durationSchema.optional().describe('The maximum elapsed time, such as 30s or 10m.'),
  cpuTime: durationSchema.optional().describe("The maximum total CPU time of the job's processes."),
  memory: sizeSchema.optional().describe('The maximum total memory, such as 512MB. A job that exceeds it is killed.'),
  processes: countSchema.optional().describe('The maximum number of processes and threads. More fail with EAGAIN.'),
  output: sizeSchema.optional().describe('The maximum output in a result. Streamed output is not truncated.'),
  disk: sizeSchema.optional().describe('The maximum scratch and staged data. Further writes fail with ENOSPC.'),
});

export type Limits = Readonly<Required<z.output<typeof limitsSchema>>>;
