import { z } from 'zod';
import type { ToolInfo } from '../../../common/protocol/access.ts';
import { validateInput } from '../../../common/protocol/validation.ts';
import { createInvalidRequestError } from '../edit.ts';

export interface Reply<Data = Record<string, unknown>> {
  /** The result as text, for the model. */
  text: string;
  /** The result as structured data. Absent for a refusal. */
  data?: Data;
  images?: { mimeType: string; data: string }[];
  failed?: boolean;
}

/** Per-call context from the framework. The model cannot set it. */
export interface ToolCallContext {
  signal?: AbortSignal | undefined;
  traceparent?: string | undefined;
}

type ToolMetadata = Pick<ToolInfo, 'name' | 'description' | 'sideEffects'>;

/** A framework-independent tool. */
export interface ModelTool extends ToolMetadata, Pick<ToolInfo, 'arguments'> {
  output: z.ZodObject;
  /** True if the tool runs a job, which can connect to the hosts in the policy's `network.allow`. */
  runsJob: boolean;
  /** Validates `args`. `onWait` receives the reason when the call starts to wait, and undefined when it resumes. */
  call(args: unknown, context?: ToolCallContext, onWait?: (reason: string | undefined) => void): Promise<Reply>;
}

interface ToolDefinition<Input extends z.ZodRawShape, Output extends z.ZodObject> extends ToolMetadata {
  runsJob?: boolean;
  input: Input;
  output: Output;
  call: (args: z.output<z.ZodObject<Input>>, context: ToolCallContext) => Promise<Reply<z.output<Output>>>;
}

/** The limit on all images of one reply, which must fit in an MCP client's 10 MB message limit. */
export const MAX_IMAGE_BYTES = 5 * 2 ** 20;

export const describePage = (nextOffset: number, entryCount: number): string =>
  `Entries: ${entryCount}.${nextOffset < entryCount ? ` For more, list from offset ${nextOffset}.` : ''}`;

export function defineTool<Input extends z.ZodRawShape, Output extends z.ZodObject>(
  definition: ToolDefinition<Input, Output>,
): ModelTool {
  const { input, call, runsJob = false, ...metadata } = definition;
  const schema = z.strictObject(input);
  const parseArguments = (args: unknown): z.output<typeof schema> =>
    validateInput(schema, args ?? {}, ({ message }) => createInvalidRequestError(message));
  return {
    ...metadata,
    runsJob,
    arguments: z.toJSONSchema(schema, { io: 'input' }),
    call: (args, context = {}) => call(parseArguments(args), context),
  };
}
