import { z } from 'zod';
import { ignoreError } from '../../common/protocol/refusal.ts';
import type { GuestMessage } from '../../common/guest-messages.ts';
import { isTooDeep } from '../../common/protocol/json-depth.ts';
import type { Json } from '../../common/protocol/wire.ts';

const jsonSchema = z.custom<Json>((value) => value !== undefined && !isTooDeep(value));
const nonNegativeSchema = z.number().min(0);

const guestMessageSchema: z.ZodType<GuestMessage> = z.compile(
  z.discriminatedUnion('type', [
    z.object({ type: z.literal('ready') }),
    z.object({ type: z.literal('tool'), call: z.int(), name: z.string().max(64), args: jsonSchema }),
    z.object({
      type: z.literal('done'),
      outcome: z.enum(['exited', 'threw', 'memory', 'interrupted']),
      value: jsonSchema,
      error: z.object({ name: z.string(), message: z.string(), stack: z.string() }).nullable(),
      images: z.array(z.object({ mimeType: z.literal('image/png'), data: z.base64() })),
      reusable: z.boolean(),
      exitCode: z.int().min(0).max(255).optional(),
      cpuTime: nonNegativeSchema,
      peakMemory: nonNegativeSchema,
    }),
  ]),
);

/** Returns undefined if `line` is not a valid guest message. */
export function parseGuestMessage(line: string): GuestMessage | undefined {
  return ignoreError(() => guestMessageSchema.parse(JSON.parse(line)));
}
