import { z } from 'zod';
import { DAY_MS } from './retention.ts';

const RETENTION_ERROR = 'expected a number of days, such as 90d, or "forever"';

/** The configuration's `audit` section. A segment covers at most one day, so retention is in days. */
export const auditSchema = z
  .strictObject({
    captureContent: z
      .boolean()
      .optional()
      .describe(
        'Unset: stores redacted commands, and only sizes and keyed hashes of input and output. True: stores both as redacted text. False: neither.',
      ),
    retention: z
      .string(RETENTION_ERROR)
      .regex(/^(?:[1-9]\d{0,4} ?(?:[dD]|days?)|forever)$/, RETENTION_ERROR)
      .transform((text) => (text === 'forever' ? Infinity : parseInt(text) * DAY_MS))
      .prefault('90d')
      .describe('The retention period of non-security records: a number of days, such as 90d, or forever.'),
  })
  .prefault({});
