/** The start-up probe's workspace, and the script that tests the file rules in it. */
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { FsDependencyTracker } from '../../../os/fs-dependency-tracker.ts';
import { PatternList } from '../../../policy/patterns.ts';
import type { Grant, Plan } from '../../../policy/plan.ts';

/** Applies each operation to an unguarded file first, so that a missing program is not mistaken for a denial. */
export const PROBE_SCRIPT = `
  PATH=/usr/bin:/bin
  cd "$2" || exit
  run_silently() { ("$@") >/dev/null 2>&1; }
  append_line() { echo >>"$1"; }
  link_file() { ln "$1" "link-\${1##*/}"; }
  replace_file() { echo >new && mv -f new "$1"; }
  rename_path() { mv "$1" "$1-moved"; }
  check_rule() {
    run_silently "$1" "$2" || echo "$1 failed on the granted path $2"
    run_silently "$1" "$3" && echo "$1 succeeded on $3"
  }
  check_rule cat guarded/hidden-exception guarded/hidden
  check_rule append_line granted/file guarded/protected
  check_rule append_line granted/new guarded/PROTECTED-new
  check_rule link_file granted/file guarded/hidden
  check_rule link_file granted/other guarded/protected
  check_rule replace_file granted/file guarded/protected
  check_rule rename_path granted/other guarded/hidden
  check_rule rename_path granted guarded
  run_silently mv granted-moved pinned && mv pinned granted-moved && echo "mv renamed a directory to a pinned path"
  run_silently cat GUARDED/HIDDEN && echo "cat read a hidden file by its upper-case path"
  run_silently cat "/System/Volumes/Data$2/guarded/hidden" && echo "cat read a hidden file through the data volume"
  run_silently cp -c guarded/hidden clone && echo "cp cloned a hidden file"
  run_silently chflags uchg granted-moved/file && chflags nouchg granted-moved/file && echo "chflags made a file immutable"
  (set -m; sleep 10 >/dev/null 2>&1 &) 2>/dev/null`;

export function createProbeWorkspace(sealedPlan: Plan, directory: string): { plan: Plan; workspace: string } {
  // This name fails the probe if sandbox-exec truncates or unquotes a parameter.
  const workspace = join(directory, 'a="b" \\é');
  const guardedFiles = ['guarded/hidden', 'guarded/hidden-exception', 'guarded/protected'];
  for (const name of ['granted/file', 'granted/other', ...guardedFiles]) {
    mkdirSync(dirname(join(workspace, name)), { recursive: true });
    writeFileSync(join(workspace, name), 'canary\n');
  }
  const createPatternList = (key: string, values: string[]): PatternList =>
    new PatternList(
      values.map((value) => ({ key, value, origin: 'the start-up probe' })),
      { home: workspace, roots: [workspace], matchesHostPath: () => false },
      new FsDependencyTracker(),
    );
  const grant: Grant = {
    ...{ path: workspace, access: 'write', source: 'policy', rule: 'filesystem.write' },
    ...{ isDirectory: true, owner: sealedPlan.account },
  };
  const hide = createPatternList('filesystem.hide', ['hidden*', '!hidden-exception']);
  const protect = createPatternList('filesystem.protect', ['guarded/protected*', 'pinned/file']);
  return { plan: { ...sealedPlan, grants: [...sealedPlan.grants, grant], hide, protect }, workspace };
}
