import { closeSync, mkdirSync, openSync, writeFileSync } from 'node:fs';
import { deflateSync } from 'node:zlib';
import t from 'tap';
import { IncomingObjects } from '../../../../src/workspace/branches/incoming-objects.ts';
import { ReachableCommits } from '../../../../src/workspace/branches/reachable-commits.ts';
import { TreeReader } from '../../../../src/workspace/branches/tree-reader.ts';
import { verifyBranch } from '../../../../src/workspace/branches/verify-branch.ts';
import { hashObject } from '../../../../src/workspace/git/object-store.ts';
import { createRepository } from '../git/fixtures.js';

const IDENT = 'Test <test@example.com> 1 +0000';
const SIGNATURES = `author ${IDENT}\ncommitter ${IDENT}\n\n`;
const skipYield = () => undefined;

/** Builds the output of `git cat-file --batch`, and verifies it against an empty repository with no file rules. */
function createExport(t, algorithm = 'sha1') {
  const { root, checkout, gitDirectory, runShell } = createRepository(t);
  const records = [];
  const addObject = (type, text) => {
    const content = Buffer.from(text, 'latin1');
    const id = hashObject(algorithm, { type, content });
    records.unshift({ id, type, content });
    return id;
  };
  const encodeEntry = ([mode, name, id]) => `${mode} ${name}\0${Buffer.from(id, 'hex').toString('latin1')}`;
  const addTree = (entries) => addObject('tree', entries.map(encodeEntry).join(''));
  const addCommit = (tree, parents = [], trailer = SIGNATURES) =>
    addObject('commit', `tree ${tree}\n${parents.map((id) => `parent ${id}\n`).join('')}${trailer}`);
  const inspector = {
    plan: { workspace: { path: checkout }, policy: {} },
    rules: { gitLayout: { foldCase: (text) => text }, getGuards: () => ({}), getSymlinkGuards: () => ({}) },
    refresh: () => undefined,
    inspect: () => ({ guards: {} }),
  };
  const readIds = [];
  const verifyExport = async () => {
    const bytes = Buffer.concat(
      records.flatMap(({ id, type, content }) => [
        Buffer.from(`${id} ${type} ${content.length}\n`),
        content,
        Buffer.of(10),
      ]),
    );
    writeFileSync(`${root}/export`, bytes);
    const fd = openSync(`${root}/export`);
    t.teardown(() => closeSync(fd));
    using objects = new IncomingObjects(gitDirectory, { fd });
    const readTree = objects.readTree.bind(objects);
    objects.readTree = (id) => (readIds.push(id), readTree(id));
    const tip = await objects.loadObjects(bytes.length, skipYield);
    return await verifyBranch(objects, tip, inspector, new ReachableCommits(objects, [], skipYield));
  };
  /** Writes the objects to the repository, runs `git fsck --strict`, and removes them. Throws if that fails. */
  const runFsck = () => {
    for (const { id, type, content } of records) {
      mkdirSync(`${gitDirectory}/objects/${id.slice(0, 2)}`, { recursive: true });
      const bytes = deflateSync(Buffer.concat([Buffer.from(`${type} ${content.length}\0`), content]));
      writeFileSync(`${gitDirectory}/objects/${id.slice(0, 2)}/${id.slice(2)}`, bytes);
    }
    runShell("trap 'rm -r .git/objects/??' EXIT; git fsck --strict");
  };
  return { addObject, addTree, addCommit, verifyExport, runFsck, readIds, clearObjects: () => records.splice(0) };
}

t.test('verifyBranch refuses the objects that git fsck rejects', async (t) => {
  const { addObject, addTree, addCommit, verifyExport, runFsck, clearObjects } = createExport(t);
  const createFile = (name, text = '', mode = '100644') => [mode, name, addObject('blob', text)];
  const createDirectory = (name, mode = '40000') => [mode, name, addTree([createFile('file')])];
  const createModules = (text, name = 'a') => createFile('.gitmodules', `[submodule "${name}"]\n${text}\n`);
  const commitEntries = (...entries) => addCommit(addTree(entries));
  const commitText = (text) => addCommit(addTree([]), [], text);
  for (const createCommit of [
    () => commitEntries(createFile('a', '', '100644x')),
    () => commitEntries(createDirectory('a', '040000')),
    () => commitEntries(createFile('b'), createFile('a')),
    () => commitEntries(createDirectory('a'), createFile('a.b')),
    () => commitEntries(createFile('a'), createFile('a.b'), createDirectory('a')),
    () => commitEntries(['160000', 'a', '0'.repeat(40)]),
    () => commitEntries(createDirectory('.g\xe2\x80\x8cit')),
    () => commitEntries(createFile('a\\GIT~1 :b')),
    () => commitEntries(createFile('.gitmodules', 'a', '120000')),
    () => commitEntries(createModules('url = -a')),
    () => commitEntries(createModules('url = ../../:a')),
    () => commitEntries(createModules('url = https:///a')),
    () => commitEntries(createModules('update = !a')),
    () => commitEntries(createModules('path = a', '../a')),
    () => commitEntries(createFile('.gitattributes', 'a'.repeat(2048))),
    () => commitText(`author Test 1 +0000\ncommitter ${IDENT}\n\n`),
    () => commitText(`author ${IDENT}\ncommitter ${IDENT.replace(' 1 ', ' 01 ')}\n\n`),
    () => commitText(`author ${IDENT}\ncommitter ${IDENT}\nheader`),
    () => commitText(`author ${IDENT}\ncommitter ${IDENT}\n\n\0`),
  ]) {
    createCommit();
    await t.rejects(verifyExport(), /is malformed/, String(createCommit));
    t.throws(runFsck, /error/);
    clearObjects();
  }
  const modules = createModules('path = a\nurl = https://example.com/a\n[submodule "b"]\nurl = ../../b');
  commitEntries(modules, createFile('a.b'), createDirectory('a'), ['160000', 'b', '1'.repeat(40)]);
  t.equal((await verifyExport()).changes.length, 4);
  t.doesNotThrow(runFsck);
});

t.test('loadObjects refuses SHA-256 ids in a SHA-1 repository', async (t) => {
  const { addTree, addCommit, verifyExport } = createExport(t, 'sha256');
  addCommit(addTree([]));
  await t.rejects(verifyExport(), /is not the sha1 id/);
});

const createGitlinks = (count, digit) =>
  Array.from({ length: count }, (_, index) => ['160000', String(index).padStart(5, '0'), digit.repeat(40)]);

t.test('verifyBranch parses a tree once, however many empty commits have it', async (t) => {
  const { addTree, addCommit, verifyExport, readIds } = createExport(t);
  const tree = addTree(createGitlinks(100, '1'));
  for (let index = 0, parents = []; index < 500; index++) parents = [addCommit(tree, parents)];
  t.equal((await verifyExport()).objectIds.length, 501);
  t.strictSame(readIds, [tree]);
});

t.test('verifyBranch charges the changes of a merge once for each parent', async (t) => {
  const { addTree, addCommit, verifyExport } = createExport(t);
  const emptyTree = addTree([]);
  const parents = Array.from({ length: 64 }, (_, index) => addCommit(emptyTree, [], `${SIGNATURES}${index}`));
  addCommit(addTree(createGitlinks(8000, '1')), parents);
  await t.rejects(verifyExport(), { code: 'TOO_LARGE', message: /500000 changes/ });
});

t.test('TreeReader charges the entries that it parses and compares', async (t) => {
  const createEntry = (_, index) => ({ name: Buffer.from(String(index)), id: 'blob', mode: 0o100644 });
  const trees = new TreeReader({ readTree: () => Array.from({ length: 1000 }, createEntry) }, (text) => text);
  await trees.chargeBudget('tree entries to read', 20_000_000 - 3500);
  const change = { path: '', entry: { id: 'new', mode: 0o40000 }, oldEntries: [{ id: 'old', mode: 0o40000 }] };
  await trees.visitChanges(change, skipYield);
  await t.rejects(trees.visitChanges(change, skipYield), { code: 'TOO_LARGE', message: /20000000 tree entries/ });
});
