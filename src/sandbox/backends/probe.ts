import type { Plan } from '../../policy/plan.ts';
import { FileRules } from '../../workspace/rules/file-rules.ts';
import type { Backend } from '../backend.ts';
import { Job } from '../job.ts';
import type { ExitStatus } from '../launcher/exit-status.ts';

// The script opens the canary, since Landlock does not affect `test -r`.
const COMMON_SCRIPT = `
  (: <"$1") 2>/dev/null && echo "the canary file is readable"
  (: >>"$1") 2>/dev/null && echo "the canary file is writable"
  echo probe >/dev/null || echo "/dev/null is not writable"`;

const PROBE_TIMEOUT_MS = 10_000;

/**
 * Runs one command in a temporary sandbox with `plan`. Throws unless the command ran and was confined.
 * `extraScript` is shell code that prints a line for each failure. It receives `workspace` as $2.
 */
export async function runProbeJob(
  openInstance: Backend['openInstance'],
  plan: Plan,
  canaryPath: string,
  { extraScript = '', workspace = '' } = {},
): Promise<ExitStatus> {
  const options = { limits: plan.policy.limits, hasGuests: false };
  const rules = new FileRules(plan);
  const { launcher, getSupervisorSetup, cleanupPromise } = await openInstance(plan, options, rules, false);
  using _ = setTimeout(() => void launcher.close(), PROBE_TIMEOUT_MS);
  try {
    const job = await Job.prepare(launcher, getSupervisorSetup(false), {});
    using streams = job.streams;
    let output = '';
    streams.stdout.sink = (chunk) => void (output += chunk.toString());
    const argv = ['/bin/sh', '-c', `${COMMON_SCRIPT}\n${extraScript}\necho ran`, 'probe', canaryPath, workspace];
    job.start({ argv, env: {}, cwd: '/', umask: 0o22, hasNullInput: true, mergeOutput: true, maxProcesses: 2 ** 22 });
    const exitStatus = await job.exited;
    await job.drainOutput();
    if (output === 'ran\n') return exitStatus;
    if (!output.endsWith('ran\n')) throw new Error(`the probe job did not run: ${output}`);
    throw new Error(`the probe job is not confined: ${output.split('\n')[0]}`);
  } finally {
    await launcher.close();
    await cleanupPromise;
  }
}
