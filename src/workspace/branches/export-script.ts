/**
 * The bash script that commits a sandbox's changes and exports its new objects. It runs as a job, and writes only to
 * its temporary directory, so the sandbox's own index and HEAD are unchanged.
 *
 * Arguments: the temporary directory, the commit message, and optionally the commit to use instead of a HEAD that the
 * host has advanced. Standard input: NUL-terminated records, which `encodeExportInput` creates. The result is the file
 * `export`, in the format of `git cat-file --batch`, with the tip of the branch first.
 */
import type { Path } from '../staging/paths.ts';

export const EXPORT_SCRIPT = `set -eo pipefail
temp_dir=$1 message=$2 base_commit=$3
export GIT_NO_REPLACE_OBJECTS=1 GIT_OPTIONAL_LOCKS=0
mkdir -p "$temp_dir/objects/info"
cat >"$temp_dir/input"
declare -A is_selected
mapfile -d '' records <"$temp_dir/input"
for record in "\${records[@]}"; do
  case $record in
    ^*) echo "$record" ;;
    +*) is_selected["$record"]=1 ;;
    -*) is_selected["+\${record:1}"]=0 ;;
  esac
done >"$temp_dir/host-commits"
list_new_commits() { { echo "$1"; cat "$temp_dir/host-commits"; } | git rev-list --ignore-missing --stdin; }
diff_commits() { git diff-tree --stdin --no-commit-id -r -m --root --no-renames "$@"; }

parent=$(git rev-parse --quiet --verify 'HEAD^{commit}') || parent=
if [[ $parent ]]; then list_new_commits "$parent"; fi >"$temp_dir/commits"
diff_commits -z --name-only <"$temp_dir/commits" >"$temp_dir/committed-paths"
mapfile -d '' paths <"$temp_dir/committed-paths"
for path in "\${paths[@]}"; do is_selected["+$path"]=\${is_selected["+$path"]-1}; done
if [[ $base_commit && ! -s $temp_dir/commits ]] && git merge-base --is-ancestor "$base_commit" HEAD; then parent=$base_commit; fi

git status --porcelain -z --no-renames --untracked-files=all >"$temp_dir/status"
mapfile -d '' records <"$temp_dir/status"
for record in "\${records[@]}"; do
  if [[ \${is_selected["+\${record:3}"]} == 1 ]]; then printf '%s\\0' "\${record:3}"; fi
done >"$temp_dir/paths"
# git status omits assume-unchanged (h) and skip-worktree (S, s) files. A sparse checkout removes the latter.
git ls-files -vz | sed -zn '/^[hSs]/p' >"$temp_dir/flagged-paths"
mapfile -d '' records <"$temp_dir/flagged-paths"
for record in "\${records[@]}"; do
  path=\${record:2}
  if [[ \${is_selected["+$path"]} == 1 && ($record == h* || -e $path || -L $path) ]]; then printf '%s\\0' "$path"; fi
done >>"$temp_dir/paths"

(cd "$(git rev-parse --git-path objects)" && pwd) >"$temp_dir/objects/info/alternates"
export GIT_OBJECT_DIRECTORY=$temp_dir/objects GIT_INDEX_FILE=$temp_dir/index
git -c core.splitIndex=false read-tree \${parent:---empty}
git -c core.splitIndex=false update-index --add --remove --replace -z --stdin <"$temp_dir/paths"
tree=$(git write-tree --missing-ok)
tip=$parent
if [[ ! $parent || $tree != $(git rev-parse "$parent^{tree}") ]]; then
  if ! git -c user.useConfigOnly=true var GIT_AUTHOR_IDENT &>/dev/null; then
    export GIT_{AUTHOR,COMMITTER}_NAME=Cordon GIT_{AUTHOR,COMMITTER}_EMAIL=cordon@localhost
  fi
  tip=$(git commit-tree --no-gpg-sign \${parent:+-p "$parent"} -m "$message" "$tree")
fi

list_new_commits "$tip" >"$temp_dir/commits"
{
  echo "$tip"
  {
    sed 'p; s/$/^{tree}/' "$temp_dir/commits"
    diff_commits -t --raw --no-abbrev <"$temp_dir/commits" | sed -nE '/^:[0-7]+ (00|16)0000 /d; s/^:([^ ]+ ){3}([0-9a-f]+) .*/\\2/p'
  } | sort -u
} | git cat-file --batch >"$temp_dir/export"
`;

interface ExportInput {
  /** Commits that the host has. Their history is not exported. */
  readonly hostCommits: readonly string[];
  readonly changedPaths: readonly Path[];
  readonly withheldPaths: readonly Path[];
}

export function encodeExportInput({ hostCommits, changedPaths, withheldPaths }: ExportInput): Buffer {
  const encodeRecords = (prefix: string, values: readonly string[]): string =>
    values.map((value) => `${prefix}${value}\0`).join('');
  const text = encodeRecords('^', hostCommits) + encodeRecords('+', changedPaths) + encodeRecords('-', withheldPaths);
  return Buffer.from(text, 'latin1');
}
