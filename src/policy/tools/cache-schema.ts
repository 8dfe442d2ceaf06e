/** The `caches` of a tool in sandbox-profiles/baselines/tools.yaml, which describes each key. */
import { Minimatch } from 'minimatch';
import { z } from 'zod';

const globsSchema = z.array(z.string().transform((glob) => new Minimatch(glob, { dot: true }))).default([]);

export const cacheSchema = z.strictObject({
  name: z.string().regex(/^[a-z][a-z-]*$/),
  path: z.string().startsWith('~/'),
  macosPath: z.string().startsWith('~/').optional(),
  rootPath: z.string().startsWith('/').optional(),
  relocations: z.array(z.string().regex(/^(?:\$\w+|[\w-]+:[\w-]+)(?:\/.+)?$/)).default([]),
  volumeName: z.string().optional(),
  pathSettings: z
    .array(
      z.strictObject({ file: z.string().startsWith('~/'), format: z.enum(['yaml', 'ini', 'yarnrc']), key: z.string() }),
    )
    .default([]),
  pathVariable: z.string().optional(),
  relocationVariable: z.string().optional(),
  parentVariable: z.string().optional(),
  imports: globsSchema,
  indexes: z.array(z.string().regex(/^[^/*]*\*?[^/*]*$/)).default([]),
  excludes: globsSchema,
  metadata: globsSchema,
});

export type CacheDefinition = z.output<typeof cacheSchema>;
