// The reference sandbox, @anthropic-ai/sandbox-runtime. It is installed in .toolchain on first use.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { CHECKOUT_DIRECTORY } from '../../test/support/daemon.js';
import { runOnHost } from './workloads.js';

const PACKAGE_NAME = '@anthropic-ai/sandbox-runtime';
const PACKAGE_VERSION = '0.0.84';
const INSTALL_DIRECTORY = join(CHECKOUT_DIRECTORY, '.toolchain', `srt-${PACKAGE_VERSION}`);

async function getInstalledPath(file) {
  const path = join(INSTALL_DIRECTORY, 'node_modules', PACKAGE_NAME, 'dist', file);
  const specifier = `${PACKAGE_NAME}@${PACKAGE_VERSION}`;
  if (!existsSync(path))
    await runOnHost(['npm', 'install', '--ignore-scripts', '--prefix', INSTALL_DIRECTORY, specifier]);
  return path;
}

/** The closest equivalent of the `workspace` policy. */
const createSettings = (allowedDomains = []) => ({
  network: { allowedDomains, deniedDomains: [] },
  filesystem: { denyRead: ['.env'], allowWrite: ['.'], denyWrite: [] },
});

/** Starts srt as a library, as an agent runtime would. Returns a function that runs a shell command in a workspace. */
export async function startSrt(bench, allowedDomains) {
  const { SandboxManager } = await import(await getInstalledPath('index.js'));
  await SandboxManager.initialize(createSettings(allowedDomains));
  bench.teardown(async () => {
    await SandboxManager.reset();
    process.chdir(CHECKOUT_DIRECTORY);
  });
  return async (workspace, shell) => {
    process.chdir(workspace);
    try {
      return await runOnHost([await SandboxManager.wrapWithSandbox(shell)], { shell: true, env: bench.daemon.env });
    } finally {
      SandboxManager.cleanupAfterCommand();
    }
  };
}

export async function createSrtCommand({ daemon }) {
  const file = join(daemon.createWorkspace({ 'srt.json': JSON.stringify(createSettings()) }), 'srt.json');
  return [process.execPath, await getInstalledPath('cli.js'), '--settings', file];
}
