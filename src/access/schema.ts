import { posix } from 'node:path';
import { z } from 'zod';
import { countSchema, durationSchema } from '../common/protocol/quantities.ts';
import { textSchema } from '../common/protocol/requests.ts';

const NAME_ERROR = 'a name must be a letter followed by up to 63 letters, digits, "_" or "-"';
const nameSchema = z.string().regex(/^[A-Za-z][\w-]{0,63}$/, NAME_ERROR);
const nameListSchema = z.array(textSchema.min(1)).default([]);
const roleSchema = z.enum(['owner', 'approver', 'agent']);
const absolutePathSchema = textSchema
  .startsWith('/', 'must be an absolute path')
  .transform((path) => posix.resolve(path));

/** Parses to a Map, so that a name from a request can never match a prototype property such as `constructor`. */
const createMapSchema = <T extends z.ZodType>(entrySchema: T) =>
  z
    .record(nameSchema, entrySchema, { error: (issue) => (issue.code === 'invalid_key' ? NAME_ERROR : undefined) })
    .transform((entries) => new Map(Object.entries(entries)));

const budgetSchema = z.strictObject({
  runs: z.int().min(0).optional(),
  wallTime: durationSchema.optional(),
  cpuTime: durationSchema.optional(),
  networkRequests: z.int().min(0).optional(),
  cost: z.number().min(0).optional(),
  repeats: countSchema.optional().describe('The maximum number of runs of one identical call.'),
  per: z
    .enum(['hour', 'day', 'month'])
    .optional()
    .describe('The UTC calendar period after which usage resets to zero. Default: usage never resets.'),
});

const principalSchema = z.strictObject({
  roles: z.array(roleSchema).min(1).default(['agent']),
  uids: z.array(z.int().min(0)).default([]).describe('Peer uids that need no token for this principal.'),
  policies: nameListSchema,
  workspaces: z.array(absolutePathSchema).default([]),
  tools: nameListSchema,
  secrets: nameListSchema,
  tasks: nameListSchema,
  exposePorts: z.boolean().default(false),
  declaredToolsOnly: z.boolean().default(false),
  rateLimit: z.strictObject({ requests: countSchema, per: durationSchema }).optional(),
  concurrency: countSchema.optional(),
  sandboxes: countSchema.default(100),
  budget: budgetSchema.optional(),
});

const toolSchema = z.strictObject({
  description: z.string().min(1),
  arguments: z
    .looseObject({
      type: z.literal('object').default('object'),
      properties: z.record(z.string(), z.unknown()).default({}),
      required: z.array(z.string()).optional(),
      additionalProperties: z.unknown().default(false),
    })
    .prefault({})
    .describe('JSON Schema, draft 2020-12.'),
  argv: z
    .array(
      z.union(
        [textSchema, z.array(textSchema).min(1)],
        'expected a string or a list of strings. Quote numbers and {{name}}',
      ),
    )
    .min(1)
    .optional()
    .describe('A nested list is a group, which is omitted if any of its arguments is absent.'),
  code: z.string().optional(),
  runtime: z.enum(['isolate', 'node', 'python']).optional(),
  policy: textSchema.min(1).default('sealed'),
  workspace: absolutePathSchema.optional(),
  sideEffects: z.enum(['none', 'write', 'destructive']).default('write'),
  cost: z.number().min(0).default(0),
  operations: z.strictObject({ allow: z.array(z.string()).optional(), deny: nameListSchema }).optional(),
  paths: z
    .record(z.string(), z.enum(['read', 'write']))
    .default({})
    .describe('Maps each path argument to the access that the tool needs.'),
  optionLike: nameListSchema.describe(
    'Arguments that may start with "-", "+" or "@", because their position takes no option.',
  ),
});

const approvalsSchema = z.strictObject({
  policies: nameListSchema,
  secrets: nameListSchema,
  allowWrites: z.boolean().default(false).describe('Exempts tools with sideEffects "write" from approval.'),
  allowTools: nameListSchema.describe('Tools that are exempt from approval, even if destructive.'),
  timeout: durationSchema.prefault('5m'),
});

/** The access control sections of the configuration. Refine the complete schema with `validateReferences`. */
export const admissionShape = {
  principals: createMapSchema(principalSchema)
    .optional()
    .describe("The clients that may connect, and their permissions. Default: the daemon's user, with all permissions."),
  tools: createMapSchema(toolSchema)
    .prefault({})
    .describe('Declared tools: fixed commands or code with validated arguments.'),
  approvals: approvalsSchema.prefault({}).describe('The jobs that require approval.'),
  budgets: createMapSchema(budgetSchema).prefault({}).describe('Budgets, by the "task" parameter of a request.'),
};

export type AdmissionConfig = z.output<z.ZodObject<typeof admissionShape>>;
export type PrincipalConfig = z.output<typeof principalSchema>;
export type ToolConfig = z.output<typeof toolSchema>;
export type ApprovalRules = z.output<typeof approvalsSchema>;
export type Budget = z.output<typeof budgetSchema>;
