// Usage: node interrupted.js STORE METHOD STEP [SCRIPT]
// Calls METHOD on the stage. After step number STEP it kills itself, or runs SCRIPT in the workspace.
// A step is a call that renames, removes, creates or chmods a path.
import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { StageStore } from '../../../src/workspace/staging/stages.ts';
import { Tree } from '../../../src/workspace/staging/tree.ts';

const [storeDirectory, method, interruptedStep, script] = process.argv.slice(2);
const stage = (await StageStore.open(storeDirectory)).get('one');
let stepCount = 0;

function countStep(result) {
  if (++stepCount !== Number(interruptedStep)) return result;
  if (script) execFileSync('bash', ['--norc', '-c', script], { cwd: stage.workspace });
  else process.kill(process.pid, 'SIGKILL');
  return result;
}

function instrumentMethod(object, methodName) {
  const originalMethod = object[methodName];
  object[methodName] = function (...args) {
    const result = originalMethod.apply(this, args);
    return result instanceof Promise ? result.then(countStep) : countStep(result);
  };
}

for (const name of ['rename', 'unlink', 'rmdir', 'mkdir', 'chmod', 'ftruncate', 'symlink'])
  instrumentMethod(fs, `${name}Sync`);
instrumentMethod(fs.promises, 'rename');
instrumentMethod(Tree.prototype, 'rename');
syncBuiltinESMExports();

const paths = method === 'discardOne' ? ['added'] : undefined;
const outcome = await stage[paths ? 'discard' : method](paths, () => undefined).then(
  () => 'done',
  (error) => error.details?.conflicts ?? error.stack,
);
console.log(JSON.stringify({ outcome, wasInterrupted: stepCount >= Number(interruptedStep) }));
