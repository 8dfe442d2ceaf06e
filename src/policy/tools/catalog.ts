/** The tools of sandbox-profiles/baselines/tools.yaml. */
import { z } from 'zod';
import { loadBaseline } from '../baselines.ts';
import { cacheSchema } from './cache-schema.ts';
import { registriesSchema, settingsSchema } from './settings/schema.ts';

const variablesSchema = z.array(z.string().regex(/^\w+\*?$/)).default([]);

const toolSchema = z.strictObject({
  name: z.string(),
  programs: z.array(z.string()).default([]),
  settings: settingsSchema.optional(),
  registries: registriesSchema.optional(),
  variables: variablesSchema,
  caches: z.array(cacheSchema).default([]),
});

export type Tool = z.output<typeof toolSchema>;

const catalog = loadBaseline('tools', z.strictObject({ variables: variablesSchema, tools: z.array(toolSchema) }));

export const TOOLS: readonly Tool[] = catalog.tools;

/** The names and wildcards of every variable that configures a tool. */
export const TOOL_VARIABLE_NAMES: readonly string[] = [catalog, ...TOOLS].flatMap(({ variables }) => variables);
