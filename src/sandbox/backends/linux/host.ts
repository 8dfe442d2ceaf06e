/** Locates the programs, libraries and kernel features that the Linux backends require. */
import { getErrorMessage } from '../../../common/protocol/refusal.ts';
import { FsDependencyTracker } from '../../../os/fs-dependency-tracker.ts';
import { tryLstat } from '../../../os/paths.ts';
import { GUEST_FILES } from '../../guest-files.ts';
import { runHostProgram } from '../../launcher/launch.ts';
import type { PathResolver } from './landlock-config.ts';
import { MIN_ABI } from './rulesets.ts';
import { compileFilters, type Filters, type KernelFeatures } from './seccomp-filters.ts';

export interface Diagnosis {
  readonly cause: string;
  readonly fix: string;
}

/** PATH is not searched, since it often includes directories that jobs can write, such as node_modules/.bin. */
const PROGRAM_DIRECTORIES = ['/usr/bin', '/usr/local/bin', '/run/wrappers/bin', '/run/current-system/sw/bin'];

/** Returns the path and version of the program `fileName`. `backendName` is also the name of its Debian package. */
export async function findProgram(
  backendName: string,
  fileName: string,
  configuredPath: string | undefined,
): Promise<{ path: string; version: string } | Diagnosis> {
  const candidates = configuredPath ? [configuredPath] : PROGRAM_DIRECTORIES.map((parent) => `${parent}/${fileName}`);
  const path = candidates.find((candidate) => tryLstat(candidate));
  if (!path) {
    const fix = `Install the package (sudo apt-get install ${backendName}), or set backends.${backendName}.path in the configuration.`;
    return { cause: `${backendName} is not installed at ${candidates[0]}`, fix };
  }
  const output = await runHostProgram([path, '--version']);
  return { path, version: /^\w+ (?:version )?(\d\S*)/.exec(output)?.[1] ?? 'unknown' };
}

export function tryCompileFilters(features: KernelFeatures): Filters | Diagnosis {
  if (process.arch !== 'x64' && process.arch !== 'arm64')
    return { cause: `seccomp.yaml does not support the ${process.arch} architecture`, fix: 'Use x86-64 or arm64.' };
  try {
    return compileFilters(process.arch, features);
  } catch (error) {
    const fix = 'Install libseccomp 2.5.4 or newer: sudo apt-get install libseccomp2';
    return { cause: getErrorMessage(error), fix };
  }
}

export const resolveHostPath: PathResolver = (path) => {
  const resolvedPath = new FsDependencyTracker().resolvePath(path);
  return resolvedPath.stats && { path: resolvedPath.path, isDirectory: resolvedPath.stats.isDirectory() };
};

export const listGuestPrograms = (hasGuests: boolean): string[] =>
  hasGuests ? GUEST_FILES.map(({ hostPath }) => hostPath) : [];

const SOCKET_NOTE =
  "this kernel's Landlock cannot refuse Unix sockets, so the broker makes each connection, and a job has no datagram Unix sockets";
export const getSocketNotes = (abi: number): string[] => (abi >= MIN_ABI.unixSockets ? [] : [SOCKET_NOTE]);
