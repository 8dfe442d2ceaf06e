// Shared workloads. Each throws if it fails, so that no failure is timed.
import { spawn } from 'node:child_process';
import { once } from 'node:events';

export const MB = 2 ** 20;
const MAX_OUTPUT_CHARACTERS = 2 ** 16;

/** Runs a program on the host, and returns the start of its output. */
export async function runOnHost([program, ...args], { input, ...options } = {}) {
  const child = spawn(program, args, options);
  const output = { stdout: '', stderr: '' };
  child.stdin.end(input);
  for (const name of Object.keys(output)) {
    child[name]?.on('data', (chunk) => output[name].length < MAX_OUTPUT_CHARACTERS && (output[name] += chunk));
  }
  const [status] = await once(child, 'close');
  if (status !== 0) throw new Error(`${program} exited with status ${status}: ${output.stderr}`);
  return output;
}

export function requireSuccess(result) {
  if (result.exitCode !== 0) throw new Error(`the job failed: ${JSON.stringify(result).slice(0, 2000)}`);
  return result;
}

export function assertEqual(actual, expected) {
  if (actual !== expected) throw new Error(`expected ${expected}, got ${actual}`);
}

export const createHostCandidate = (name, argv, options) => ({ name, run: () => runOnHost(argv, options) });

/** Returns a map of `fileCount` paths under `root` to their content, with 20 files per directory. */
export const createFileTree = (fileCount, root = 'lib') =>
  Object.fromEntries(
    Array.from({ length: fileCount }, (_, index) => {
      const directory = Math.floor(index / 20);
      return [`${root}/${directory % 100}/${directory}/${index}.js`, `export const value = ${index};\n`];
    }),
  );
