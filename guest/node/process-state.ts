/** Gives a pre-warmed process the state that `node -e` would have if it were started for this request. */
import { builtinModules, createRequire } from 'node:module';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { constants, runInThisContext } from 'node:vm';
import type { Evaluation } from '../../src/common/guest-messages.ts';
import { defineGlobal, type Platform } from '../javascript/scope.ts';

type StdioStream = NodeJS.WriteStream & { _handle?: { setBlocking?(blocking: boolean): void } };

export function prepareProcess(): void {
  process.argv.length = 1;
  // Node buffers writes to a full non-blocking pipe, and discards that buffer at exit.
  for (const stream of [process.stdout, process.stderr] as StdioStream[]) stream._handle?.setBlocking?.(true);

  const warningListeners = process.listeners('warning');
  process.removeAllListeners('warning').on('warning', (warning) => {
    const isPermissionWarning = warning.name === 'SecurityWarning' && warning.message.includes('--allow-');
    if (!isPermissionWarning && warning.name !== 'ExperimentalWarning')
      for (const listener of warningListeners) listener(warning);
  });

  for (const name of builtinModules.filter((name) => /^[a-z][a-z\d_]*$/.test(name) && !(name in globalThis))) {
    const getModule = (): unknown => process.getBuiltinModule(name);
    Object.defineProperty(globalThis, name, {
      get: getModule,
      set: (value) => defineGlobal(name, value),
      configurable: true,
    });
  }
  const exports = {};
  defineGlobal('exports', exports);
  defineGlobal('module', { exports });
}

type ProcessSettings = Pick<Evaluation, 'cwd' | 'env' | 'umask'>;

/** Applies only what differs from `previousSettings`, so that a REPL's chdir() and process.env changes persist. */
export function applySettings({ cwd, env, umask }: ProcessSettings, previousSettings?: ProcessSettings): void {
  if (cwd !== previousSettings?.cwd) {
    process.chdir(cwd);
    defineGlobal('require', createRequire(join(cwd, '[eval]')));
    defineGlobal('__dirname', cwd);
    defineGlobal('__filename', join(cwd, '[eval]'));
  }
  if (umask !== previousSettings?.umask) process.umask(umask);
  // process.env is mutated, not replaced: only that object updates the real environment and the time zone.
  for (const name of Object.keys(previousSettings?.env ?? process.env)) {
    if (!Object.hasOwn(env, name)) Reflect.deleteProperty(process.env, name);
  }
  for (const [name, value] of Object.entries(env)) if (value !== previousSettings?.env[name]) process.env[name] = value;
}

/** `import()` resolves relative to the calling script, so it is called from a script whose filename is in `cwd`. */
export function createModuleLoader(cwd: string): Omit<Platform, 'runContinuation'> {
  const filename = join(cwd, '[eval]');
  const options = { filename, importModuleDynamically: constants.USE_MAIN_CONTEXT_DEFAULT_LOADER };
  return {
    meta: { url: pathToFileURL(filename).href, dirname: cwd, filename },
    import(specifier, attributes) {
      const text = '(specifier, options) => import(specifier, options)\n//# sourceURL=cordon:import';
      return (runInThisContext(text, options) as Platform['import'])(specifier, attributes);
    },
  };
}
