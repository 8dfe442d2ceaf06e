export interface CommandRequest {
  readonly argv?: readonly string[] | undefined;
  readonly shell?: string | undefined;
  readonly code?: string | undefined;
  readonly tool?: string | undefined;
  readonly arguments?: unknown;
}

const quoteArgument = (argument: string): string =>
  /^[\w=/.,:+@%-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`;

/** Formats a job's request as a shell command line. */
export function formatCommandLine({ argv = [], shell, code, tool, arguments: toolArguments }: CommandRequest): string {
  if (tool !== undefined) return toolArguments === undefined ? tool : `${tool} ${JSON.stringify(toolArguments)}`;
  return shell ?? code ?? argv.map(quoteArgument).join(' ');
}
