import { Minimatch } from 'minimatch';
import { z } from 'zod';
import { isMac } from '../common/platform.ts';
import { isWithin } from '../os/paths.ts';
import { loadBuiltInDocument } from './built-in-documents.ts';

const stringListSchema = z.array(z.string());
const reasonSchema = z.string().min(1);
const regexSchema = z.string().transform((source) => new RegExp(source));
const argumentIndexSchema = z.int().min(0).max(5);

const pathGroupsSchema = z
  .array(z.strictObject({ paths: stringListSchema, reason: reasonSchema }))
  .transform((groups) => groups.flatMap((group) => group.paths));
const keyGroupsSchema = z
  .array(z.strictObject({ keys: stringListSchema, reason: reasonSchema }))
  .transform((groups) => new Set(groups.flatMap((group) => group.keys)));
const conditionSchema = z.strictObject({
  argument: argumentIndexSchema,
  mask: z.int().optional(),
  differs: z.boolean().optional(),
  equals: z.int(),
});
const syscallGroupSchema = z.strictObject({
  syscalls: stringListSchema,
  when: z.array(conditionSchema).default([]),
  reason: reasonSchema,
});
const syscallGroupsSchema = z.array(syscallGroupSchema);

const BASELINE_SCHEMAS = {
  system: z.strictObject({
    directories: pathGroupsSchema,
    entries: pathGroupsSchema,
    scratch: stringListSchema,
    // The remaining keys are unused on macOS.
    devices: pathGroupsSchema.default([]),
    proc: pathGroupsSchema.default([]),
    harmlessWrites: pathGroupsSchema.default([]),
    harmlessReads: pathGroupsSchema.default([]),
    settings: pathGroupsSchema.default([]),
    excludedFromAddition: pathGroupsSchema.default([]),
    disposable: pathGroupsSchema.default([]),
  }),
  toolchains: z.strictObject({
    programs: stringListSchema,
    toolchains: z.array(
      z.strictObject({
        name: z.string(),
        directory: z.string(),
        marker: z.union([z.string().transform((marker) => [marker]), stringListSchema]).default(['.']),
        grant: stringListSchema,
        hide: stringListSchema.default([]),
        isProjectLocal: z.boolean().default(false),
        reason: reasonSchema,
      }),
    ),
  }),
  git: z.strictObject({
    writable: stringListSchema,
    sequencerFiles: z.record(z.string(), regexSchema),
    commandKeys: keyGroupsSchema,
    hooks: stringListSchema,
    allowedKeys: keyGroupsSchema,
    omittedKeys: keyGroupsSchema,
    identitySections: stringListSchema,
    recordedSections: stringListSchema,
    fileKeys: keyGroupsSchema,
    programKeys: keyGroupsSchema,
  }),
  credentials: z.strictObject({
    dotenvFiles: regexSchema,
    settingsFiles: stringListSchema,
    copySuffixes: stringListSchema,
    content: z.strictObject({
      minBytes: z.int(),
      maxBytes: z.int(),
      markers: stringListSchema,
      dotenvMarkers: stringListSchema,
      listedNames: stringListSchema,
    }),
  }),
  seccomp: z.strictObject({
    allow: syscallGroupsSchema,
    reported: syscallGroupsSchema,
    refuse: syscallGroupsSchema,
    refuseForRoot: syscallGroupsSchema,
    launcherOnly: syscallGroupsSchema,
    job: z.array(
      syscallGroupSchema.extend({
        architecture: z.enum(['x64', 'arm64']).optional(),
        where: z.array(
          z.enum(['always', 'fileRules', 'readOnlyRules', 'hostFiles', 'noNamespaces', 'noTruncate', 'noUnixSockets']),
        ),
        answer: z.enum(['broker', 'success', 'EACCES', 'ENODEV', 'ENOSYS', 'ENOTTY', 'EOPNOTSUPP', 'EPERM']),
      }),
    ),
  }),
};

export function loadBaseline<T>(name: string, schema: z.ZodType<T>): T {
  return loadBuiltInDocument(schema, `baselines/${name}.yaml`).value;
}

export const loadMacosSystemBaseline = (): z.infer<typeof BASELINE_SCHEMAS.system> =>
  loadBaseline('system-macos', BASELINE_SCHEMAS.system);

/** The rules that apply under every policy, from sandbox-profiles/baselines. */
export const BASELINE = {
  system: isMac ? loadMacosSystemBaseline() : loadBaseline('system', BASELINE_SCHEMAS.system),
  toolchains: loadBaseline('toolchains', BASELINE_SCHEMAS.toolchains),
  git: loadBaseline('git', BASELINE_SCHEMAS.git),
  credentials: loadBaseline('credentials', BASELINE_SCHEMAS.credentials),
  seccomp: loadBaseline('seccomp', BASELINE_SCHEMAS.seccomp),
};

type PathListName = 'harmlessWrites' | 'harmlessReads' | 'settings' | 'excludedFromAddition' | 'disposable';
const pathListPatterns = new Map<PathListName, Minimatch[]>();

/** Returns true if `path` matches a list of the system baseline. Each list is compiled at its first use. */
export function matchesPathList(name: PathListName, { account }: { account: { home: string } }, path: string): boolean {
  const abbreviatedPath = isWithin(path, account.home) ? `~${path.slice(account.home.length)}` : path;
  return pathListPatterns
    .getOrInsertComputed(name, () => BASELINE.system[name].map((pattern) => new Minimatch(pattern, { dot: true })))
    .some((pattern) => pattern.match(abbreviatedPath));
}
