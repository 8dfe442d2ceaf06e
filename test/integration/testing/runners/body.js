import assert from 'node:assert/strict';
import { appendFileSync, existsSync } from 'node:fs';
import { testCordon } from 'cordon/testing';

const workspaces = [];

/** The test body. Each runner runs it twice concurrently. */
export async function runFixtureTest(context, name) {
  const { run, workspace } = await testCordon(context, { files: { name } });
  workspaces.push(workspace);
  assert.equal((await run('cat name')).stdout, name);
}

/** Runs after both tests, to show that the runner's hook removed the workspaces before the process exited. */
export function writeReport() {
  appendFileSync(process.env.REPORT_PATH, JSON.stringify(workspaces.map(existsSync)));
}
