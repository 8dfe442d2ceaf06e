// Random workspaces, random jobs and file methods that change them, and exact snapshots.
import { deepStrictEqual, equal } from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { crc32 } from 'node:zlib';
import * as fc from 'fast-check';
import { decodePath } from '../../src/common/path-encoding.ts';
import { isRoot } from './daemon.js';
import { INITIAL_FILES_SCRIPT } from './random-file-operations.js';

const OPERATIONS_SOURCE = readFileSync(join(import.meta.dirname, 'random-tree-operations.py'), 'utf8');
const OPERATIONS_ARGV = ['/usr/bin/python3', '-ISc', OPERATIONS_SOURCE];
const SETUP_OPERATIONS = ['create', 'create', 'mkdir', 'link', 'symlink', 'chmod', 'append'];
const JOB_OPERATIONS = `create overwrite append writeInPlace writeMapping writeAfterRename writeAfterUnlink
  replaceAtomically truncate chmod fchmod mkdir unlink rmdir removeTree rename renameDirectory renameOntoFile
  renameOntoDirectory renameAndRevert exchange link symlink changeType git`.split(/\s+/);

const REPOSITORY_SCRIPT = `git init -qb main --template=; git add a; git commit -qm one; git add -A; git commit -qm two`;
const UNCOMMITTED_FILES_SCRIPT = String.raw`echo uncommitted >>b/b; mkdir empty read-only; echo content >read-only/a
  chmod 555 read-only; ln a/a/b b/link; ln a/a/b link; echo content >$'a/\xff\n'`;

/** Prints three NUL-terminated fields for each entry, and then the checksum of each readable file. */
const SNAPSHOT_SCRIPT = String.raw`find . -printf '%p\0%y %m %l\0%D:%i\0'; printf '\0'; find . -type f -exec cksum -z {} +; :`;

const randomIndex = fc.nat(9999);
/** Shrinking only removes operations: a smaller index gives another operation, not a simpler one. */
const generateOperations = (kinds, minLength, maxLength) =>
  fc.array(fc.noShrink(fc.tuple(fc.constantFrom(...kinds), randomIndex, randomIndex, randomIndex)), {
    minLength,
    maxLength,
    size: 'max',
  });

export const randomTree = fc.record({
  hasRepository: fc.boolean(),
  operations: generateOperations(SETUP_OPERATIONS, 0, 20),
});
export const generateJob = (minLength, maxLength) =>
  fc.record({ operations: generateOperations(JOB_OPERATIONS, minLength, maxLength) });
const randomFileCall = fc.record({
  method: fc.constantFrom('files.write', 'files.upload', 'files.remove'),
  pathIndex: randomIndex,
  suffix: fc.constantFrom('', '', '', '/new', '/new/nested'),
  mode: fc.constantFrom(undefined, 0o600, 0o755),
});
/** A job, or a call of a file method. */
export const randomStep = fc.oneof(
  { arbitrary: generateJob(1, 25), weight: 3 },
  { arbitrary: randomFileCall, weight: 1 },
);

/** Fills `workspace` with a value of `randomTree`. */
export function populateWorkspace(daemon, { hasRepository, operations }, workspace = daemon.createWorkspace()) {
  const scripts = [INITIAL_FILES_SCRIPT, hasRepository ? REPOSITORY_SCRIPT : '', UNCOMMITTED_FILES_SCRIPT];
  daemon.runOnHost(workspace, scripts.join('\n'));
  execFileSync(OPERATIONS_ARGV[0], OPERATIONS_ARGV.slice(1), { cwd: workspace, input: JSON.stringify(operations) });
  return workspace;
}

/** Returns the `run` parameters for a value of `generateJob`. The job prints one line after each operation. */
export const createJobRequest = ({ operations }) => ({ argv: OPERATIONS_ARGV, stdin: JSON.stringify(operations) });

/** Runs a value of `generateJob` in `target`, which names a workspace or a sandbox. */
export async function runJob(daemon, target, job) {
  const result = await daemon.run({ ...target, ...createJobRequest(job) });
  equal(result.exitCode, 0, `the job failed: ${JSON.stringify(result)}`);
  return result;
}

/** Calls a file method on a path of `snapshot`, and returns a log line. The method may refuse a random path. */
export async function callFileMethod(daemon, sandbox, snapshot, { method, pathIndex, suffix, mode }) {
  const paths = Object.keys(snapshot).filter((path) => !path.includes('.git'));
  const path = paths[pathIndex % paths.length] + (method === 'files.remove' ? '' : suffix);
  const data = `${method} ${pathIndex}\n`;
  const callsByMethod = {
    'files.write': () => daemon.call(method, { sandbox, path, data, mode }),
    'files.remove': () => daemon.call(method, { sandbox, path, recursive: true }),
    async 'files.upload'() {
      const { transfer } = await daemon.call(method, { sandbox, path, mode });
      await daemon.call('files.upload.write', { transfer, data: btoa(data) });
      await daemon.call('files.upload.commit', { transfer });
    },
  };
  try {
    await callsByMethod[method]();
    return `${method} ${JSON.stringify(path)}: ok`;
  } catch (error) {
    if (!['FORBIDDEN', 'INVALID_REQUEST', 'NOT_FOUND'].includes(error.code)) throw error;
    return `${method} ${JSON.stringify(path)}: ${error.message}`;
  }
}

/** Maps each path to its type, mode, symlink target, checksum and the other paths of its inode. */
function parseSnapshot(output) {
  const [, entryText, checksumText] = /^((?:(?:[^\0]+\0){3})*)\0(.*)$/s.exec(decodePath(output));
  const checksums = new Map(
    checksumText.matchAll(/(\d+ \d+) ([^\0]+)\0/g).map(([, checksum, path]) => [path, checksum]),
  );
  const entries = [...entryText.matchAll(/([^\0]+)\0([^\0]+)\0([^\0]+)\0/g)]
    .map(([, path, metadata, inode]) => ({ path, metadata, inode }))
    .sort((first, second) => (first.path < second.path ? -1 : 1));
  const entriesByInode = Map.groupBy(entries, ({ inode }) => inode);
  return Object.fromEntries(
    entries.map(({ path, metadata, inode }) => {
      const linkPaths = metadata.startsWith('d') ? [] : entriesByInode.get(inode).map((entry) => entry.path);
      const linkText = linkPaths.length > 1 ? `, hard links ${JSON.stringify(linkPaths)}` : '';
      return [path, `${metadata}${checksums.get(path) ?? ''}${linkText}`];
    }),
  );
}

/** Returns the mode, object id, flags and path of each entry in a git index of version 2. */
function listIndexEntries(index) {
  const entries = [];
  for (let offset = 12; entries.length < index.readUInt32BE(8);) {
    const pathEnd = index.indexOf(0, offset + 62);
    entries.push(`${index.readUInt32BE(offset + 24)} ${index.toString('hex', offset + 40, pathEnd)}`);
    offset += (pathEnd - offset + 8) & ~7;
  }
  return entries;
}

/** For an unprivileged user, a user namespace makes inaccessible entries readable. */
export function snapshotHost(workspace) {
  const [program, ...args] = [...(isRoot ? [] : ['unshare', '-r']), 'sh', '-ec', SNAPSHOT_SCRIPT];
  const snapshot = parseSnapshot(execFileSync(program, args, { cwd: workspace }));
  // The history ignores a refresh of the file metadata that the index caches, so only its entries are compared.
  const indexPath = './.git/index';
  if (snapshot[indexPath]) {
    const entries = listIndexEntries(readFileSync(join(workspace, indexPath)));
    snapshot[indexPath] = snapshot[indexPath].replace(/\d+ \d+$/, `${crc32(entries.join())} ${entries.length} entries`);
  }
  return snapshot;
}

/** Returns the snapshot of the entries that a job in `sandbox` can access. */
export async function snapshotSandbox(daemon, sandbox) {
  const { stdout } = await daemon.run({ sandbox, shell: `{ ${SNAPSHOT_SCRIPT}; } | base64` });
  return parseSnapshot(Buffer.from(stdout, 'base64'));
}

export const listDifferences = (actual, expected) =>
  Object.keys({ ...actual, ...expected })
    .filter((path) => actual[path] !== expected[path])
    .map(
      (path) => `${JSON.stringify(path)}: expected ${expected[path] ?? 'no entry'}, got ${actual[path] ?? 'no entry'}`,
    );

export function assertSameTree(actual, expected, description) {
  const differences = listDifferences(actual, expected);
  deepStrictEqual(differences, [], `the tree differs ${description}:\n${differences.slice(0, 20).join('\n')}`);
}
