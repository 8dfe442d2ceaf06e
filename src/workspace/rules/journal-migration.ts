/**
 * Migrates crash journals of format 1. Each lists the paths that jobs wrote before the daemon was killed. The protected
 * files among them were never checked, so they are moved into the quarantine.
 */
import { existsSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { z } from 'zod';
import { normalizePathEncoding } from '../../common/path-encoding.ts';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import type { Denial } from '../../common/protocol/results.ts';
import { getFileIdentity, tryLstat } from '../../os/paths.ts';
import { getClientAccount } from '../../os/user-account.ts';
import { parseConfig } from '../../policy/git/config.ts';
import { createWorktreeCheck, isHarmlessGitContent } from './change-committer.ts';
import { isSafeSetting } from './git-config.ts';
import type { PathInspector, PathState } from './path-inspector.ts';
import { walkDirectory } from './structure-checks.ts';

/** The maximum delay between a journal entry and the system call that it records. */
const CALL_DELAY_MS = 1000;

const stringsSchema = z.array(z.string());
const headerSchema = z.object({
  format: z.literal(1),
  workspace: z.string().optional(),
  filesystem: z.object({ write: stringsSchema, protect: stringsSchema, protectGit: z.boolean() }),
  client: z.object({ uid: z.int(), gid: z.int() }).optional(),
});
/** A write, or the identities of the user's files. */
const entrySchema = z.union([
  z.tuple([z.string(), z.string().transform(normalizePathEncoding)]),
  z.object({ masked: stringsSchema }),
]);

type OpenInspector = (request: {
  policy: Record<string, unknown>;
  workspace: string | undefined;
  searchPath: string;
  account: ReturnType<typeof getClientAccount> | undefined;
}) => PathInspector;

function isHarmless(inspector: PathInspector, state: PathState): boolean {
  const text = state.host?.file?.content.toString() ?? '\0';
  if (state.guards.protect?.mode !== 'gitConfig') return isHarmlessGitContent(inspector, state, text);
  const { settings, isValid } = parseConfig(text);
  return (
    isValid && settings.every((setting) => isSafeSetting(setting, createWorktreeCheck(inspector.plan, state.path)))
  );
}

async function migrateJournal(file: string, openInspector: OpenInspector, notices: string[]): Promise<Denial[]> {
  // The last line is empty or truncated.
  const [header, ...lines] = readFileSync(file, 'utf8').split('\n').slice(0, -1);
  if (header === undefined) return [];
  const { workspace, filesystem, client } = headerSchema.parse(JSON.parse(header));
  if (workspace !== undefined && !existsSync(workspace)) return [];
  const entries = lines.map((line, index) => {
    try {
      return entrySchema.parse(JSON.parse(line));
    } catch (error) {
      // The first entry lists the user's files.
      if (index === 0) throw error;
      notices.push(`Line ${index + 2} of ${file} was corrupt, so every new protected path was checked.`);
      return ['unseen', ''] as [string, string];
    }
  });
  const userFiles = new Set(entries.flatMap((entry) => (Array.isArray(entry) ? [] : entry.masked)));
  const writes = entries.filter((entry) => Array.isArray(entry));
  const isIncomplete = writes.some(([kind]) => kind === 'unseen' || kind === 'somewhere');
  const account = client && getClientAccount(client.uid, client.gid);
  const inspector = openInspector({ policy: { filesystem }, workspace, searchPath: '', account });
  const { guardedRoots } = inspector.rules;

  const candidatePaths = new Set(writes.map(([, path]) => path));
  const movedPaths = writes.flatMap(([kind, path]) => (kind === 'moved' && tryLstat(path)?.isDirectory() ? path : []));
  for (const directory of isIncomplete ? guardedRoots : movedPaths)
    for await (const { path } of walkDirectory(directory)) candidatePaths.add(path);
  const lastCallTime = statSync(file).mtimeMs + CALL_DELAY_MS;
  return [...candidatePaths].flatMap((path) => {
    const stats = inspector.rules.isGuarded(path) ? tryLstat(path) : undefined;
    if (!stats || stats.isDirectory() || stats.birthtimeMs > lastCallTime) return [];
    inspector.refresh(dirname(path));
    const state = inspector.inspect(path);
    const guard = state.guards.protect;
    const guardedStats = guard && tryLstat(guard.path);
    if (
      !guard ||
      [stats, guardedStats].some((entryStats) => entryStats && userFiles.has(getFileIdentity(entryStats))) ||
      isHarmless(inspector, state)
    )
      return [];
    const entry = inspector.store.quarantine.moveHostFile(path, {
      rule: guard.rule,
      runId: `interrupted-${basename(file, '.jsonl')}`,
    });
    return inspector.createWriteDenial(
      path,
      { protect: guard },
      `A job created it, so it was quarantined: \`cordon quarantine restore ${entry}\` restores it.`,
    );
  });
}

/** Must complete before any job starts. */
export async function migrateJournals(
  quarantineDirectory: string,
  openInspector: OpenInspector,
): Promise<{ denials: Denial[]; notices: string[] }> {
  const directory = join(quarantineDirectory, 'uninspected.d');
  const denials = [];
  const notices: string[] = [];
  for (const file of existsSync(directory) ? readdirSync(directory).map((name) => join(directory, name)) : []) {
    try {
      denials.push(...(await migrateJournal(file, openInspector, notices)));
      rmSync(file);
    } catch (error) {
      notices.push(
        `The files of an interrupted job, listed in ${file}, were not checked: ${getErrorMessage(error)}. ` +
          'Review its workspace for new protected files, such as git hooks, then delete that journal.',
      );
    }
  }
  return { denials, notices };
}
