import { writeFile } from 'node:fs/promises';
import { resolve } from 'node:path';
import { Argument, Option } from 'commander';
import { getErrorMessage } from '../../../common/protocol/refusal.ts';
import type * as Profile from '../../profile/index.ts';
import type { RuleResult, VerifyReport } from '../../profile/verify/report.ts';
import type { AccessOperation } from '../../profile/why.ts';
import { createUsageError, parseNonEmpty } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { EXIT_NEGATIVE_RESULT } from '../exit-status.ts';
import { importBundle } from '../import-bundle.ts';
import { type ConfinementFlags, getConfinementParams, getPolicySource, withWorkspaceFlag } from '../job-flags.ts';
import { colourText, escapeLine, formatTable, printResult } from '../output.ts';

type ProfileFlags = JsonFlag & ConfinementFlags;

const STATUS_COLOURS = { held: 'green', broken: 'red', 'not probed': 'yellow' } as const;

const loadProfileModule = (): Promise<typeof Profile> => importBundle('apps/profile/index');

async function loadResolvedPolicy(policy: string, flags: ProfileFlags): ReturnType<typeof Profile.resolveUserPolicy> {
  const { workspace } = getConfinementParams({ ...flags, policy });
  return (await loadProfileModule()).resolveUserPolicy(getPolicySource(policy), workspace);
}

const createBackendOption = (description: string): Option =>
  new Option('--backend <name>', description).choices(['bubblewrap', 'firejail', 'landlock', 'seatbelt']);

function describeProfile(sections: Record<string, string[]>): string[] {
  return Object.entries(sections).flatMap(([heading, lines]) => [
    colourText(heading === 'Warnings' ? 'yellow' : 'bold', heading),
    ...lines.map((line) => `  ${escapeLine(line)}`),
  ]);
}

async function printProfile(policy: string, flags: ProfileFlags): Promise<void> {
  const { compileProfileListing, getProfileSections } = await loadProfileModule();
  using resolvedPolicy = await loadResolvedPolicy(policy, flags);
  const listing = compileProfileListing(resolvedPolicy, flags.backend);
  await printResult(flags, listing, () => describeProfile(getProfileSections(listing)));
}

async function printDecision(policy: string, operation: AccessOperation, target: string, flags: ProfileFlags) {
  using resolvedPolicy = await loadResolvedPolicy(policy, flags);
  // Not normalized: `..` after a symlink resolves relative to the link's target.
  const absoluteTarget = operation === 'connect' || target.startsWith('/') ? target : `${process.cwd()}/${target}`;
  await resolvedPolicy.inspector.refreshSymlinks();
  const decision = (await loadProfileModule()).explainAccess(resolvedPolicy, operation, absoluteTarget);
  const lines = [
    `${decision.allowed ? 'allowed' : 'refused'}: ${operation} ${decision.target}`,
    `  rule: ${decision.rule}${decision.origin ? ` (${decision.origin})` : ''}`,
    `  ${decision.hint}`,
  ];
  await printResult(flags, decision, () => lines.map(escapeLine));
  if (!decision.allowed) process.exitCode = EXIT_NEGATIVE_RESULT;
}

function describeRule({ rule, status, probes }: RuleResult): string[] {
  const matchingProbes = status === 'held' ? [] : probes.filter((probe) => probe.status === status);
  const reasons = matchingProbes.map(({ what: description, expected, seen: actual }) =>
    status === 'broken' ? `${description}: ${actual}; expected: ${expected ?? ''}` : actual,
  );
  return [
    `  ${colourText(STATUS_COLOURS[status], status.padEnd(10))}  ${escapeLine(rule)}`,
    ...[...new Set(reasons)].map((reason) => `                ${escapeLine(reason)}`),
  ];
}

const describeReport = ({ rules, counts, warnings, backend }: VerifyReport): string[] => [
  ...[...Map.groupBy(rules, ({ layer }) => layer)].flatMap(([layer, layerRules]) => [
    colourText('bold', layer),
    ...layerRules.flatMap(describeRule),
  ]),
  ...warnings.map((warning) => `${colourText('yellow', 'warning:')} ${escapeLine(warning)}`),
  `${counts.held} held, ${counts.broken} broken, ${counts['not probed']} not probed, under ${backend}`,
];

async function verifyProfile(name: string, flags: ProfileFlags & { html?: string }): Promise<void> {
  const { policy = name, workspace, backend } = getConfinementParams({ ...flags, policy: name });
  const verifier = await importBundle<typeof import('../../profile/verify/index.ts')>('apps/profile/verify/index');
  const report = await verifier.verifyPolicy({ name, policy, workspace, backend });
  await printResult(flags, report, describeReport);
  if (report.counts.broken > 0) process.exitCode = EXIT_NEGATIVE_RESULT;
  if (flags.html === undefined) return;
  await writeFile(flags.html, verifier.renderHtml(report)).catch((error: unknown) => {
    throw createUsageError(`--html: cannot write the report: ${getErrorMessage(error)}`);
  });
}

async function printDifferences(oldPolicy: string, newPolicy: string, flags: JsonFlag): Promise<void> {
  const { diffPolicies, loadUserPolicy } = await loadProfileModule();
  const loadPolicy = (policy: string) => loadUserPolicy(getPolicySource(policy));
  const differences = diffPolicies(loadPolicy(oldPolicy), loadPolicy(newPolicy));
  await printResult(flags, { differences }, () =>
    formatTable(differences.map(({ effect, change }) => [effect, change])),
  );
  if (differences.some(({ effect }) => effect === 'widened')) process.exitCode = EXIT_NEGATIVE_RESULT;
}

async function writeOrCheckLock(path: string | undefined, flags: JsonFlag & { check?: boolean }): Promise<void> {
  const { createLock, findLockDrift } = await loadProfileModule();
  const lockPath = resolve(path ?? 'cordon.lock.json');
  if (flags.check) {
    const drift = await findLockDrift(lockPath);
    if (drift.length > 0) process.exitCode = EXIT_NEGATIVE_RESULT;
    return printResult(flags, { drift }, () => drift.map(escapeLine));
  }
  const lock = await createLock();
  await writeFile(lockPath, `${JSON.stringify(lock, undefined, 2)}\n`);
  await printResult(flags, lock, () => [`wrote ${escapeLine(lockPath)}`]);
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'profile', 'inspect, verify and compare policies; needs no daemon');
  parent.addExamples('cordon profile show workspace', 'cordon profile why workspace read .env');

  addJsonCommand(parent, 'show <policy>', 'describe the policy and the sandbox profile that it compiles to')
    .addExamples('cordon profile show workspace', 'cordon profile show ./policy.yaml --backend seatbelt')
    .addFlags(withWorkspaceFlag)
    .addOption(createBackendOption('the backend to compile for; it need not be installed'))
    .action(printProfile);

  addJsonCommand(parent, 'why <policy>', 'show the rule that decides one operation; exits 1 if it is refused')
    .addExamples('cordon profile why workspace read .env')
    .addFlags(withWorkspaceFlag)
    .addArgument(new Argument('<operation>').choices(['read', 'write', 'connect']))
    .argument('<target>', 'a path, or host:port')
    .action(printDecision);

  addJsonCommand(parent, 'verify <policy>', 'probe each rule in a real sandbox on this host; exits 1 if any is broken')
    .addExamples(
      'cordon profile verify workspace',
      'cordon profile verify ./policy.yaml --backend landlock --html report.html',
    )
    .addFlags(withWorkspaceFlag)
    .addOption(createBackendOption('the backend to probe (default: the backend that a job would use)'))
    .option('--html <file>', 'also save the report as one HTML page', parseNonEmpty)
    .action(verifyProfile);

  addJsonCommand(parent, 'diff <before> <after>', 'list the widened and narrowed rules; exits 1 if anything widened')
    .addExamples('cordon profile diff workspace ./policy.yaml')
    .action(printDifferences);

  addJsonCommand(parent, 'lock [file]', 'write the hashes of all named policies and tools (default: cordon.lock.json)')
    .addExamples('cordon profile lock', 'cordon profile lock --check')
    .option('--check', 'compare with the file instead; exits 1 if anything differs')
    .action(writeOrCheckLock);
}
