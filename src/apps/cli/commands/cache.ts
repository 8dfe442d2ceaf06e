import { resolve } from 'node:path';
import type { CacheEntry } from '../../../common/protocol/results.ts';
import { createUsageError } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { escapeLine, formatTable, printResult, withPlaceholder } from '../output.ts';
import { callDaemon } from '../requests.ts';

interface CacheFlags extends JsonFlag {
  workspace?: string;
  all?: boolean;
  persist?: boolean;
}

function formatRoundedSize(byteCount: number): string {
  if (byteCount < 2 ** 20) return `${Math.ceil(byteCount / 2 ** 10)}KB`;
  const [unit, scale] = byteCount < 2 ** 30 ? ['MB', 2 ** 20] : ['GB', 2 ** 30];
  return `${Number((byteCount / scale).toFixed(1))}${unit}`;
}

const formatTotalSize = (entries: readonly CacheEntry[]): string =>
  formatRoundedSize(entries.reduce((totalBytes, { bytes }) => totalBytes + bytes, 0));

function formatEntries(entries: readonly CacheEntry[]): string[] {
  const rows = entries.map(({ name, bytes, time, principal, writes, workspace }) => [
    ...[name, formatRoundedSize(bytes), time, principal],
    `${workspace ?? '(none)'}${workspace !== null && writes === 'none' ? ' (read-only and staged jobs)' : ''}`,
  ]);
  return formatTable(rows, ['NAME', 'SIZE', 'LAST USED', 'PRINCIPAL', 'WORKSPACE']);
}

function resolveWorkspace(workspace: string): string {
  // An unset shell variable must not select the current directory.
  if (workspace === '') throw createUsageError('--workspace: expected a directory, got an empty string');
  return resolve(workspace);
}

async function listCaches(flags: CacheFlags): Promise<void> {
  const workspace = flags.workspace === undefined ? undefined : resolveWorkspace(flags.workspace);
  await printResult(flags, await callDaemon('cache.list', { workspace }), ({ entries, maxBytes }) => [
    ...withPlaceholder(
      formatEntries(entries),
      `no job has stored anything${workspace === undefined ? '' : ` for ${escapeLine(workspace)}`}`,
    ),
    ...(entries.length > 0
      ? [`${formatTotalSize(entries)} in all; caches.maxSize is ${formatRoundedSize(maxBytes)}`]
      : []),
  ]);
}

async function clearCaches(names: string[], flags: CacheFlags): Promise<void> {
  if (flags.all && flags.workspace !== undefined) throw createUsageError('--all cannot be combined with --workspace');
  const workspace = flags.all ? undefined : resolveWorkspace(flags.workspace ?? '.');
  const params = { workspace, names: names.length > 0 ? names : undefined, persist: flags.persist };
  await printResult(flags, await callDaemon('cache.clear', params), ({ entries }) =>
    entries.length > 0
      ? [...formatEntries(entries), `cleared ${formatTotalSize(entries)}`]
      : [`nothing to clear${flags.all ? '' : ' for this workspace; --all selects every workspace'}`],
  );
}

export function defineCommands(program: CliCommand): void {
  const cacheCommand = addCommand(program, 'cache', 'manage the downloads and directories that are kept between jobs');
  cacheCommand.addExamples('cordon cache list', 'cordon cache clear');

  addJsonCommand(cacheCommand, 'list', 'list the caches and persistent directories, with their sizes')
    .option('-w, --workspace <directory>', "list only this workspace's")
    .addExamples('cordon cache list')
    .action(listCaches);

  addJsonCommand(cacheCommand, 'clear [name...]', "empty a workspace's caches; the host's own are never changed")
    .option('-w, --workspace <directory>', 'the workspace (default: the current directory)')
    .option('--all', 'every workspace')
    .option('--persist', 'also empty the persistent directories, such as the state of a session')
    .addExamples('cordon cache clear', 'cordon cache clear --all npm pnpm')
    .action(clearCaches);
}
