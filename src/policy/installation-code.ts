import { existsSync, readFileSync, realpathSync } from 'node:fs';
import { join } from 'node:path';
import { INSTALL_DIRECTORY } from '../common/installation.ts';
import { getAncestors } from '../os/paths.ts';

/** The paths that scripts/cordon builds or runs in a source checkout. */
const CHECKOUT_PATHS = [
  'dist',
  'node_modules',
  'sandbox-profiles',
  'package.json',
  'package-lock.json',
  'tsconfig.json',
  'tsconfig.package.json',
  'src',
  'guest',
  'native',
  'scripts',
  '.toolchain',
  '.npmrc',
];

type PackageManifest = Partial<Record<'dependencies' | 'optionalDependencies', Record<string, string>>>;

/** Adds `directory` and its transitive dependencies, which a package manager may hoist out of it, to `packages`. */
function collectDependencies(directory: string, packages: Set<string>): Set<string> {
  if (packages.has(directory)) return packages;
  packages.add(directory);
  const manifest = JSON.parse(readFileSync(join(directory, 'package.json'), 'utf8')) as PackageManifest;
  for (const name of Object.keys({ ...manifest.dependencies, ...manifest.optionalDependencies })) {
    const candidates = [directory, ...getAncestors(directory)].map((path) => join(path, 'node_modules', name));
    const installedPath = candidates.find((path) => existsSync(join(path, 'package.json')));
    if (installedPath) collectDependencies(realpathSync(installedPath), packages);
  }
  return packages;
}

/** Returns the paths of all code that the daemon runs outside a sandbox. No job may write them. */
export function getDaemonCodePaths(): string[] {
  const isInstalled = INSTALL_DIRECTORY.includes('/node_modules/');
  const codePaths = isInstalled
    ? collectDependencies(INSTALL_DIRECTORY, new Set())
    : CHECKOUT_PATHS.map((name) => join(INSTALL_DIRECTORY, name));
  return [...codePaths, process.execPath];
}
