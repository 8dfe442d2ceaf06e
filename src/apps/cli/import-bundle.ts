import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { useCodeCache } from '../../common/code-cache.ts';
import { INSTALL_DIRECTORY } from '../../common/installation.ts';

/** Imports a module that scripts/build.js bundles separately, to keep its dependencies out of the CLI's bundle. */
export function importBundle<Module>(name: string): Promise<Module> {
  useCodeCache();
  return import(pathToFileURL(join(INSTALL_DIRECTORY, `dist/bundles/${name}.js`)).href) as Promise<Module>;
}
