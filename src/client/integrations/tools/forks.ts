import { z } from 'zod';
import type { AgentSession } from '../agent-session.ts';
import { defineTool, type ModelTool } from './tool.ts';

/** Creates the tools with which a model keeps several attempts, each in its own staged sandbox. */
export const createForkTools = (session: AgentSession): ModelTool[] => [
  defineTool({
    name: 'create_fork',
    description:
      'Copies the current sandbox with its staged changes, for an independent attempt. Processes, variables and ' +
      'scratch files are not copied. The current sandbox stays selected: select_sandbox switches to the fork.',
    sideEffects: 'write',
    input: {},
    output: z.object({ sandbox: z.string(), parent: z.string() }),
    call: () =>
      session.withEditLock(async () => {
        const parent = session.sandbox.id;
        const sandbox = await session.forkSandbox();
        return { text: `Created sandbox ${sandbox}, a fork of ${parent}.`, data: { sandbox, parent } };
      }),
  }),
  defineTool({
    name: 'select_sandbox',
    description: "Makes all later tool calls use this sandbox. The other sandboxes' processes keep running.",
    sideEffects: 'write',
    input: { sandbox: z.string().describe('The sandbox or the parent from create_fork') },
    output: z.object({ sandbox: z.string() }),
    call: ({ sandbox }) =>
      session.withEditLock(() => {
        session.selectSandbox(sandbox);
        return Promise.resolve({ text: `Selected sandbox ${sandbox}.`, data: { sandbox } });
      }),
  }),
];
