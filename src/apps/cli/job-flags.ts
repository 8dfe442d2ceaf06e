import { realpathSync } from 'node:fs';
import { relative, resolve } from 'node:path';
import { type Command, Option } from 'commander';
import { ignoreError } from '../../common/protocol/refusal.ts';
import type { Params } from '../../common/protocol/requests.ts';
import type { BackendName } from '../../common/protocol/results.ts';
import { createUsageError, parseEnvAssignment, parseNonEmpty } from './arguments.ts';
import type { JsonFlag } from './command.ts';

export interface ConfinementFlags {
  policy?: string;
  workspace?: string;
  backend?: BackendName;
}

type TargetFlags = ConfinementFlags & { sandbox?: string };

export interface JobFlags extends JsonFlag, TargetFlags {
  timeout?: string;
  memory?: string;
  cwd?: string;
  task?: string;
  env?: Record<string, string>;
}

type RunParams<Key extends keyof Params<'run'>> = Pick<Params<'run'>, Key>;
type ConfinementParams = RunParams<keyof ConfinementFlags>;

export const withWorkspaceFlag = (command: Command): Command =>
  command.option('-w, --workspace <dir>', 'the workspace directory (default: the current directory)', parseNonEmpty);

export const withConfinementFlags = (command: Command): Command =>
  withWorkspaceFlag(command)
    .option('-p, --policy <name|file>', 'a named policy, or a YAML or JSON file (default: workspace)', parseNonEmpty)
    .option('--backend <name>', 'bubblewrap, firejail, landlock or seatbelt (default: the best available)');

export const withTargetFlags = (command: Command): Command =>
  withConfinementFlags(command).addOption(
    new Option('--sandbox <id>', 'run in an open persistent sandbox').conflicts(['policy', 'workspace', 'backend']),
  );

export const withJobFlags = (command: Command): Command =>
  command
    .option('--cwd <dir>', 'the working directory, relative to the workspace')
    .option('-e, --env <name=value>', 'set an environment variable; may be repeated', parseEnvAssignment)
    .option('-t, --timeout <time>', "wall-time limit, such as 30s; at most the policy's")
    .option('-m, --memory <size>', "memory limit, such as 512MB; at most the policy's")
    .option('--task <name>', 'a named budget to charge the job to', parseNonEmpty);

export const withCommandFlags = (command: Command): Command =>
  withJobFlags(command).passThroughOptions().option('-c, --shell <script>', 'run a script with bash -c');

export function getCommandParams(argv: string[], shell: string | undefined): { argv: string[] } | { shell: string } {
  if (shell === undefined && argv.length === 0)
    throw createUsageError('missing command: specify it after --, or use -c SCRIPT');
  if (shell !== undefined && argv.length > 0) throw createUsageError('specify either a command or -c SCRIPT, not both');
  return shell === undefined ? { argv } : { shell };
}

/** Converts a `policy` argument that is a file path to an inline policy that extends the file. */
export const getPolicySource = (policy: string): string | { extends: string } =>
  /\/|\.(ya?ml|json)$/.test(policy) ? { extends: resolve(policy) } : policy;

export function getConfinementParams(flags: ConfinementFlags, needsWorkspace = true): ConfinementParams {
  const { policy, workspace, backend } = flags;
  const hasDefaultWorkspace = policy === undefined ? needsWorkspace : policy !== 'sealed';
  const directory = workspace ?? (hasDefaultWorkspace ? '.' : undefined);
  return { policy: policy && getPolicySource(policy), workspace: directory && resolve(directory), backend };
}

/** Returns the current directory relative to `workspace`, or undefined unless it is a subdirectory. */
function getRelativeCwd(workspace: string): string | undefined {
  // The daemon reports an invalid workspace.
  const path = ignoreError(() => relative(realpathSync(workspace), process.cwd()));
  return !path || path.split('/')[0] === '..' ? undefined : path;
}

export function getJobParams(flags: JobFlags): RunParams<'cwd' | 'env' | 'limits' | 'task'> {
  const { cwd, env, timeout, memory, workspace, task } = flags;
  const limits = (timeout ?? memory) === undefined ? undefined : { wallTime: timeout, memory };
  return { cwd: cwd ?? (workspace === undefined ? undefined : getRelativeCwd(workspace)), env, task, limits };
}

export const getTargetParams = (flags: TargetFlags, needsWorkspace = true): RunParams<keyof TargetFlags> =>
  flags.sandbox === undefined ? getConfinementParams(flags, needsWorkspace) : { sandbox: flags.sandbox };
