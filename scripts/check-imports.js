// Fails if a test or script imports a missing file, or a name that the module does not export at run time.
// TypeScript does not check these files, and some of them run only on other platforms.
import { globSync } from 'node:fs';
import { build } from 'esbuild';

await build({
  entryPoints: globSync('{test,scripts}/**/*.js'),
  bundle: true,
  packages: 'external',
  platform: 'node',
  format: 'esm',
  splitting: true,
  outdir: 'unused',
  write: false,
  logLevel: 'error',
  logOverride: { 'import-is-undefined': 'error' },
}).catch(() => (process.exitCode = 1));
