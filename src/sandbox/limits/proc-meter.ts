import { constants, readFileSync } from 'node:fs';
import { wrapFd } from '../../os/ffi/descriptors.ts';
import type { BackendInstance } from '../backend.ts';
import type { Job } from '../job.ts';
import { type Measurement, type Meter, type UsageSample, sumValues } from './meter.ts';
import { getDetachedSegmentBytes, type FileMatcher, measureExactTotal, readProcessTrees } from './processes.ts';
import type { ScratchUsage } from './scratch.ts';
import { sumAllocatedBytes, UnlinkedFiles } from './unlinked-files.ts';

/** Sums the usage of each process, since the kernel reports no total for a process tree without a cgroup. */
export class ProcMeter implements Meter {
  readonly #instance: BackendInstance;
  readonly #scratch: ScratchUsage;
  readonly #memoryFiles = new WeakMap<Job, UnlinkedFiles>();
  #segmentBytes = 0;

  constructor(instance: BackendInstance, scratch: ScratchUsage) {
    this.#instance = instance;
    this.#scratch = scratch;
  }

  async measureUsage(jobs: readonly Job[], exactThresholdBytes: number): Promise<Measurement> {
    this.#refreshSharedUsage().catch(() => undefined);
    const { launcher, loopbackAddresses } = this.#instance;
    const ancestorPid = loopbackAddresses ? launcher.pid : undefined;
    const getProcessTree = await readProcessTrees(`/proc/self/fd/${launcher.procFd}`, ancestorPid);
    const trees = jobs.map((job) => {
      const tree = getProcessTree(job.pid);
      const processes = tree.slice(1);
      const files = this.#memoryFiles
        .getOrInsertComputed(job, () => new UnlinkedFiles('/memfd:'))
        .scanProcesses(processes);
      const fileBytes = sumAllocatedBytes(files);
      const maxBytes = fileBytes + sumValues(processes.map(({ residentBytes }) => residentBytes));
      const cpuTime = sumValues(tree.map((processInfo) => processInfo.cpuTime));
      return { job, processes, files, fileBytes, maxBytes, cpuTime };
    });
    const { usedBytes: scratchBytes, devices } = this.#scratch;
    const sharedBytes = this.#segmentBytes;
    const isExact = sharedBytes + scratchBytes + sumValues(trees.map(({ maxBytes }) => maxBytes)) > exactThresholdBytes;
    const samples = new Map<Job, UsageSample>();
    for (const { job, processes, files, fileBytes, maxBytes, cpuTime } of trees) {
      const isCounted: FileMatcher = (device, inode) => devices.includes(device) || device === files.get(inode)?.dev;
      const memory = isExact
        ? fileBytes + (await measureExactTotal(processes, isCounted, exactThresholdBytes - fileBytes))
        : maxBytes;
      samples.set(job, { cpuTime, memory });
    }
    return { jobs: samples, sharedBytes, scratchBytes };
  }

  /** Updates the scratch and System V usage. Only init can open those paths, so the values lag by one poll. */
  async #refreshSharedUsage(): Promise<void> {
    await this.#scratch.open();
    // Without an IPC namespace the table is the host's, and a job cannot create a segment.
    if (this.#instance.loopbackAddresses) return;
    using table = wrapFd(await this.#instance.launcher.open('/proc/sysvipc/shm', constants.O_RDONLY));
    this.#segmentBytes = getDetachedSegmentBytes(readFileSync(table.fd, 'latin1'));
  }
}
