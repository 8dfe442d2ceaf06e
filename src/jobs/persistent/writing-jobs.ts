/** Finds the jobs that have a matching file open for writing. */
import { constants, readdirSync, readlinkSync } from 'node:fs';
import { ignoreError } from '../../common/protocol/refusal.ts';
import type { Job } from '../../sandbox/job.ts';
import { listDescendants, listThreadDirectories, readProcFile } from '../../sandbox/limits/processes.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import { formatPath, parsePath, type Path } from '../../workspace/staging/paths.ts';
import { getStageRoots, toStagePath } from '../../workspace/staging/roots.ts';
import { createYielder, type Yielder } from '../../common/yielder.ts';

type PathMatcher = (path: Path) => boolean;

async function isWritingFile(procDirectory: string, matchesPath: PathMatcher, yieldIfDue: Yielder): Promise<boolean> {
  await yieldIfDue();
  for (const fd of ignoreError(() => readdirSync(`${procDirectory}/fd`)) ?? []) {
    await yieldIfDue();
    if (!matchesPath(ignoreError(() => readlinkSync(`${procDirectory}/fd/${fd}`, 'latin1')) ?? '')) continue;
    const flags = parseInt(/^flags:\s*(\d+)/m.exec(readProcFile(`${procDirectory}/fdinfo/${fd}`) ?? '')?.[1] ?? '0', 8);
    if (flags & (constants.O_WRONLY | constants.O_RDWR)) return true;
  }
  // A shared writable mapping outlives its descriptor.
  const mappings = (readProcFile(`${procDirectory}/maps`) ?? '').matchAll(/^\S+ .w.s \S+ \S+ \d+ +(.*)$/gm);
  return mappings.some(([, path = '']) => matchesPath(path.replaceAll('\\012', '\n')));
}

/** The jobs must be paused. `matchesStagePath` gets the paths of staged files only. */
export async function findWritingJobs(sandbox: Sandbox, matchesStagePath: PathMatcher): Promise<Job[]> {
  const roots = getStageRoots(sandbox.plan);
  const matchesPath = (sandboxPath: Path): boolean => {
    const stagePath = toStagePath(roots, formatPath(sandboxPath));
    return stagePath !== undefined && matchesStagePath(parsePath(stagePath));
  };
  const procPath = `/proc/self/fd/${sandbox.launcher.procFd}`;
  const yieldIfDue = createYielder();
  const writingJobs = [];
  for (const job of sandbox.activeJobs) {
    // The first process is the supervisor, whose broker retains descriptors of the files that it measures.
    const pids = listDescendants(procPath, job.pid).drop(1);
    // Each thread can have its own descriptor table.
    for (const directory of pids.flatMap((pid) => listThreadDirectories(`${procPath}/${pid}`))) {
      if (!(await isWritingFile(directory, matchesPath, yieldIfDue))) continue;
      writingJobs.push(job);
      break;
    }
  }
  return writingJobs;
}
