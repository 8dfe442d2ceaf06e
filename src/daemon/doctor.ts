import { getErrorCode, getErrorMessage } from '../common/protocol/refusal.ts';
import type { Request } from '../common/protocol/requests.ts';
import type { Availability, Doctor } from '../common/protocol/results.ts';
import { executeJob } from './execute.ts';
import { createRun, type RequestContext } from './request-context.ts';

type RuntimeName = Doctor['runtimes'][number]['name'];

const RUNTIME_PROBES: Record<RuntimeName, { job: Partial<Request<'run'>>; fix: string }> = {
  process: { job: { shell: 'printf %s "bash $BASH_VERSION"' }, fix: 'Install bash.' },
  isolate: { job: { code: '"isolated-vm"' }, fix: 'Use Node 26, for which isolated-vm is built.' },
  node: {
    job: { runtime: 'node', code: 'process.version' },
    fix: 'Use a Node whose shared libraries are system libraries, or are in its own lib directory.',
  },
  python: {
    job: { runtime: 'python', code: 'import sys; sys.version.split()[0]' },
    fix: 'Install Python 3.8 or newer: sudo apt-get install python3',
  },
};

const NO_BACKEND_RESULT = { available: false, cause: 'no backend is available', fix: 'Fix a backend first.' } as const;
/** For a probe that was killed or never started, and so did not test the runtime. */
const INCONCLUSIVE_FIX = 'The probe is inconclusive. Retry when the host load is lower.';

async function probeRuntime(context: RequestContext, name: RuntimeName): Promise<Availability> {
  const { job, fix } = RUNTIME_PROBES[name];
  try {
    const command: Request<'run'> = { ...job, encoding: 'utf8', policy: { filesystem: { toolchains: true } } };
    const result = await executeJob(context, createRun(context, { encoding: 'utf8' }), { method: 'doctor', command });
    if (result.exitCode === 0)
      return { available: true, version: typeof result.value === 'string' ? result.value : result.stdout, notes: [] };
    const { outcome, error, stderr } = result;
    if (['wallTime', 'cpuTime', 'memory', 'cancelled'].includes(outcome))
      return { available: false, cause: `the probe was terminated with outcome "${outcome}"`, fix: INCONCLUSIVE_FIX };
    return { available: false, cause: error?.message ?? (stderr.trim() || outcome), fix };
  } catch (error) {
    const isInconclusive = getErrorCode(error) === 'BUSY';
    return { available: false, cause: getErrorMessage(error), fix: isInconclusive ? INCONCLUSIVE_FIX : fix };
  }
}

/** Probes each backend, and runs a job in each runtime. */
export async function runDiagnostics(context: RequestContext): Promise<Doctor> {
  const { planner, watchdog } = context.services;
  const backends = await planner.backends.probeAllBackends();
  const hasBackend = backends.some(({ available }) => available);
  const probePromises = (Object.keys(RUNTIME_PROBES) as RuntimeName[]).map(async (name) => ({
    name,
    ...(hasBackend ? await probeRuntime(context, name) : NO_BACKEND_RESULT),
  }));
  return {
    ok: hasBackend,
    node: process.version,
    backends,
    limits: watchdog.limits,
    runtimes: await Promise.all(probePromises),
  };
}
