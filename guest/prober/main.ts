/**
 * The prober's entry point in the sandbox. It reads operations from standard input, and writes their results to
 * standard output.
 */
import { writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { tryOperation, type Ffi } from './attempt.ts';
import type { Operation } from './operations.ts';

/** Loads koffi's addon from base64, since Node has no API for raw system calls. */
function loadAddon(addon: string): Ffi {
  const [addonPath, addonModule] = [join(tmpdir(), 'koffi.node'), { exports: {} }];
  writeFileSync(addonPath, addon, 'base64');
  process.dlopen(addonModule, addonPath);
  return addonModule.exports as Ffi;
}

async function runOperations(): Promise<void> {
  const { operations, addon } = JSON.parse(await text(process.stdin)) as { operations: Operation[]; addon?: string };
  const ffi = addon === undefined ? undefined : loadAddon(addon);
  const results = [];
  for (const operation of operations) results.push(await tryOperation(operation, ffi));
  process.stdout.write(JSON.stringify(results), () => process.exit(0));
}

void runOperations();
