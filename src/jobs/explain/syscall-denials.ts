/** Denials for the system calls that seccomp.yaml reports, and for those that kill a process. */
import type { Denial } from '../../common/protocol/results.ts';
import { type Architecture, Libseccomp } from '../../os/ffi/seccomp.ts';
import { BASELINE } from '../../policy/baselines.ts';

const createDenial = (target: string, reason: string): Denial => ({
  kind: 'syscall',
  target,
  rule: 'seccomp',
  hint: `No policy can allow it: ${reason}.`,
});

export const createAbiDenial = (target: string): Denial =>
  createDenial(target, 'a system call through a 32-bit ABI kills the process with SIGSYS. Use a 64-bit build');

/** Returns a denial for each of `syscallNumbers` that is in the `reported` list. */
export function createSyscallDenials(syscallNumbers: readonly number[]): Denial[] {
  if (syscallNumbers.length === 0) return [];
  const library = new Libseccomp();
  const denials = BASELINE.seccomp.reported.flatMap(({ syscalls, reason }) =>
    syscalls
      .filter((name) => syscallNumbers.includes(library.getSyscallNumber(name, process.arch as Architecture) ?? -1))
      .map((name) => createDenial(name, reason)),
  );
  // A call can have several rules.
  return [...new Map(denials.map((denial) => [denial.target, denial])).values()];
}
