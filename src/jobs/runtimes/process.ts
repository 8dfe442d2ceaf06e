import { addAbortListener } from 'node:events';
import type { Limits } from '../../common/protocol/quantities.ts';
import type { Request } from '../../common/protocol/requests.ts';
import { resolveJobEnvironment } from '../../sandbox/environment.ts';
import type { Job } from '../../sandbox/job.ts';
import type { ExitStatus } from '../../sandbox/launcher/exit-status.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import type { Output } from '../output.ts';
import type { ProcessSpec } from '../process-spec.ts';
import type { JobOutcome, Run } from '../run.ts';

/** A run request, validated against its policy. */
export interface JobSpec {
  readonly request: Omit<Request<'run'>, 'sandbox'>;
  readonly processSpec: ProcessSpec;
  readonly limits: Limits;
  readonly output: Output;
}

/** The launcher and the supervisors also count against RLIMIT_NPROC. */
export const getProcessLimit = (sandbox: Sandbox, maxProcesses: number): number => maxProcesses + 1 + sandbox.jobs.size;

/** Returns RLIMIT_FSIZE if disk usage is only polled, because one file could grow without bound between two polls. */
export const getFileSizeLimit = ({ spec: { options }, instance }: Sandbox): number | undefined =>
  options.stageDirectory === undefined && !instance.quota ? undefined : options.limits.disk;

export function getExitOutcome(job: Job, { code, signal, cpuTime, peakMemory }: ExitStatus): JobOutcome {
  // `killReason` is ignored if the job exited before SIGKILL was delivered.
  const cause = signal === 'SIGKILL' ? job.killReason : undefined;
  return { outcome: cause ?? (signal ? 'signaled' : 'exited'), exitCode: code, signal, cpuTime, peakMemory };
}

export function writeInitialInput(run: Run, { stdin = '', stdinOpen, pty, encoding }: JobSpec['request']): void {
  // The input of a pty stays open unless the request has a non-empty `stdin` without `stdinOpen`.
  void run.writeStdin(Buffer.from(stdin, encoding), !stdinOpen && (!pty || stdin !== ''));
}

/** Runs a command and waits for its main process. The caller must kill any remaining processes. */
export async function runProcess(sandbox: Sandbox, job: Job, run: Run, spec: JobSpec): Promise<JobOutcome> {
  const { request, processSpec, limits, output } = spec;
  const isInteractive = Boolean(request.pty ?? request.session);
  const { cwd, env } = resolveJobEnvironment(sandbox, processSpec, request.env);
  const command = { argv: processSpec.argv, env };
  run.attachJob(sandbox, job, output, limits, { isNewProcess: true, explain: request.explain, isInteractive, command });
  job.start({
    ...processSpec,
    cwd,
    env: request.pty ? { TERM: 'xterm-256color', ...env } : env,
    hasNullInput: request.stdin === undefined && !request.stdinOpen && !request.pty,
    mergeOutput: request.mergeOutput ?? false,
    maxProcesses: getProcessLimit(sandbox, limits.processes),
    maxFileBytes: getFileSizeLimit(sandbox),
  });
  writeInitialInput(run, request);
  using _timer = setTimeout(() => void job.kill('wallTime'), limits.wallTime);
  using _listener = addAbortListener(run.abortSignal, () => void job.kill('cancelled'));
  return getExitOutcome(job, await job.exited);
}
