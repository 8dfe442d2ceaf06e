import { readFileSync } from 'node:fs';
import { getErrorMessage, ignoreError } from '../../common/protocol/refusal.ts';
import type { Job } from '../job.ts';
import { type Launcher, SandboxTerminatedError } from '../launcher/launcher.ts';
import { type Cgroup, SUBTREE_CONTROL_VALUE } from './cgroup.ts';
import { getTmpfsBytes } from './disk-meter.ts';
import { type Measurement, type Meter, type UsageSample, sumValues } from './meter.ts';
import type { ScratchUsage } from './scratch.ts';

/** The memory.stat counters that a job causes and that the kernel cannot reclaim. */
const UNRECLAIMABLE_COUNTERS = ['anon', 'sock', 'pagetables', 'kernel_stack'];
/** The memory.max headroom per scratch byte: a file uses its pages plus an inode, with at most one file per page. */
const HEADROOM_PER_SCRATCH_BYTE = 1.5;
/** Headroom for pipe buffers and executable pages. */
const FIXED_HEADROOM_BYTES = 16 * 2 ** 20;

const readCpuTime = (cgroup: Cgroup): number => cgroup.readCounters('cpu.stat')('usage_usec') / 1000;

const listChildPids = (pid: string): string[] =>
  readFileSync(`/proc/${pid}/task/${pid}/children`, 'latin1').match(/\d+/g) ?? [];

/** Translates the host's `pid` to the pid in the process's own PID namespace. */
function getNamespacePid(pid: string): number {
  const status = ignoreError(() => readFileSync(`/proc/${pid}/status`, 'latin1')) ?? '';
  return Number(/^NSpid:.*\s(\d+)$/m.exec(status)?.[1]);
}

/** Returns the host pids of the supervisor and of its child that will execute the command. */
function findHostPids(job: Job, launcher: Launcher): string[] {
  let initPid: string | undefined = String(launcher.hostPid);
  while (initPid !== undefined && getNamespacePid(initPid) !== launcher.pid) [initPid] = listChildPids(initPid);
  const supervisorPid = initPid && listChildPids(initPid).findLast((pid) => getNamespacePid(pid) === job.pid);
  if (!supervisorPid) throw new Error(`supervisor ${job.pid} has exited`);
  return [supervisorPid, ...listChildPids(supervisorPid)];
}

/**
 * Creates a cgroup for the sandbox, with a child for each job. Init stays outside, so the OOM killer does not select
 * it. The kernel charges scratch files as memory, so `memory.max` includes headroom for full scratch space, and the
 * watchdog enforces `limits.memory` from memory.stat.
 */
export class CgroupMeter implements Meter {
  readonly #parentCgroup: Cgroup;
  readonly #launcher: Launcher;
  readonly #scratch: ScratchUsage;
  readonly #headroomBytes: number;
  readonly #jobCgroups = new WeakMap<Job, Cgroup>();
  #sandboxCgroupPromise: Promise<Cgroup> | undefined;
  #sandboxCgroup: Cgroup | undefined;

  constructor(parentCgroup: Cgroup, launcher: Launcher, scratch: ScratchUsage, diskLimit: number) {
    this.#parentCgroup = parentCgroup;
    this.#launcher = launcher;
    this.#scratch = scratch;
    this.#headroomBytes = Math.ceil(getTmpfsBytes(diskLimit) * HEADROOM_PER_SCRATCH_BYTE) + FIXED_HEADROOM_BYTES;
  }

  async addJob(job: Job): Promise<void> {
    try {
      await this.#scratch.open();
      const cgroup = await (await (this.#sandboxCgroupPromise ??= this.#createSandboxCgroup())).createChild('job');
      void job.terminated.then(() => cgroup.remove());
      cgroup.setValue('memory.oom.group', 1);
      for (const pid of findHostPids(job, this.#launcher)) await cgroup.writeHierarchyFile('cgroup.procs', pid);
      this.#jobCgroups.set(job, cgroup);
      job.cgroupAccounting = {
        limitProcesses: (maxProcesses) => cgroup.setValue('pids.max', maxProcesses),
        getCpuTime: () => readCpuTime(cgroup),
        wasOomKilled: () => cgroup.readCounters('memory.events')('oom_kill') > 0,
      };
    } catch (error) {
      await job.kill();
      throw new SandboxTerminatedError(`cannot move supervisor ${job.pid} to a cgroup: ${getErrorMessage(error)}`);
    }
  }

  setMemoryLimits(job: Job, jobBytes: number, sandboxBytes: number): void {
    this.#sandboxCgroup?.setValue('memory.max', sandboxBytes + this.#headroomBytes);
    this.#jobCgroups.get(job)?.setValue('memory.max', jobBytes + this.#headroomBytes);
  }

  measureUsage(jobs: readonly Job[]): Promise<Measurement> {
    const scratchBytesBefore = this.#scratch.usedBytes;
    const totalShmemBytes = this.#sandboxCgroup?.readCounters('memory.stat')('shmem') ?? 0;
    const jobStats = jobs.flatMap((job) => {
      const cgroup = this.#jobCgroups.get(job);
      return cgroup ? [{ job, cpuTime: readCpuTime(cgroup), getCounter: cgroup.readCounters('memory.stat') }] : [];
    });
    // Scratch usage can change between the reads. The larger value keeps it from being counted as job memory.
    const scratchBytes = Math.max(scratchBytesBefore, this.#scratch.usedBytes);
    const subtractScratch = (shmemBytes: number): number => Math.max(0, shmemBytes - scratchBytes);
    const samples = jobStats.map(({ job, cpuTime, getCounter }): [Job, UsageSample] => [
      job,
      { cpuTime, memory: sumValues(UNRECLAIMABLE_COUNTERS.map(getCounter)) + subtractScratch(getCounter('shmem')) },
    ]);
    const attributedBytes = sumValues(jobStats.map(({ getCounter }) => subtractScratch(getCounter('shmem'))));
    const sharedBytes = Math.max(0, subtractScratch(totalShmemBytes) - attributedBytes);
    return Promise.resolve({ jobs: new Map(samples), sharedBytes, scratchBytes });
  }

  async close(): Promise<void> {
    await this.#sandboxCgroupPromise?.catch(() => undefined);
    await this.#sandboxCgroup?.remove();
  }

  async #createSandboxCgroup(): Promise<Cgroup> {
    if (!this.#launcher.isOpen) throw new Error('cannot create a cgroup: the sandbox has terminated');
    this.#sandboxCgroup = await this.#parentCgroup.createChild('sandbox');
    await this.#sandboxCgroup.writeHierarchyFile('cgroup.subtree_control', SUBTREE_CONTROL_VALUE);
    return this.#sandboxCgroup;
  }
}
