import { z } from 'zod';
import { countChanges } from '../../../common/change-summary.ts';
import type { AgentSession } from '../agent-session.ts';
import { abbreviateChanges } from '../render.ts';
import { renderRestoredPaths, skippedSchema } from './history.ts';
import { changeSummarySchema } from './jobs.ts';
import { defineTool, type ModelTool } from './tool.ts';

export function createCheckpointTools(session: AgentSession): ModelTool[] {
  const { maxLength } = session.options;
  return [
    defineTool({
      name: 'create_checkpoint',
      description:
        "Records the state of the workspace's files, for rollback_to_checkpoint. It does not record processes, " +
        'variables or scratch files.',
      sideEffects: 'write',
      input: {},
      output: z.object({ checkpoint: z.string() }),
      async call() {
        const checkpoint = await session.withEditLock(() => session.withSandbox((sandbox) => sandbox.checkpoint()));
        return { text: `Created checkpoint ${checkpoint}.`, data: { checkpoint } };
      },
    }),
    defineTool({
      name: 'rollback_to_checkpoint',
      description:
        'Reverts all your changes to the workspace since a checkpoint. It may kill running processes: the result ' +
        'gives their number.',
      sideEffects: 'destructive',
      input: { checkpoint: z.string().describe('From create_checkpoint') },
      output: z.object({
        changes: changeSummarySchema,
        skipped: skippedSchema,
        stopped: z.int().describe('The number of killed commands'),
      }),
      async call({ checkpoint }) {
        const result = await session.withEditLock(() => session.withSandbox((sandbox) => sandbox.rollback(checkpoint)));
        const changes = abbreviateChanges(result.changes);
        const summary = `Rolled back. Paths changed: ${countChanges(changes)}. Commands killed: ${result.stopped}.`;
        return {
          text: renderRestoredPaths([summary], { changes, skipped: result.skipped }, maxLength),
          data: { ...result, changes },
        };
      },
    }),
  ];
}
