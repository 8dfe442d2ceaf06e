/** The `settings` and `registries` of a tool in sandbox-profiles/baselines/tools.yaml, which describes each key. */
import { z } from 'zod';

const stringListSchema = z.array(z.string()).default([]);

/** Compiles setting names, in which * matches any text. */
const keysSchema = stringListSchema.transform(
  (keys) => new RegExp(`^(?:${keys.map((key) => key.replace(/(?<!\\)\*/g, '.*')).join('|') || '(?!)'})$`),
);

const sourceSchema = z.strictObject({
  paths: z.array(z.string()).min(1),
  unless: z.string().optional(),
});

const fileSchema = z.strictObject({
  path: z.string(),
  macosPath: z.string().optional(),
  variable: z.string().optional(),
  format: z.enum(['ini', 'python-ini', 'yaml', 'yarnrc', 'toml', 'go-env', 'xml', 'properties', 'gradle-script']),
  baseDirectory: z.string().optional(),
  arrays: z.enum(['replace', 'prepend', 'append']).default('replace'),
  sources: z.array(
    z.union([z.string().transform((path): z.output<typeof sourceSchema> => ({ paths: [path] })), sourceSchema]),
  ),
});

export const settingsSchema = z.strictObject({
  variablePrefix: z.string().default(''),
  files: z.array(fileSchema).default([]),
  hasCustomKeys: z.boolean().default(false),
  ignored: keysSchema,
  storage: keysSchema,
  inputs: keysSchema,
});

const defaultSchema = z.strictObject({
  files: z.array(z.string()),
  zipEntry: z.string().optional(),
  pattern: z.string().transform((source) => new RegExp(source, 'gm')),
});

export const registriesSchema = z.strictObject({
  indexes: keysSchema,
  downloads: keysSchema,
  offline: keysSchema,
  inherits: z.string().optional(),
  defaults: z.array(defaultSchema).default([]),
  replacedBy: keysSchema,
  hasWrapper: z.boolean().default(false),
});

export type SettingsDefinition = z.output<typeof settingsSchema>;
export type FileDefinition = z.output<typeof fileSchema>;
export type DefaultRegistryDefinition = z.output<typeof defaultSchema>;
