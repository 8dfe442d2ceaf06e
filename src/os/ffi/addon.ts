/** Exports koffi for the prober of `cordon profile verify`, which makes raw system calls. */
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';

export { default as koffi } from 'koffi';

/** Returns the native addon that koffi has loaded, in base64. */
export function readKoffiAddon(): string {
  const addonPath = Object.keys(createRequire(`${import.meta.dirname}/`).cache).find((path) =>
    path.endsWith('/koffi.node'),
  );
  return readFileSync(addonPath ?? 'koffi.node', 'base64');
}
