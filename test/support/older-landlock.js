// A test double, loaded into a daemon with --import, that reports the Landlock ABI in LANDLOCK_ABI. The daemon then
// uses no newer feature, so the kernel enforces only the rules of that ABI.
import { registerHooks } from 'node:module';
import './unbundled.js';

const source = `export const getLandlockVersion = () => ${Number(process.env.LANDLOCK_ABI)};`;
registerHooks({
  load: (url, context, nextLoad) =>
    url.endsWith('/src/os/ffi/landlock.ts') ? { format: 'module', shortCircuit: true, source } : nextLoad(url, context),
});
