/** Runs jobs in a sandbox with the daemon's code, in this process and with separate state. */
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { tryOperation } from '../../../../guest/prober/attempt.ts';
import { type Operation, SUCCESS_RESULT, PAUSE_MARKER } from '../../../../guest/prober/operations.ts';
import { INSTALL_DIRECTORY } from '../../../common/installation.ts';
import type { Limits } from '../../../common/protocol/quantities.ts';
import { getErrorMessage } from '../../../common/protocol/refusal.ts';
import type { RunResult } from '../../../common/protocol/results.ts';
import { createBufferedOutput } from '../../../jobs/output.ts';
import { createJobSpec } from '../../../jobs/planner.ts';
import type { Caller } from '../../../jobs/process-spec.ts';
import { Run } from '../../../jobs/run.ts';
import { type JobSpec, runProcess } from '../../../jobs/runtimes/process.ts';
import { koffi, readKoffiAddon } from '../../../os/ffi/addon.ts';
import type { Plan } from '../../../policy/plan.ts';
import type { Sandbox } from '../../../sandbox/sandbox.ts';
import { type Finding, isProbe, evaluateProbe, type PlannedProbe, type Probe } from './probe.ts';

export const MB = 2 ** 20;

/** The limits that the prober needs, regardless of the policy's. */
export const PROBER_LIMITS: Plan['policy']['limits'] = {
  ...{ wallTime: 120_000, sessionTime: 120_000, cpuTime: 120_000 },
  ...{ memory: 1024 * MB, processes: 256, output: 64 * MB, disk: 4 * MB },
};

/** Passed to `node -e`, so that the prober needs no read grant. */
const PROBER_SOURCE = readFileSync(join(INSTALL_DIRECTORY, 'dist/bin/prober.cjs'), 'utf8');

export class VerifyHarness implements AsyncDisposable {
  readonly sandbox: Sandbox;

  constructor(sandbox: Sandbox) {
    this.sandbox = sandbox;
  }

  /** Runs `argv` with the environment that a request from `caller` would get. */
  runCommand(argv: string[], caller: Caller): Promise<RunResult> {
    return this.#runJob(this.#createJobSpec({ argv, encoding: 'utf8' }, caller));
  }

  /** Runs `operations` in the sandbox, without the policy's variables, which could make Node load the user's code. */
  runProber(operations: readonly Operation[], limits: Partial<Limits> = {}, onPause?: () => void): Promise<RunResult> {
    const { plan, paths } = this.sandbox;
    // Node exits if the OpenSSL config exists and is unreadable, as a toolchain's may be.
    const argv = [paths.nodePath, '--openssl-config=/dev/null', '-e', PROBER_SOURCE];
    const addon = operations.some(({ type }) => type === 'syscall') ? readKoffiAddon() : undefined;
    const stdin = JSON.stringify({ operations, addon });
    const spec = this.#createJobSpec({ argv, stdin, limits, encoding: 'utf8' }, undefined, onPause);
    const processSpec = { ...spec.processSpec, env: { ...plan.env, TMPDIR: paths.tmp }, cwd: '/' };
    return this.#runJob({ ...spec, processSpec });
  }

  /**
   * The job pauses before the probes that have `changeHost`, until `resumePath` exists. `hasHostEffect` is checked
   * during the pause and after the job. The controls run last, so that their effects are not attributed to the job.
   */
  async runProbes(plannedProbes: readonly PlannedProbe[], resumePath?: string): Promise<Finding[]> {
    const probes = plannedProbes.filter(isProbe);
    const probesAfterPause = probes.filter(({ changeHost }) => changeHost);
    const steps: Pick<Probe, 'operation'>[] = [
      ...probes.filter(({ changeHost }) => !changeHost),
      ...(resumePath ? [{ operation: { type: 'pause', path: resumePath } } as const] : []),
      ...probesAfterPause,
    ];
    const operations = steps.map(({ operation }) => operation);
    const probesWithEffect = new Set<Probe>();
    const recordEffects = (): void => {
      for (const probe of probes) if (probe.hasHostEffect?.()) probesWithEffect.add(probe);
    };
    let hostError: unknown;
    const onPause = (): void => {
      try {
        recordEffects();
        for (const changeHost of new Set(probesAfterPause.map((probe) => probe.changeHost))) changeHost?.();
      } catch (error) {
        hostError = error;
      }
      if (resumePath) writeFileSync(resumePath, '');
    };
    const results =
      probes.length > 0 ? parseProberResults(await this.runProber(operations, {}, onPause), operations.length) : [];
    if (hostError) throw new Error(`Cannot write a canary file while the job is paused: ${getErrorMessage(hostError)}`);
    recordEffects();
    const resultByStep = new Map(steps.map((step, index) => [step, results[index]]));
    const evaluateWithControl = async (probe: Probe): Promise<Finding> => {
      let result = resultByStep.get(probe) ?? '';
      if (probesWithEffect.has(probe)) result = SUCCESS_RESULT;
      else if (probe.hasHostEffect && result === SUCCESS_RESULT) result = 'no effect on the host';
      return evaluateProbe(probe, result, probe.control && (await tryOperation(probe.control, koffi)));
    };
    const findings = [];
    for (const probe of plannedProbes) findings.push(isProbe(probe) ? await evaluateWithControl(probe) : probe);
    return findings;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.sandbox.close();
  }

  #createJobSpec(request: JobSpec['request'], caller: Caller, onPause?: () => void): JobSpec {
    return createJobSpec(this.sandbox.spec.cachedPlan, caller, PROBER_LIMITS, request, (limits) => {
      const output = createBufferedOutput(limits.output, 'utf8');
      return {
        ...output,
        write(stream, chunk) {
          if (stream === 'stderr' && chunk.includes(PAUSE_MARKER)) onPause?.();
          return output.write(stream, chunk);
        },
      };
    });
  }

  async #runJob(spec: JobSpec): Promise<RunResult> {
    const { sandbox } = this;
    const run = new Run({ encoding: 'utf8' });
    const job = await sandbox.prepareJob({});
    const outcome = await runProcess(sandbox, job, run, spec);
    await job.drainOutput();
    await job.kill();
    return run.createResult(outcome, { backend: sandbox.spec.backend.name, policyHash: sandbox.plan.hash });
  }
}

/** Returns `resultCount` results. Throws if the prober failed, so that its failure is not reported as a refusal. */
export function parseProberResults(result: RunResult, resultCount: number): string[] {
  const { outcome, exitCode, stdout, stderr } = result;
  if (exitCode === 0) return z.array(z.string()).length(resultCount).parse(JSON.parse(stdout));
  throw new Error(`The prober failed in the sandbox (${exitCode ?? outcome}): ${stderr.trim().slice(0, 1000)}`);
}
