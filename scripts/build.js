// Builds dist/: the modules and their types, the bundles that must start quickly, the guests and the launcher.
import { chmod, cp, mkdir, readdir, readFile, rm, utimes, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { build } from 'esbuild';
import { execa } from 'execa';
import { compileBuiltInDocuments } from '../src/policy/built-in-documents.ts';
import { getLauncherFlags, getLauncherSources } from './build-sources.js';

const runProgram = execa({ stdio: 'inherit', preferLocal: true });
const NODE_26_ABI = 147;
const startTime = new Date();
/** The directories of the packages that are copied into dist/. */
const copiedPackageDirectories = new Set();

/** A single CommonJS file loads much faster than a module graph. */
async function buildBundle(entryPoints, options) {
  const { metafile } = await build({
    metafile: true,
    entryPoints,
    bundle: true,
    platform: 'node',
    target: 'node26',
    format: 'cjs',
    outdir: 'dist',
    outExtension: { '.js': '.cjs' },
    logLevel: 'warning',
    define: { 'import.meta.dirname': '__dirname' },
    ...options,
  });
  for (const input of Object.keys(metafile.inputs)) {
    const [directory] = /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(input) ?? [];
    if (directory) copiedPackageDirectories.add(directory);
  }
}

async function writeLicences() {
  const licenceTexts = [...copiedPackageDirectories].sort().map(async (directory) => {
    const name = (await readdir(directory)).find((file) => /^licen[cs]e/i.test(file));
    if (!name) throw new Error(`${directory} is copied into dist/ but has no licence file`);
    return `== ${directory.split('node_modules/').at(-1)} ==\n\n${await readFile(join(directory, name), 'utf8')}`;
  });
  await writeFile('dist/THIRD-PARTY-LICENSES', (await Promise.all(licenceTexts)).join('\n'));
}

/**
 * Builds the exported modules and their types. Adapters annotate their exports, so framework types are not resolved.
 */
async function buildModules() {
  await runProgram('tsc', ['--noCheck', '--project', 'tsconfig.package.json']);
  await runProgram('tsc', ['--noCheck', '--noResolve', '--project', 'src/client/integrations/adapters']);
}

const buildSchemas = () => import('./build-schemas.js');

/**
 * commander imports child_process only for executable subcommands, which Cordon does not use. The stub saves startup
 * time.
 */
const stubChildProcessPlugin = {
  name: 'stub-child-process',
  setup(bundler) {
    bundler.onResolve({ filter: /^node:child_process$/ }, ({ path, importer }) =>
      importer.includes('/node_modules/commander/') ? { path, namespace: 'unused' } : undefined,
    );
    bundler.onLoad({ filter: /./, namespace: 'unused' }, () => ({ contents: 'export default {};' }));
  },
};

async function buildCli() {
  await buildBundle({ 'bin/cli': 'src/apps/cli/main.ts' }, { plugins: [stubChildProcessPlugin] });
  await buildBundle(
    { 'bin/cordon': 'src/apps/cli/start.ts' },
    { target: 'node10', banner: { js: '#!/usr/bin/env node' } },
  );
  await chmod('dist/bin/cordon.cjs', 0o755);
}

/**
 * One file, so that a running daemon loads no code from an installation that may have been replaced. Without comments it
 * is ASCII, which V8 stores in half the memory.
 */
const buildDaemon = () =>
  buildBundle({ 'bin/daemon': 'src/daemon/serve.ts' }, { external: ['koffi'], minifyWhitespace: true, lineLimit: 120 });

/** Bundles the daemon's entry point and the modules that src/apps/cli/import-bundle.ts loads. */
function buildBundles() {
  const names = [
    'daemon/main',
    'daemon/token-issuer',
    'apps/profile/index',
    'apps/profile/verify/index',
    'apps/console/server',
    'apps/prometheus',
    'client/integrations/mcp/serve',
  ];
  return buildBundle(
    {
      ...Object.fromEntries(names.map((name) => [name, `src/${name}.ts`])),
      'daemon/serve': 'src/daemon/load-bundle.ts',
    },
    {
      ...{ format: 'esm', splitting: true, outdir: 'dist/bundles', outExtension: {}, define: {} },
      external: ['koffi'],
      // CommonJS libraries need `require` to load Node's built-in modules.
      banner: { js: "const require = globalThis.process.getBuiltinModule('module').createRequire(import.meta.url);" },
    },
  );
}

function buildConsole() {
  const entryPoints = ['main.ts', 'style.css', 'index.html', 'icon.svg'].map((name) => `src/apps/console/page/${name}`);
  const loader = { '.html': 'copy', '.svg': 'copy' };
  return build({ entryPoints, loader, bundle: true, format: 'esm', outdir: 'dist/console', logLevel: 'warning' });
}

/** The wrapper captures globals at startup: a job's code shares them, and may redeclare `Map` or `process`. */
function createGlobalsWrapper(extraNames) {
  const names = `Array ArrayBuffer Boolean DataView Date Error Function JSON Map Math Number Object Promise Reflect RegExp
    Set String Symbol SyntaxError TypeError Uint8Array parseFloat parseInt ${extraNames}`;
  return {
    banner: { js: `(() => { 'use strict'; const { ${names.trim().split(/\s+/).join(', ')} } = globalThis;` },
    footer: { js: '})();' },
  };
}

async function copyIsolatedVm() {
  // isolated-vm has no prebuilt binary for an Intel Mac.
  if (process.platform === 'darwin' && process.arch === 'x64') return;
  const libc = process.report.getReport().header.glibcVersionRuntime ? 'glibc' : 'musl';
  const packageDirectory = dirname(fileURLToPath(import.meta.resolve('isolated-vm/package.json')));
  copiedPackageDirectories.add(packageDirectory);
  const directory = join(packageDirectory, 'prebuilds', `${process.platform}-${process.arch}`);
  for (const name of await readdir(directory)) {
    const [, abi, targetLibc = libc] = /\.abi(\d+)(?:\.(\w+))?\.node$/.exec(name);
    if (targetLibc === libc && Number(abi) >= NODE_26_ABI)
      await cp(join(directory, name), `dist/guest/isolated-vm.abi${abi}.node`);
  }
}

/** dist/guest is the only part of Cordon that is visible in a sandbox, so it must be self-contained. */
async function buildGuests() {
  await Promise.all([
    buildBundle(
      { 'guest/node': 'guest/node/main.ts', 'guest/typescript': 'guest/javascript/typescript.ts' },
      createGlobalsWrapper('Atomics Buffer process setImmediate'),
    ),
    buildBundle({ 'guest/isolate': 'guest/isolate/main.ts' }),
    buildBundle(
      { 'guest/inside': 'guest/isolate/inside/main.ts' },
      { ...createGlobalsWrapper(''), platform: 'neutral', keepNames: true },
    ),
    cp('guest/python', 'dist/guest', { recursive: true }),
    copyIsolatedVm(),
  ]);
}

const buildProber = () => buildBundle({ 'bin/prober': 'guest/prober/main.ts' });

async function buildLauncher() {
  const compilerArgs = [
    ...getLauncherFlags(process.platform),
    '-o',
    'dist/bin/cordon-launcher',
    ...getLauncherSources(process.platform),
  ];
  if (process.platform === 'darwin') return void (await runProgram('cc', compilerArgs));
  compilerArgs.push('-s');
  // A static launcher starts and forks faster, but not every distribution ships a static C library.
  const staticBuild = await execa('cc', ['-static-pie', ...compilerArgs], { reject: false });
  if (staticBuild.failed) await runProgram('cc', compilerArgs);
  else process.stderr.write(staticBuild.stderr);
  await chmod('dist/bin/cordon-launcher', 0o755);
}

await rm('dist', { recursive: true, force: true });
await mkdir('dist/bin', { recursive: true });
await mkdir('dist/guest');
const buildSteps = [
  buildModules,
  buildSchemas,
  compileBuiltInDocuments,
  buildCli,
  buildDaemon,
  buildBundles,
  buildConsole,
  buildGuests,
  buildProber,
  buildLauncher,
];
await Promise.all(buildSteps.map((runStep) => runStep()));
await writeLicences();
// Sets the mtime to `startTime`, so that a file edited during the build triggers a rebuild.
await writeFile('dist/.built', '');
await utimes('dist/.built', startTime, startTime);
