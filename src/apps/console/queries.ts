import { z } from 'zod';
import { tailRecords, verifyAuditLog } from '../../audit/readers.ts';
import type { Cordon } from '../../client/cordon.ts';
import { requestHealth } from '../../client/dial.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { validateInput } from '../../common/protocol/validation.ts';
import type { Queries } from './api.ts';
import type { DaemonFiles } from './files.ts';
import { readJobHistory } from './history.ts';

export interface QueryContext {
  readonly socket: string;
  readonly cordon: Cordon;
  readonly files: DaemonFiles;
}

type QueryName = keyof Queries;
type QueryResult<Name extends QueryName> = Promise<Queries[Name][1]>;
type QueryHandler<Name extends QueryName> = (context: QueryContext, params: Queries[Name][0]) => QueryResult<Name>;

const NO_PARAMS = z.strictObject({});
const DECISION_FIELDS = { approval: z.string(), fingerprint: z.string(), approve: z.boolean() };

async function importProfileModule({ files }: QueryContext): Promise<typeof import('../profile/index.ts')> {
  await files.authorize();
  return import('../profile/index.ts');
}

/** Every query that the page can send. None runs a job, and only `decide` changes state. */
const QUERY_DEFINITIONS: { [Name in QueryName]: [z.ZodType<Queries[Name][0]>, QueryHandler<Name>] } = {
  health: [
    NO_PARAMS,
    async ({ socket }) => (await requestHealth(socket)) ?? Promise.reject(new Error(`no daemon at ${socket}`)),
  ],
  history: [NO_PARAMS, async ({ files }) => readJobHistory(await files.getAuditLogDirectory())],
  decide: [
    z.strictObject({ ...DECISION_FIELDS, message: z.string().optional() }),
    ({ cordon }, decision) => cordon.call('approvals.decide', decision),
  ],
  budgets: [NO_PARAMS, ({ cordon }) => cordon.budgets()],
  staged: [NO_PARAMS, async ({ cordon }) => (await cordon.sandboxes()).filter(({ writes }) => writes === 'staged')],
  changes: [z.strictObject({ sandbox: z.string() }), ({ cordon }, { sandbox }) => cordon.sandbox(sandbox).changes()],
  diff: [
    z.strictObject({ sandbox: z.string(), paths: z.array(z.string()).optional() }),
    ({ cordon }, { sandbox, paths }) => cordon.sandbox(sandbox).diff(paths),
  ],
  auditLog: [
    z.strictObject({ text: z.string().optional(), type: z.string().optional(), count: z.int().min(1).max(1000) }),
    async ({ files }, { count, ...filter }) =>
      (await tailRecords(await files.getAuditLogDirectory(), count, filter)).reverse(),
  ],
  verify: [
    NO_PARAMS,
    async ({ files }) => {
      const { records, problems } = await verifyAuditLog(await files.getAuditLogDirectory(), {});
      return { records, problems: problems.map(({ message }) => message) };
    },
  ],
  policies: [
    NO_PARAMS,
    async (context) => ({ names: (await importProfileModule(context)).listPolicyNames(), workspace: process.cwd() }),
  ],
  profile: [
    z.strictObject({ policy: z.string(), workspace: z.string() }),
    async (context, { policy, workspace }) => {
      const profile = await importProfileModule(context);
      // Accepts only a policy name: a path would let the page read part of any file through a parse error.
      if (!profile.listPolicyNames().includes(policy)) throw new Refusal('NOT_FOUND', `Unknown policy "${policy}".`);
      if (workspace && !workspace.startsWith('/'))
        throw new Refusal('INVALID_REQUEST', `workspace must be an absolute path, not "${workspace}".`);
      using resolvedPolicy = await profile.resolveUserPolicy(policy, workspace || undefined);
      return profile.getProfileSections(profile.compileProfileListing(resolvedPolicy));
    },
  ],
};

export const isQuery = (name: string): name is QueryName => Object.hasOwn(QUERY_DEFINITIONS, name);

export function runQuery<Name extends QueryName>(context: QueryContext, name: Name, body: unknown): QueryResult<Name> {
  const [schema, handler] = QUERY_DEFINITIONS[name];
  const params = validateInput(schema, body, ({ message }) => new Refusal('INVALID_REQUEST', `${name}: ${message}`));
  return handler(context, params);
}
