import { z } from 'zod';
import { formatFoldedCount } from '../../../common/change-summary.ts';
import type { Change, Denial } from '../../../common/protocol/results.ts';
import type { AgentSession } from '../agent-session.ts';
import { truncateMiddle, MAX_DENIALS, renderSections } from '../render.ts';
import { denialSchema } from './jobs.ts';
import { defineTool, type ModelTool, type Reply } from './tool.ts';

const MAX_LISTED_CHANGES = 200;
const pathsSchema = z.array(z.string()).min(1).optional();
export const pathsInput = {
  paths: pathsSchema.describe('Files or directories, relative to the workspace. Default: all'),
};
const changeSchema = z.object({
  path: z.string(),
  kind: z.string(),
  count: z.int().optional().describe('For a git-ignored directory, the number of changes in it'),
});
const changesSchema = z.object({
  total: z.int(),
  changes: z.array(changeSchema).describe(`The first ${MAX_LISTED_CHANGES}`),
  withheld: z.array(denialSchema).describe('Changes that the policy does not allow to be applied'),
});

type ChangesReply = Reply<z.output<typeof changesSchema>>;

const formatChange = (change: Change): string =>
  `${change.kind} ${JSON.stringify(change.path)}${formatFoldedCount(change)}`;

export function createChangeTools(session: AgentSession, allowApply: boolean): ModelTool[] {
  const { maxLength } = session.options;
  const createReply = (label: string, changes: Change[], withheld: Denial[] = []): ChangesReply => ({
    text: renderSections(
      [`${label}: ${changes.length}.`],
      [
        ['changes', changes.map(formatChange).join('\n')],
        ['withheld', withheld.map(({ target, hint }) => `${JSON.stringify(target)}: ${hint}`).join('\n')],
      ],
      { maxLength },
    ),
    data: {
      total: changes.length,
      changes: changes.slice(0, MAX_LISTED_CHANGES),
      withheld: withheld.slice(0, MAX_DENIALS),
    },
  });

  const reviewTools = [
    defineTool({
      name: 'list_changes',
      description: `Lists your changes to the workspace. They are staged: the host is unchanged until ${allowApply ? 'you apply' : 'the operator applies'} them.`,
      sideEffects: 'none',
      input: {},
      output: changesSchema,
      call: async () => createReply('Staged changes', await session.withSandbox((sandbox) => sandbox.changes())),
    }),
    defineTool({
      name: 'diff_changes',
      description: 'Shows your staged changes as a patch.',
      sideEffects: 'none',
      input: pathsInput,
      output: z.object({ patch: z.string().describe('Untrusted') }),
      async call(args) {
        const patch = await session.withSandbox((sandbox) => sandbox.diff(args.paths));
        const summary = patch ? 'The staged changes.' : 'Nothing is staged.';
        return {
          text: renderSections([summary], [['patch', patch]], { maxLength }),
          data: { patch: truncateMiddle(patch, maxLength) },
        };
      },
    }),
    defineTool({
      name: 'discard_changes',
      description: 'Discards staged changes. Without paths, also terminates every background process.',
      sideEffects: 'destructive',
      input: pathsInput,
      output: changesSchema,
      call: async (args) =>
        createReply('Discarded', (await session.withSandbox((sandbox) => sandbox.discard(args.paths))).discarded),
    }),
  ];
  const applyTool = defineTool({
    name: 'apply_changes',
    description: 'Copies staged changes to the workspace on the host, or delivers them as a new git branch.',
    sideEffects: 'destructive',
    input: {
      ...pathsInput,
      branch: z
        .string()
        .optional()
        .describe("Creates this branch from your commits and uncommitted changes. The host's work tree is unchanged"),
    },
    output: changesSchema,
    async call(args) {
      const { applied, withheld, branch } = await session.withSandbox((sandbox) => sandbox.apply(args));
      return createReply(branch === undefined ? 'Applied' : 'Created the branch. Changes', applied, withheld);
    },
  });
  return allowApply ? [...reviewTools, applyTool] : reviewTools;
}
