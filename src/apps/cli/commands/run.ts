import { type Command, Option } from 'commander';
import { connect, type Cordon } from '../../../client/cordon.ts';
import { getErrorCode } from '../../../common/protocol/refusal.ts';
import type { Addition, Change, RunResult } from '../../../common/protocol/results.ts';
import { createUsageError, parseNonEmpty } from '../arguments.ts';
import { addJsonCommand, type CliCommand } from '../command.ts';
import * as jobFlags from '../job-flags.ts';
import { printJson, printMessage, toJson, writeOutput } from '../output.ts';
import { describeChanges, printDiagnostics } from '../report.ts';
import { runAttached, type AttachedRunResult } from '../run-attached.ts';

export interface RunFlags extends jobFlags.JobFlags {
  shell?: string;
  staged?: boolean;
  session?: boolean;
  sessionName?: string;
  explain?: boolean;
  stdin: boolean;
  pty: boolean;
  encoding?: 'utf8' | 'base64';
}

interface StagedChanges {
  sandbox: string;
  changes: Change[];
}

const MAX_LISTED_CHANGES = 40;
const WALL_TIME_HINT = 'to run a server or an agent under limits.sessionTime instead, use "cordon run --session"';
const SESSION_TIME_HINT = "a session's time limit is the policy's limits.sessionTime, or the remaining budget";
/** `--json` buffers and truncates the output, and a persistent sandbox has its own home directory. */
const SESSION_CONFLICTS = ['json', 'sandbox', 'staged'];

export const withRunFlags = (command: Command): Command =>
  jobFlags
    .withCommandFlags(command)
    .option('-n, --no-stdin', 'do not read standard input; the job reads end-of-file')
    .option('--explain', 'also report denied reads, and print a policy that allows the denied operations')
    .option('--no-pty', 'do not allocate a pseudo-terminal for the job')
    .addOption(new Option('--encoding <name>', 'the encoding of the output in --json').choices(['utf8', 'base64']));

/** Entries are quoted as JSON strings, which are valid YAML. */
const formatAdditionYaml = (addition: Addition): string[] =>
  Object.entries<Record<string, string[]>>({ ...addition }).flatMap(([section, lists]) => [
    `${section}:`,
    ...Object.entries(lists).flatMap(([key, entries]) => [
      `  ${key}:`,
      ...entries.map((entry) => `    - ${toJson(entry)}`),
    ]),
  ]);

/** Prints to stderr a policy file that allows the denied operations. */
async function printAddition({ addition, denials }: RunResult, { sandbox, policy }: RunFlags): Promise<void> {
  if (!addition) {
    const message = denials.length > 0 ? 'no policy addition applies to these denials' : 'no operation was denied';
    return printMessage(message, 'cyan');
  }
  const source = jobFlags.getPolicySource(policy ?? 'workspace');
  const extendsLines = sandbox ? [] : [`extends: ${toJson(typeof source === 'string' ? source : source.extends)}`];
  const instructions = sandbox
    ? "to allow this, review the lines below and add them to the sandbox's policy:"
    : 'to allow this, review the policy below, save it as a file and pass that to --policy:';
  await printMessage(instructions, 'cyan');
  await writeOutput('stderr', `${[...extendsLines, ...formatAdditionYaml(addition)].join('\n')}\n`);
}

function formatStagedChanges({ sandbox, changes }: StagedChanges): string {
  if (changes.length === 0) return 'the job changed nothing';
  const omittedCount = changes.length - MAX_LISTED_CHANGES;
  return [
    `${changes.length} ${changes.length === 1 ? 'change is' : 'changes are'} staged in sandbox ${sandbox}`,
    ...describeChanges(changes.slice(0, MAX_LISTED_CHANGES)),
    ...(omittedCount > 0 ? [`and ${omittedCount} more: cordon sandbox changes ${sandbox}`] : []),
    `Review:   cordon sandbox diff ${sandbox}`,
    `Apply:    cordon sandbox apply ${sandbox}`,
    `Discard:  cordon sandbox discard ${sandbox}`,
  ].join('\n');
}

/** Closes the sandbox before listing its changes, so that no background process can add more. */
async function closeStagedSandbox(cordon: Cordon, id: string): Promise<StagedChanges> {
  const sandbox = cordon.sandbox(id);
  await sandbox[Symbol.asyncDispose]();
  const changes = await sandbox.changes().catch((error: unknown) => {
    // Closing a sandbox with no staged changes removes it.
    if (getErrorCode(error) === 'NOT_FOUND') return [];
    throw error;
  });
  return { sandbox: id, changes };
}

export async function runCommand(argv: string[], flags: RunFlags): Promise<void> {
  const { json, shell, encoding, explain } = flags;
  if (flags.sessionName === '--') throw createUsageError('--session-name: expected a name, got "--"');
  const session = flags.sessionName ?? flags.session;
  const request = {
    ...jobFlags.getCommandParams(argv, shell),
    ...jobFlags.getJobParams(flags),
    encoding,
    explain,
    session,
  };
  const cordon = await connect();
  const sandbox = flags.staged
    ? (await cordon.open({ ...jobFlags.getConfinementParams(flags), writes: 'staged' })).id
    : flags.sandbox;
  let attachedRun: AttachedRunResult | undefined, stagedChanges: StagedChanges | undefined;
  try {
    attachedRun = await runAttached(cordon, { ...request, ...jobFlags.getTargetParams({ ...flags, sandbox }) }, flags);
    const { result, unprintedDenials, exitStatus } = attachedRun;
    if (!json) await printDiagnostics({ ...result, denials: unprintedDenials }, exitStatus);
    if (!json && result.outcome === 'wallTime' && sandbox === undefined && flags.timeout === undefined)
      await printMessage(session ? SESSION_TIME_HINT : WALL_TIME_HINT);
    if (explain && !json) await printAddition(result, flags);
  } finally {
    // An interrupted job may also have staged changes.
    if (flags.staged && sandbox) stagedChanges = await closeStagedSandbox(cordon, sandbox);
    if (stagedChanges && (attachedRun ? !json : stagedChanges.changes.length > 0))
      await printMessage(formatStagedChanges(stagedChanges), 'cyan');
  }
  if (json) await printJson({ ...attachedRun.result, ...stagedChanges });
  process.exitCode = attachedRun.exitStatus;
}

export function defineCommands(program: CliCommand): void {
  addJsonCommand(program, 'run [argv...]', 'run a command in a sandbox')
    .addExamples(
      'cordon run -- npm test',
      "cordon run --timeout 30s -c 'make && ./a.out'",
      'cordon run --policy read-only -- tar c . > backup.tar',
      'cordon run --staged -- npx prettier --write .',
      'cordon run --session -- node mcp-server.js',
    )
    .addFlags(jobFlags.withTargetFlags, withRunFlags)
    .addOption(new Option('--staged', "stage the job's changes for review").conflicts('sandbox'))
    .addOption(
      new Option('--session', 'run under limits.sessionTime, and keep the home directory').conflicts(SESSION_CONFLICTS),
    )
    .addOption(
      new Option('--session-name <name>', 'like --session, with a named home directory')
        .argParser(parseNonEmpty)
        .conflicts(SESSION_CONFLICTS),
    )
    .action(runCommand);
}
