// The common task of the adapter tests: write a script, run it, and trigger a denial.
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

export const TASK_FILES = { '.env': 'KEY=canary\n', '.envrc': 'original\n' };
export const SUM_SCRIPT = 'echo "sum $((40 + 2))"\n';
export const RUN_COMMAND = 'bash sum.sh';
export const DENIED_COMMAND = 'echo changed > .envrc';

/** `runText` and `deniedText` are the tool results that the model received for RUN_COMMAND and DENIED_COMMAND. */
export function assertTaskResults(t, workspace, runText, deniedText) {
  t.equal(readFileSync(join(workspace, 'sum.sh'), 'utf8').trim(), SUM_SCRIPT.trim());
  t.match(runText, /exited with status 0\.\n.*untrusted data[^]*\[stdout\]\nsum 42\n/);
  t.match(deniedText, /policy blocked 1 of its actions[^]*Blocked from writing \S+\/\.envrc\. .*protect/);
  t.equal(readFileSync(join(workspace, '.envrc'), 'utf8'), TASK_FILES['.envrc']);
}

/** Asserts that `openAdapter` throws without a daemon, and that `runCommand` throws and runs nothing after it stops. */
export async function assertFailsClosed(t, cordon, openAdapter, runCommand) {
  const { options, workspace, client } = cordon;
  await t.rejects(openAdapter({ ...options, socket: `${options.socket}.absent` }), { code: 'NO_DAEMON' });
  const adapter = await openAdapter(options);
  await runCommand(adapter, `touch ${workspace}/before`);
  await client.stop({ now: true });
  await t.rejects(runCommand(adapter, `touch ${workspace}/after`), { name: 'DaemonError' });
  t.strictSame(
    ['before', 'after'].map((name) => existsSync(join(workspace, name))),
    [true, false],
  );
  await adapter.close();
}
