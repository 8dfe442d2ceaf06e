import { type Command, InvalidArgumentError } from 'commander';
import type { AuditFilter, ChainHead, AuditRecord, VerificationResult } from '../../../audit/readers.ts';
import * as auditLog from '../../../audit/readers.ts';
import { resolveDaemonPaths } from '../../../common/daemon-paths.ts';
import { parseNonEmpty, parseUnsignedInteger } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { EXIT_NEGATIVE_RESULT } from '../exit-status.ts';
import { printResult, withPlaceholder, printLines } from '../output.ts';
import { withProgress } from '../progress.ts';

type FilterFlags = JsonFlag & Omit<AuditFilter, 'runId'> & { run?: string; trace?: string };
type PrintFlags = JsonFlag & { follow?: boolean };

const LINES_PER_WRITE = 200;

const getAuditDirectory = (): string => auditLog.getAuditDirectory(resolveDaemonPaths().stateDir);

function parseTime(text: string): Date {
  // `new Date` also accepts other formats, such as "1" for the year 2001.
  const date = new Date(/^\d{4}-\d\d-\d\d(?:T|$)/.test(text) ? text : NaN);
  if (Number.isNaN(date.getTime())) throw new InvalidArgumentError('Expected 2030-01-31 or 2030-01-31T12:00Z.');
  return date;
}

const withFilterFlags = (command: Command): Command =>
  command
    .option('--since <time>', 'at or after this date or time, in ISO 8601', parseTime)
    .option('--until <time>', 'before this date or time', parseTime)
    .option('--principal <name>', 'of this principal', parseNonEmpty)
    .option('--type <type>', 'of this type or category, such as "approval"', parseNonEmpty)
    .option('--run <id>', 'of this run', parseNonEmpty)
    .option('--sandbox <id>', 'of this sandbox', parseNonEmpty)
    .option('--trace <id>', 'of this W3C trace', parseNonEmpty)
    .option('--outcome <outcome>', 'with this outcome', parseNonEmpty)
    .option('--text <text>', 'containing this text, case-insensitively', parseNonEmpty);

const createFilter = (flags: FilterFlags): AuditFilter => ({ ...flags, runId: flags.run, traceId: flags.trace });

async function printRecords(records: AsyncIterable<AuditRecord> | AuditRecord[], flags: PrintFlags, maxWidth?: number) {
  const lines: string[] = [];
  let isEmpty = true;
  for await (const record of records) {
    isEmpty = false;
    lines.push(flags.json ? auditLog.toEscapedJson(record) : auditLog.formatRecord(record, maxWidth));
    if (flags.follow || lines.length === LINES_PER_WRITE) await printLines(lines.splice(0));
  }
  if (lines.length > 0) await printLines(lines);
  if (isEmpty && !flags.json) await printLines(withPlaceholder([], 'no record matches'));
}

function describeVerification({ ok, problems, records, files, head, prunedThrough }: VerificationResult): string[] {
  const messages = problems.map(({ message, file }) => (file ? `${message} (${file})` : message));
  if (!ok) return messages.map((message) => auditLog.escapeControlCharacters(message));
  return [
    records === 0
      ? auditLog.escapeControlCharacters(`no records in ${getAuditDirectory()}`)
      : `the chain is intact: ${records} records in ${files} files`,
    `head: ${auditLog.formatHead(head)}`,
    ...(prunedThrough ? [`pruned through: ${prunedThrough}`] : []),
  ];
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'audit', 'read and verify the audit log; needs no daemon');
  parent.addExamples('cordon audit tail --follow', 'cordon audit query --type denial', 'cordon audit verify');

  addJsonCommand(parent, 'tail', 'print the last records')
    .addExamples('cordon audit tail -n 50', 'cordon audit tail --follow --type refusal')
    .addFlags(withFilterFlags)
    .option('-n, --lines <count>', 'the number of records', parseUnsignedInteger, 20)
    .option('-f, --follow', 'keep printing records as they are appended')
    .action(async (flags: FilterFlags & PrintFlags & { lines: number }) => {
      const readRecords = flags.follow ? auditLog.followRecords : auditLog.tailRecords;
      await printRecords(await readRecords(getAuditDirectory(), flags.lines, createFilter(flags)), flags);
    });

  addJsonCommand(parent, 'query', 'print the records that match every filter, oldest first')
    .addExamples('cordon audit query --type denial --since 2030-01-31', 'cordon audit query --text deploy --json')
    .addFlags(withFilterFlags)
    .action((flags: FilterFlags) =>
      printRecords(auditLog.queryRecords(getAuditDirectory(), createFilter(flags)), flags),
    );

  addJsonCommand(parent, 'replay', 'print all records of a run or a sandbox; runs no job')
    .addExamples('cordon audit replay $run')
    .argument('<id>', 'a run id or a sandbox id', parseNonEmpty)
    .action((id: string, flags: JsonFlag) =>
      printRecords(auditLog.replayRecords(getAuditDirectory(), id), flags, Infinity),
    );

  addJsonCommand(parent, 'verify', 'verify the hash chain, and print its head; exits 1 if it is broken')
    .addExamples('cordon audit verify', 'cordon audit verify --head $head')
    .option('--head <head>', 'a head from an earlier verify, which the chain must still contain', auditLog.parseHead)
    .action(async (flags: JsonFlag & { head?: ChainHead }) => {
      const result = await withProgress('verifying the log', auditLog.verifyAuditLog(getAuditDirectory(), flags));
      await printResult(flags, result, describeVerification);
      if (!result.ok) process.exitCode = EXIT_NEGATIVE_RESULT;
    });
}
