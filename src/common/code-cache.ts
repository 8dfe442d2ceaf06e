/** Caches compiled code. Node executes it, so the cache is in dist/, which no job can write. */
import { existsSync, mkdirSync, readFileSync, renameSync, statSync, writeFileSync } from 'node:fs';
import { createRequire, enableCompileCache } from 'node:module';
import { dirname, join } from 'node:path';
import { constants, Script } from 'node:vm';
import { INSTALL_DIRECTORY, readFileVersion } from './installation.ts';
import { ignoreError } from './protocol/refusal.ts';

const CACHE_DIRECTORY = join(INSTALL_DIRECTORY, 'dist/.cache');
/** Long enough for a daemon's first job, and too short for V8 to discard the code that only its start uses. */
const SAVE_DELAY_MS = 2000;

/** Only the owner of dist/ has a cache: another user's files would block an upgrade. */
const isInstallationOwner = (): boolean => statSync(dirname(CACHE_DIRECTORY)).uid === process.geteuid?.();

/** Enables Node's compile cache for the modules that are loaded later. */
export function useCodeCache(): void {
  if (!isInstallationOwner()) return;
  // Node creates the cache directories with mode 0777, masked by the umask.
  const umask = process.umask(0o022);
  enableCompileCache(CACHE_DIRECTORY);
  process.umask(umask);
}

function saveCompiledCode(script: Script, cacheFile: string): void {
  try {
    // Not recursive, since an upgrade may have removed dist/.
    if (!existsSync(CACHE_DIRECTORY)) mkdirSync(CACHE_DIRECTORY, 0o755);
    const tempFile = `${cacheFile}.${process.pid}`;
    // V8 verifies no checksum, so a partial file must never have the final name.
    writeFileSync(tempFile, script.createCachedData(), { mode: 0o644, flush: true });
    renameSync(tempFile, cacheFile);
  } catch {
    // The installation is read-only, or its disk is full.
  }
}

/**
 * Runs the CommonJS bundle dist/bin/`name`.cjs, and returns its exports. Node's cache omits the functions that are
 * compiled at their first call, so this one is saved after a delay, or at an earlier exit with status 0.
 */
export function runCachedBundle(name: string, cacheName = name): unknown {
  const file = join(INSTALL_DIRECTORY, `dist/bin/${name}.cjs`);
  // V8 compares only the length of the source.
  const cacheFile = join(CACHE_DIRECTORY, `${cacheName}-${process.version}-${readFileVersion(file)}`);
  const hasCache = isInstallationOwner();
  const cachedData = hasCache ? ignoreError(() => readFileSync(cacheFile)) : undefined;
  const script = new Script(`(function (module, require, __dirname) {${readFileSync(file, 'utf8')}\n})`, {
    filename: file,
    cachedData,
    importModuleDynamically: constants.USE_MAIN_CONTEXT_DEFAULT_LOADER,
  });
  let isSavePending = hasCache && (!cachedData || script.cachedDataRejected === true);
  const saveCacheOnce = (exitCode = 0): void => {
    if (isSavePending && exitCode === 0) saveCompiledCode(script, cacheFile);
    isSavePending = false;
  };
  if (isSavePending) {
    setTimeout(saveCacheOnce, SAVE_DELAY_MS).unref();
    process.on('exit', saveCacheOnce);
  }
  const bundleModule = { exports: {} };
  (script.runInThisContext() as (...args: unknown[]) => void)(bundleModule, createRequire(file), dirname(file));
  return bundleModule.exports;
}
