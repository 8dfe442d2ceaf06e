/** Checks that the commits that a sandbox exported are well formed, complete, and allowed by the file rules. */
import { dirname } from 'node:path';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Change } from '../../common/protocol/results.ts';
import { comparePaths } from '../../os/paths.ts';
import { type Commit, isFileMode, isSymlinkMode, isTreeMode, type TreeEntry } from '../git/object-store.ts';
import { isSecret } from '../rules/decide-access.ts';
import { pathExists } from '../rules/git-layout.ts';
import { type Guards, mergeGuards } from '../rules/guard.ts';
import type { PathInspector } from '../rules/path-inspector.ts';
import { createGitGuards, findUnsafeRepositoryFile, isSharedHead } from '../rules/structure-checks.ts';
import { REPOSITORY_FILE_NAMES } from '../rules/structure-checks.ts';
import { formatPath, getBaseName, getParentPath, joinPath, type Path, quotePath } from '../staging/paths.ts';
import { isValidCommit, isValidGitFile, isValidTree } from './fsck.ts';
import { createExportError, type IncomingObjects } from './incoming-objects.ts';
import { findMergeBase, type ReachableCommits } from './reachable-commits.ts';
import { getTreeId, isSameEntry, type TreeChange, TreeReader } from './tree-reader.ts';

const GITLINK_MODE = 0o160000;
/** Reading a commit takes about as long as reading this many tree entries. */
const ENTRIES_PER_COMMIT = 50;

interface VerificationContext {
  readonly objects: IncomingObjects;
  readonly trees: TreeReader;
  readonly inspector: PathInspector;
}

export interface VerifiedBranch {
  /** The exported objects that the branch needs. Each comes after the objects that it refers to. */
  readonly objectIds: string[];
  /** The files that differ between the tip and the host's commit that it starts from. */
  readonly changes: Change[];
}

const isLeaf = (entry: TreeEntry | undefined): boolean => entry !== undefined && !isTreeMode(entry.mode);
const getRootEntry = (commit: Commit | undefined): TreeEntry | undefined =>
  commit?.tree === undefined ? undefined : { id: commit.tree, mode: 0o40000 };
const getHostPath = ({ plan }: PathInspector, path: Path): string => `${plan.workspace?.path}/${formatPath(path)}`;

function createGuardRefusal(inspector: PathInspector, subject: string, path: Path, guards: Guards): Refusal {
  const cause = `${subject} changes ${quotePath(path)}, which is ${guards.protect ? 'protected' : 'hidden'}`;
  const message = `The branch was not created: ${cause}. Remove that change from the sandbox's commits.`;
  return new Refusal('FORBIDDEN', message, {
    rule: inspector.createWriteDenial(getHostPath(inspector, path), guards).rule,
  });
}

/** Returns the guards for which an apply would withhold a change in the tree `root`, which a checkout would write. */
async function findGuards(
  { trees, inspector }: VerificationContext,
  root: TreeEntry | undefined,
  { path, entry, oldEntries }: TreeChange,
): Promise<Guards | undefined> {
  if (![entry, ...oldEntries].some(isLeaf)) return undefined;
  const { rules } = inspector;
  const hostPath = getHostPath(inspector, path);
  // A directory is a repository if the host or the commit has its HEAD. A hook is two levels beneath it.
  const committedHeads = new Set<string>();
  for (const directory of [getParentPath(path), getParentPath(getParentPath(path))]) {
    const headPath = joinPath(directory, 'HEAD');
    if ((await trees.findEntries(root, headPath)).length > 0) committedHeads.add(getHostPath(inspector, headPath));
  }
  inspector.refresh(dirname(hostPath));
  const hostState = inspector.inspect(hostPath);
  const unsafePath = entry
    ? findUnsafeRepositoryFile(inspector, hostPath, { trustsSafeConfig: false })
    : isSharedHead(inspector, hostPath) && hostPath;
  const guards = [
    rules.getGuards(hostPath, false, (candidate) => committedHeads.has(candidate) || pathExists(candidate)),
    entry && isSymlinkMode(entry.mode) ? rules.getSymlinkGuards(hostPath) : {},
    unsafePath ? createGitGuards(unsafePath) : {},
  ].reduce(mergeGuards, hostState.guards);
  return guards.protect || isSecret({ ...hostState, guards }) ? guards : undefined;
}

/** If a changed directory has a HEAD, returns each file that git would use there and that no parent has next to one. */
async function listNewRepositoryFiles(trees: TreeReader, directory: TreeChange): Promise<TreeChange[]> {
  const hasHead = async (tree: TreeEntry | undefined): Promise<boolean> =>
    (await trees.findEntries(tree, 'HEAD')).length > 0;
  if (!getTreeId(directory.entry) || !(await hasHead(directory.entry))) return [];
  const changes = [];
  for (const name of REPOSITORY_FILE_NAMES) {
    let entries = await trees.findEntries(directory.entry, name);
    for (const oldTree of entries.length > 0 ? directory.oldEntries : []) {
      const oldEntries = (await hasHead(oldTree)) ? await trees.findEntries(oldTree, name) : [];
      entries = entries.filter((entry) => !oldEntries.some((oldEntry) => isSameEntry(entry, oldEntry)));
    }
    for (const entry of entries) changes.push({ path: joinPath(directory.path, name), entry, oldEntries: [] });
  }
  return changes;
}

/**
 * Returns the commits that `tip` reaches and `hostHistory` does not, parents first, and the host's commits at which
 * that walk ends. The first of those is the nearest first-parent ancestor, if there is one.
 */
async function listCommits({ objects, trees }: VerificationContext, tip: string, hostHistory: ReachableCommits) {
  const newCommits: Commit[] = [];
  const baseCommits: Commit[] = [];
  const visitedIds = new Set<string>();
  const pendingItems: (string | Commit)[] = [tip];
  for (let item; (item = pendingItems.pop()); await trees.chargeBudget('changes', 1)) {
    if (typeof item !== 'string') newCommits.push(item);
    if (typeof item !== 'string' || visitedIds.has(item)) continue;
    visitedIds.add(item);
    const commit = objects.readCommit(item);
    if (commit?.tree && objects.readHostObject(item) && (await hostHistory.hasCommit(commit, true))) {
      baseCommits.push(commit);
      continue;
    }
    const content = objects.getExportedType(item) === 'commit' && objects.readObject(item)?.content;
    if (!content) throw createExportError(`commit ${item} is missing, or no ref of the host reaches it`);
    if (!commit || !isValidCommit(content, item.length)) throw createExportError(`commit ${item} is malformed`);
    pendingItems.push(commit, ...commit.parents.toReversed());
  }
  return { newCommits, baseCommits };
}

/**
 * A merge can take a path from any parent, even one that never had it. So a guarded path may differ between a base and
 * the tip only if another base made that change after the two diverged.
 */
async function assertMergesUnguarded(context: VerificationContext, tip: Commit | undefined, baseCommits: Commit[]) {
  const { objects, trees, inspector } = context;
  const root = getRootEntry(tip);
  const chargeCommit = (): Promise<void> | undefined => trees.chargeBudget('tree entries to read', ENTRIES_PER_COMMIT);
  const hasEntry = async (commit: Commit | undefined, { path, entry }: TreeChange): Promise<boolean> =>
    isSameEntry((await trees.findEntries(getRootEntry(commit), path))[0], entry);
  for (const base of baseCommits.length > 0 ? baseCommits : [undefined]) {
    const mergeBases = new Map<Commit, Promise<Commit | undefined>>();
    await trees.visitChanges({ path: '', entry: root, oldEntries: [getRootEntry(base)] }, async (change) => {
      const guards = await findGuards(context, root, change);
      if (!guards) return;
      for (const otherBase of baseCommits) {
        if (!base || !(await hasEntry(otherBase, change))) continue;
        const computeMergeBase = () => findMergeBase(objects, [base.id, otherBase.id], chargeCommit);
        if (!(await hasEntry(await mergeBases.getOrInsertComputed(otherBase, computeMergeBase), change))) return;
      }
      throw createGuardRefusal(inspector, 'a merge', change.path, guards);
    });
  }
}

/**
 * The sandbox must have exported every commit outside `hostHistory` and every object that one introduces, even if the
 * host has it. So a job cannot deliver a hidden object of which it knows only the id.
 */
export async function verifyBranch(
  objects: IncomingObjects,
  tip: string,
  inspector: PathInspector,
  hostHistory: ReachableCommits,
): Promise<VerifiedBranch> {
  const trees = new TreeReader(objects, inspector.rules.gitLayout.foldCase);
  const context = { objects, trees, inspector };
  const objectIds = new Set<string>();
  const addObject = async (path: Path, { id, mode }: TreeEntry): Promise<void> => {
    const type = isTreeMode(mode) ? 'tree' : 'blob';
    const createError = (cause: string) => createExportError(`the ${type} at ${quotePath(path || '.')} ${cause}`);
    const readContent = (): Buffer => objects.readObject(id)?.content ?? Buffer.of();
    if (mode !== GITLINK_MODE && objects.getExportedType(id) !== type)
      throw createError('is hidden from the sandbox, or missing');
    const isValid =
      isValidGitFile(getBaseName(path), isSymlinkMode(mode), () => (isFileMode(mode) ? readContent() : undefined)) &&
      (type !== 'tree' || objectIds.has(id) || (await isValidTree(readContent(), id.length, trees.yieldIfDue)));
    if (!isValid) throw createError('is malformed, and would fail git fsck');
    if (mode !== GITLINK_MODE) objectIds.add(id);
  };

  const { newCommits, baseCommits } = await listCommits(context, tip, hostHistory);
  const commitsById = new Map([...newCommits, ...baseCommits].map((commit) => [commit.id, commit]));
  for (const commit of newCommits) {
    const root = getRootEntry(commit);
    const oldEntries = commit.parents.map((id) => getRootEntry(commitsById.get(id)));
    await trees.visitChanges({ path: '', entry: root, oldEntries }, async (change) => {
      for (const candidate of [change, ...(await listNewRepositoryFiles(trees, change))]) {
        const guards = await findGuards(context, root, candidate);
        if (guards) throw createGuardRefusal(inspector, `commit ${commit.id.slice(0, 12)}`, candidate.path, guards);
      }
      if (change.entry) await addObject(change.path, change.entry);
    });
    objectIds.add(commit.id);
    await trees.yieldIfDue();
  }
  const tipCommit = commitsById.get(tip);
  if (newCommits.some(({ parents }) => parents.length > 1))
    await assertMergesUnguarded(context, tipCommit, baseCommits);

  const changes: Change[] = [];
  const rootChange = { path: '', entry: getRootEntry(tipCommit), oldEntries: [getRootEntry(baseCommits[0])] };
  await trees.visitChanges(rootChange, ({ path, entry, oldEntries }) => {
    const [isFile, wasFile] = [isLeaf(entry), isLeaf(oldEntries[0])];
    if (isFile || wasFile)
      changes.push({ path: formatPath(path), kind: isFile ? (wasFile ? 'modified' : 'added') : 'deleted' });
  });
  return { objectIds: [...objectIds], changes: changes.sort(comparePaths) };
}
