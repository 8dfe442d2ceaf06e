/** Measures and removes host directories that jobs have written. No function follows a symlink in one. */
import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { isMac } from '../common/platform.ts';
import { removeTree } from '../workspace/staging/remove-tree.ts';
import { Tree } from '../workspace/staging/tree.ts';
import { runHostProgram } from './launcher/launch.ts';

/** For macOS, where `Tree` is unavailable. du and rm handle any depth. */
const DISK_USAGE_SCRIPT = '/usr/bin/du -sk "$1" 2>/dev/null';
const REMOVAL_SCRIPT = '/bin/rm -rf "$1" || { /bin/chmod -R u+rwX "$1"; /bin/rm -rf "$1"; }';

const runShellScript = (script: string, path: string): Promise<string> =>
  runHostProgram(['/bin/sh', '-c', script, 'sh', path]);

/** The entry `name` of `parent`. `unlockRecordFile` is outside every directory that jobs can write. */
export interface JobDirectory {
  readonly parent: string;
  readonly name: string;
  readonly unlockRecordFile: string;
}

export async function measureJobDirectory({ parent, name, unlockRecordFile }: JobDirectory): Promise<number> {
  if (isMac) return 1024 * (parseInt(await runShellScript(DISK_USAGE_SCRIPT, join(parent, name)), 10) || 0);
  using tree = new Tree(parent, unlockRecordFile);
  return await tree.getDiskUsage(name);
}

/** With `keepsRoot`, leaves an empty directory. */
export async function removeJobDirectory(directory: JobDirectory, { keepsRoot = false } = {}): Promise<void> {
  const { parent, name, unlockRecordFile } = directory;
  if (isMac) {
    await runShellScript(REMOVAL_SCRIPT, join(parent, name));
    if (keepsRoot) mkdirSync(join(parent, name), 0o700);
    return;
  }
  using tree = new Tree(parent, unlockRecordFile);
  await removeTree(tree, name, { keepsRoot, usesThreadPool: true });
  rmSync(unlockRecordFile, { force: true });
}
