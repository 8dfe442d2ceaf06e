// The same shell command in a sandbox and on the host.
import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { CHECKOUT_DIRECTORY } from '../../../test/support/daemon.js';
import { createHostCandidate, createFileTree } from '../workloads.js';

/** `extraReferences` maps names to additional shell commands that run on the host. */
function createShellComparison(bench, workspace, shell, { target = 1.05, rounds = 10, extraReferences = {} } = {}) {
  const createReference = ([name, script]) =>
    createHostCandidate(name, ['bash', '--norc', '-c', script], { cwd: workspace, env: bench.daemon.env });
  return {
    cordon: { run: () => bench.run({ workspace, shell }) },
    references: [
      { ...createReference(['unsandboxed', shell]), target },
      ...Object.entries(extraReferences).map(createReference),
    ],
    rounds,
  };
}

const copyFromCheckout = (sourcePath, destinationPath) =>
  cpSync(join(CHECKOUT_DIRECTORY, sourcePath), destinationPath, { recursive: true });

export const TSC_COMMAND = 'node node_modules/typescript/bin/tsc';

/** Returns a workspace with 200 modules and the compiler. */
export function createTypeScriptProject(bench) {
  const modules = Array.from({ length: 200 }, (_, index) => [
    `src/m${index}.ts`,
    `import * as first from './m0.js';\nexport const sum${index} = (list: number[]) => list.map((n) => n + Object.keys(first).length);\n`,
  ]);
  const compilerOptions = { strict: true, outDir: 'out', rootDir: 'src', declaration: true, types: [] };
  const workspace = bench.createProject({
    ...Object.fromEntries(modules),
    'src/m0.ts': 'export const first = 0;\n',
    'tsconfig.json': JSON.stringify({ compilerOptions, include: ['src'] }),
  });
  copyFromCheckout('node_modules/typescript', join(workspace, 'node_modules/typescript'));
  return workspace;
}

export const toolRows = {
  'tsc, 200 modules'(bench) {
    const workspace = createTypeScriptProject(bench);
    // tsc stores its compile cache in /tmp, which is empty in a fresh sandbox.
    const extraReferences = {
      'unsandboxed, with an empty TMPDIR': `TMPDIR=$(mktemp -d -p '${bench.daemon.directory}') ${TSC_COMMAND}`,
    };
    return createShellComparison(bench, workspace, TSC_COMMAND, { extraReferences });
  },
  "a C build: Cordon's launcher"(bench) {
    const workspace = bench.createProject();
    copyFromCheckout('native/launcher', join(workspace, 'launcher'));
    return createShellComparison(bench, workspace, 'cc -O2 -D_GNU_SOURCE -o out launcher/{.,files,network}/*.c', {
      rounds: 5,
    });
  },
  'git status, 20,000 files'(bench) {
    const workspace = bench.createProject(createFileTree(20_000, 'src'));
    return createShellComparison(bench, workspace, 'git status --short', { rounds: 30 });
  },
  'tar extraction, 5,000 small files'(bench) {
    const workspace = bench.createProject(createFileTree(5000));
    bench.daemon.runOnHost(workspace, 'tar cf lib.tar lib && rm -r lib');
    // The previous round's files are kept: ext4 skips recently freed inodes, which would slow this round.
    return createShellComparison(bench, workspace, 'cd "$(mktemp -d -p .)" && tar xf ../lib.tar', { target: 1.6 });
  },
  'grep -r, 5,000 small files'(bench) {
    return createShellComparison(
      bench,
      bench.createProject(createFileTree(5000)),
      'grep -rc absent lib >/dev/null; [ $? = 1 ]',
      {
        target: 2.2,
      },
    );
  },
  '`true` in a workspace of 2,000,000 files'(bench) {
    const [largeWorkspace, emptyWorkspace] = [bench.createProject(), bench.createProject()];
    // Hard links, so that the file system needs few inodes.
    const createScript = 'mkdir 0; (cd 0; touch {1..1000}.js); for index in {1..1999}; do cp -al 0 $index; done';
    bench.daemon.runOnHost(largeWorkspace, createScript);
    const createTrueRunner = (workspace) => () => bench.run({ workspace, argv: ['true'] });
    return {
      cordon: { run: createTrueRunner(largeWorkspace) },
      references: [{ name: 'an empty workspace', run: createTrueRunner(emptyWorkspace), target: 1.5 }],
    };
  },
  'tar extraction, a gzipped package'(bench) {
    const workspace = bench.createProject();
    bench.daemon.runOnHost(workspace, `tar czf lib.tgz -C '${CHECKOUT_DIRECTORY}/node_modules' eslint zod typescript`);
    return createShellComparison(bench, workspace, 'cd "$(mktemp -d -p .)" && tar xf ../lib.tgz', { target: 1.2 });
  },
};
