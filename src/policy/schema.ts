import { z } from 'zod';
import { durationSchema, limitsSchema } from '../common/protocol/quantities.ts';
import { textSchema, variableName } from '../common/protocol/requests.ts';
import { allowedDestinationSchema, destinationSchema, networkLimitsSchema } from './network/schema.ts';
import { secretGrantSchema, secretNameSchema } from './secrets/schema.ts';

/** Treats a null value, which YAML gives for a key with no value, as an omitted key. */
const createOptionalSchema = <T extends z.ZodType>(schema: T) =>
  schema.nullish().transform((value) => value ?? undefined);
const createListSchema = <T extends z.ZodType>(item: T) => createOptionalSchema(z.array(item).max(10_000));
const createSectionSchema = <Shape extends z.ZodRawShape>(shape: Shape) => createOptionalSchema(z.strictObject(shape));
const flagSchema = createOptionalSchema(z.boolean());

const VALID_PREFIX_PATTERN = /^!?(?:[^$~!]|~(?:\/|$)|\$WORKSPACE(?:\/|$)|~[^a-z]|\$[^A-Z{])/;

const pathSchema = textSchema
  .min(1)
  .max(4096, { abort: true })
  .regex(VALID_PREFIX_PATTERN, 'only ~ and $WORKSPACE expand, each as the entire first path component')
  .refine((input) => !/^!?\$(?:workspace|home|pwd)\b/.test(input), 'only ~ and $WORKSPACE expand, in upper case')
  .transform((input) => input.replace(/^(!?)\.\/(?=.)/, '$1$WORKSPACE/'));

const grantSchema = pathSchema.refine(
  (input) => !/^!|\*/.test(input),
  'a grant must be a literal path. Patterns belong in hide and protect',
);

const persistSchema = grantSchema.refine(
  (input) => /^~\/+[^/]/.test(input) && !/\/\.\.?(?:\/|$)/.test(input),
  'expected a directory inside the home directory, such as ~/.name, with no "." or ".." component',
);

const patternSchema = pathSchema
  .refine((input) => !/(?:^!?|\/)\.\.(?:\/|$)/.test(input), 'a pattern cannot contain "..". Use an absolute path')
  .refine((input) => !/(?<!\\)\{[^}]*,[^}]*\}/.test(input), 'braces do not expand. Write separate patterns')
  .refine((input) => !/(?<!\\)\\[\w.]/.test(input), 'a backslash escapes a wildcard. Separate directories with "/"')
  .refine((input) => input === input.trim(), 'a pattern cannot start or end with a space');

/** More than two wildcards would allow excessive regex backtracking on a long name. */
const passEntrySchema = variableName.regex(
  /^[^\s$,*]*(?:\*[^\s$,*]*){0,2}$/,
  'expected one name, such as CI or APP_*, with no "$" and at most two wildcards',
);

const portSchema = z.union([z.int().min(1).max(65535), z.literal('*')], 'expected a port, or "*"');
const variableValueSchema = z.union([textSchema, z.number(), z.boolean()], 'expected a string').transform(String);

export const policySchema = z.strictObject({
  $schema: z.string().optional().describe('The URL of this schema, for validation in an editor.'),
  extends: createOptionalSchema(textSchema.min(1).max(4096)).describe(
    "The parent policy: a name, or a path relative to this file. Lists are appended to the parent's. Default: sealed.",
  ),
  filesystem: createSectionSchema({
    read: createListSchema(grantSchema).describe('Files and directories that a job may read. ~ and $WORKSPACE expand.'),
    write: createListSchema(grantSchema).describe('Files and directories that a job may read and write.'),
    persist: createListSchema(persistSchema).describe(
      "Directories in the job's home directory that start empty and are kept, for each principal and workspace.",
    ),
    hide: createListSchema(patternSchema).describe(
      '.gitignore patterns of paths that a job can neither read nor write. Overrides any grant.',
    ),
    hideUncommitted: createListSchema(patternSchema).describe(
      'Like hide, but exempts a file that is in HEAD or that a job wrote.',
    ),
    protect: createListSchema(patternSchema).describe(
      '.gitignore patterns of paths that a job can read, but not write, rename or remove.',
    ),
    hideCredentials: flagSchema.describe(
      "Hides small untracked files whose content is a credential, and the credentials in a repository's config.",
    ),
    protectGit: flagSchema.describe('Protects the config and hooks of every repository.'),
    toolchains: flagSchema.describe("Grants the toolchains on the caller's PATH."),
  }).describe('File system access rules.'),
  network: createSectionSchema({
    allow: createListSchema(allowedDestinationSchema).describe(
      'Destinations, such as api.example.com or *.example.org:8443. No port means 80 and 443.',
    ),
    deny: createListSchema(destinationSchema).describe('Destinations to deny. Overrides allow.'),
    registries: flagSchema.describe("Allows the registries that the user's package managers are set to use."),
    sockets: createListSchema(grantSchema).describe("The host's Unix sockets that a job may connect to."),
    expose: createListSchema(portSchema).describe(
      "Sandbox ports that may be exposed on the host's loopback interface.",
    ),
    limits: createOptionalSchema(networkLimitsSchema).describe('Traffic limits over the lifetime of a sandbox.'),
  }).describe('Network access. Default: none.'),
  env: createSectionSchema({
    pass: createListSchema(passEntrySchema).describe("Names of the caller's variables to pass. * is a wildcard."),
    set: createOptionalSchema(z.record(variableName, variableValueSchema)).describe('Variables to set.'),
  }).describe("A job's environment."),
  secrets: createOptionalSchema(z.record(secretNameSchema, secretGrantSchema)).describe(
    'Secrets, by variable name. The job receives a placeholder.',
  ),
  node: createSectionSchema({
    allow: createListSchema(z.enum(['childProcess', 'worker', 'addons', 'wasi'])).describe(
      'Node permissions to grant besides file access.',
    ),
  }).describe("Node's permission model, for code in the node runtime. It applies in addition to the sandbox."),
  limits: createOptionalSchema(
    limitsSchema.extend({
      sessionTime: durationSchema
        .optional()
        .describe('Replaces wallTime for sessions, terminals and background processes.'),
    }),
  ).describe('Resource limits of a job. A request can lower a limit, never raise it.'),
});

export type PolicyDocument = z.output<typeof policySchema>;
