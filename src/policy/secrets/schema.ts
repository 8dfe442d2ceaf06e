import { z } from 'zod';
import { isSingleAddress } from '../network/destination.ts';
import { absolutePathSchema, createDestinationSchema } from '../network/schema.ts';

/** A secret's name is also the name of the job's variable. */
export const secretNameSchema = z
  .string()
  .regex(/^[A-Za-z_]\w{0,127}$/, 'expected a variable name of up to 128 letters, digits and _, such as API_TOKEN')
  .refine((name) => name !== '__proto__', 'the name __proto__ is reserved');

const secretHostSchema = createDestinationSchema(({ hosts }) =>
  hosts.kind === 'any' || (hosts.kind === 'addresses' && !hosts.ranges.every(isSingleAddress))
    ? 'a secret can be sent only to named hosts, not to * or a range'
    : undefined,
);

/** One value of a policy's `secrets`. */
export const secretGrantSchema = z
  .strictObject({
    hosts: z
      .array(secretHostSchema)
      .default([])
      .describe(
        'The hosts that may receive the value. With no port, each port that network.allow grants for the host.',
      ),
    fromEnv: secretNameSchema
      .optional()
      .describe('An environment variable of the daemon to read instead of the vault.'),
    reveal: z.boolean().optional().describe('Passes the real value to the job.'),
  })
  .refine(({ hosts, reveal }) => reveal === true || hosts.length > 0, {
    error: 'set hosts to the hosts that may receive the secret, or reveal: true to pass its value to the job',
  })
  .refine(({ hosts, reveal }) => !reveal || hosts.length === 0, {
    error: 'a job can send a revealed secret to any host that it can reach, so set hosts or reveal, not both',
  });

export type SecretGrant = z.output<typeof secretGrantSchema>;
export type SecretGrants = Readonly<Record<string, SecretGrant>>;

/** The `vault` section of the daemon's configuration file. */
export const vaultConfigSchema = z.strictObject({
  keyFile: absolutePathSchema
    .optional()
    .describe('Default: CORDON_VAULT_PASSPHRASE if it is set, else a key file created in the state directory.'),
});

export type VaultConfig = z.output<typeof vaultConfigSchema>;

/** An operator's regular expression for redacting the daemon log and the audit log. */
export const redactionPatternSchema = z
  .string()
  .superRefine((input, context) => {
    try {
      new RegExp(input);
    } catch (error) {
      context.issues.push({ code: 'custom', input, message: String(error) });
    }
  })
  .transform((input) => new RegExp(input, 'g'));
