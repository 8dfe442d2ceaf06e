import { totalmem } from 'node:os';
import { z } from 'zod';
import { validateReferences } from '../../access/reference-validation.ts';
import { admissionShape } from '../../access/schema.ts';
import { auditSchema } from '../../audit/schema.ts';
import { countSchema, durationSchema, retentionPeriodSchema, sizeSchema } from '../../common/protocol/quantities.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { backendName } from '../../common/protocol/requests.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { type ParsedDocument, parseDocumentFile } from '../../policy/document.ts';
import { absolutePathSchema, networkConfigSchema } from '../../policy/network/schema.ts';
import { redactionPatternSchema, vaultConfigSchema } from '../../policy/secrets/schema.ts';

/** Makes `schema` parse a missing section as `{}`, so that its defaults apply. */
const withDefaults = <T extends z.ZodType<unknown, object>>(schema: T) => schema.prefault({} as never);

const getHostMemory = (): number => Math.min(totalmem(), process.constrainedMemory() || Infinity);

const REBUILDABLE_NAMES = [
  ...['node_modules', '.next', '.nuxt', '.turbo', '.parcel-cache', '.svelte-kit', '.gradle'],
  ...['.venv', '__pycache__', '.pytest_cache', '.mypy_cache', '.ruff_cache', '.tox'],
];

const sectionsSchema = z.strictObject({
  $schema: z.string().optional().describe('The URL of this JSON Schema, for editors.'),
  ceiling: withDefaults(
    z.strictObject({
      jobs: countSchema.default(64).describe('The maximum number of concurrent jobs.'),
      queue: z.int().min(0).default(1024).describe('The maximum number of queued jobs. Further requests get BUSY.'),
      sandboxes: countSchema.default(1000).describe('The maximum number of open sandboxes and sessions.'),
      memory: sizeSchema
        .default(() => Math.floor(0.75 * getHostMemory()))
        .describe('The memory limit for all jobs. Default: 75% of host memory.'),
    }),
  ).describe('Daemon-wide limits.'),
  idleExit: durationSchema.prefault('10m').describe('The idle timeout of an autostarted daemon.'),
  logLevel: z.enum(['debug', 'info', 'warn', 'error', 'silent']).default('info').describe('The daemon log level.'),
  backends: withDefaults(
    z.strictObject({
      pin: backendName.optional().describe('The only backend that may be used.'),
      bubblewrap: withDefaults(z.strictObject({ path: absolutePathSchema.optional() })),
      firejail: withDefaults(z.strictObject({ path: absolutePathSchema.optional() })),
    }),
  ).describe('Backend selection, and overrides for the paths of backend executables.'),
  network: withDefaults(networkConfigSchema).describe("The gateway's upstream connections."),
  vault: withDefaults(vaultConfigSchema).describe("The location of the vault's encryption key."),
  redact: z
    .array(redactionPatternSchema)
    .default([])
    .describe('Regular expressions to redact in the daemon log and the audit log.'),
  audit: auditSchema.describe('Content capture and retention for the audit log.'),
  history: withDefaults(
    z.strictObject({
      maxAge: retentionPeriodSchema.prefault('7d').describe('How long a change can be undone.'),
      maxSize: sizeSchema.prefault('10GB').describe('The maximum size of the saved files, over all workspaces.'),
      rebuildable: z
        .array(z.string().regex(/^(?:[^/*]+|\*)$/, 'expected "*", or a directory name with no slash or wildcard'))
        .default(REBUILDABLE_NAMES)
        .describe('Directory names whose saved files are evicted first, and need not be saved. "*" is every path.'),
    }),
  ).describe('Retention of the files that are saved for undo.'),
  caches: withDefaults(
    z.strictObject({
      maxSize: sizeSchema.prefault('20GB').describe('The maximum size over all principals and workspaces.'),
    }),
  ).describe('The downloads and persistent directories that are kept between jobs.'),
  sharedSocket: z
    .strictObject({ path: absolutePathSchema, gid: z.int().min(0) })
    .optional()
    .describe('A second socket, at `path`, to which members of the group `gid` can connect.'),
  ...admissionShape,
});

export const configSchema = sectionsSchema
  .superRefine(validateReferences)
  .refine(({ sharedSocket, principals }) => !sharedSocket || principals, {
    path: ['sharedSocket'],
    error: 'requires "principals" with an entry for each user of the socket',
  });

export type Config = z.output<typeof configSchema>;

/** A missing `file` is read as empty, even one that CORDON_CONFIG names, unless `isRequired` (set by `--config`). */
export function loadConfig(file: string, isRequired: boolean): ParsedDocument<Config> & { text: string | undefined } {
  const tracker = new FsDependencyTracker();
  const text = tracker.readText(file);
  if (text === undefined && (isRequired || tracker.resolvePath(file).stats)) {
    throw new Refusal('INVALID_POLICY', `${file}: the configuration file is missing, unreadable or larger than 1 MB.`);
  }
  return { ...parseDocumentFile(configSchema, file, text ?? ''), text };
}
