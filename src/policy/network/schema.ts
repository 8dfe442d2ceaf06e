import { isIP } from 'node:net';
import { isAbsolute } from 'node:path';
import { z } from 'zod';
import { countSchema, sizeSchema } from '../../common/protocol/quantities.ts';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import { hasLoopbackRange } from './address-classes.ts';
import { canonicalizeHost, type Destination, parseDestination } from './destination.ts';

/** Creates a schema that canonicalizes a destination. `validateEntry` returns an error message to reject one. */
export function createDestinationSchema(validateEntry: (entry: Destination) => string | undefined) {
  return z
    .string({ error: 'expected a destination, such as api.example.com or "127.0.0.1:5432"' })
    .transform((input, context) => {
      try {
        const entry = parseDestination(input);
        const message = validateEntry(entry);
        if (message) context.issues.push({ code: 'custom', input, message: `${JSON.stringify(input)}: ${message}` });
        return entry.text;
      } catch (error) {
        context.issues.push({ code: 'custom', input, message: getErrorMessage(error) });
        return input;
      }
    });
}

/** The schema of a `network.deny` or `network.noProxy` entry. */
export const destinationSchema = createDestinationSchema(() => undefined);

/** The schema of a `network.allow` entry. */
export const allowedDestinationSchema = createDestinationSchema(({ hosts, port }) =>
  port === '*' && hasLoopbackRange(hosts)
    ? "a loopback entry needs one port, since the other ports are reserved for the job's servers"
    : undefined,
);

/** Omitted limits default to DEFAULT_NETWORK_LIMITS. */
export const networkLimitsSchema = z.strictObject({
  requests: countSchema
    .optional()
    .describe('Connections, plus each further HTTP request that the gateway parses on one.'),
  connections: countSchema.optional().describe('Concurrent connections.'),
  bytes: sizeSchema.optional().describe('Bytes sent and received, such as 2GB.'),
});

export const absolutePathSchema = z.string().refine(isAbsolute, 'expected an absolute path');

const addressSchema = z.string().refine((text) => isIP(text) && canonicalizeHost(text), 'expected an IP address');

/** The `network` section of the daemon's configuration file. */
export const networkConfigSchema = z.strictObject({
  hosts: z
    .record(
      z.string().refine((name) => canonicalizeHost(name), 'expected a host name'),
      z.union([addressSchema.transform((value) => [value]), z.array(addressSchema)], 'expected IP addresses'),
    )
    .default({})
    .describe('Static addresses that override the system resolver. The address guard applies to these addresses too.'),
  proxy: z
    .union([z.url({ protocol: /^https?$/ }), z.literal(false)], { error: 'expected an http or https URL, or false' })
    .optional()
    .describe("Default: the daemon's HTTPS_PROXY. false disables the proxy."),
  proxyResolves: z
    .boolean()
    .default(false)
    .describe('Sends the proxy host names instead of checked addresses, so the proxy chooses the address.'),
  noProxy: z.array(destinationSchema).optional().describe("Default: the daemon's NO_PROXY."),
  caFiles: z
    .array(absolutePathSchema)
    .default([])
    .describe("PEM files, trusted in addition to the system's store, NODE_EXTRA_CA_CERTS and SSL_CERT_FILE."),
});

export type NetworkConfig = z.output<typeof networkConfigSchema>;
