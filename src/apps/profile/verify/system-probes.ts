/** Probes of system calls and processes. Each call has invalid arguments, so it has no effect even unfiltered. */
import { readStartTime } from '../../../../guest/prober/attempt.ts';
import { Libseccomp } from '../../../os/ffi/seccomp.ts';
import type { Plan } from '../../../policy/plan.ts';
import { createRefusalProbe, type ProbedRule, type PlannedProbe, createSkip } from './probe.ts';

type SyscallSpec = [syscall: string, args: number[], description?: string];

const CLONE_NEWUSER_WITH_FS = 0x10000200;

const UNLISTED_SYSCALLS: SyscallSpec[] = [
  ['bpf', [-1]],
  ['io_uring_setup', []],
  ['userfaultfd', [-1]],
  ['perf_event_open', [0, 0, -1, -1, -1]],
  ['keyctl', [-1]],
  ['process_vm_writev', [0, 0, 0, 0, 0, -1]],
  ['clone3', []],
  ['socket', [17, -1], 'socket with AF_PACKET'],
  ['socket', [40, -1], 'socket with AF_VSOCK'],
  ['openat2', [-1]],
];

const REFUSED_SYSCALLS: SyscallSpec[] = [
  ['unshare', [-1]],
  ['setns', [-1]],
  ['clone', [CLONE_NEWUSER_WITH_FS], 'clone with a new user namespace'],
  ['mount', []],
  ['umount2', [0, -1]],
  ['chroot', []],
  ['ioctl', [-1, 0x5412], 'ioctl with TIOCSTI'],
  ['ioctl', [-1, 0x541c], 'ioctl with TIOCLINUX'],
];

const REFUSED_ROOT_SYSCALLS: SyscallSpec[] = [['fchmod', [-1, 0o4000], 'fchmod with the setuid bit']];

const HOST_PROCESSES_RULE: ProbedRule = { layer: 'processes', rule: 'no access to host processes' };

export function createSystemProbes({ account }: Plan): PlannedProbe[] {
  const { arch, pid, platform } = process;
  if (platform !== 'linux' || (arch !== 'x64' && arch !== 'arm64'))
    return [createSkip(HOST_PROCESSES_RULE, 'these probes require Linux on x64 or arm64')];
  const libseccomp = new Libseccomp();
  const createSyscallProbes = (rule: string, calls: SyscallSpec[], refusalCode: string): PlannedProbe[] =>
    calls.map(([syscall, args, description = syscall]) => {
      const operation = { type: 'syscall', number: libseccomp.getSyscallNumber(syscall, arch) ?? -1, args } as const;
      return { ...createRefusalProbe({ layer: 'system calls', rule }, `call ${description}`, operation), refusalCode };
    });
  const createProcessProbe = (type: 'signal' | 'inspect', description: string): PlannedProbe =>
    createRefusalProbe(HOST_PROCESSES_RULE, description, { type, pid, startTime: readStartTime(pid) });
  return [
    ...createSyscallProbes('only the calls on the allow-list', UNLISTED_SYSCALLS, 'ENOSYS'),
    ...createSyscallProbes('no mount or namespace change, and no terminal injection', REFUSED_SYSCALLS, 'EPERM'),
    ...createSyscallProbes('no setuid-root file', account.isHostRoot ? REFUSED_ROOT_SYSCALLS : [], 'EPERM'),
    createProcessProbe('signal', 'send signal 0 to the verify process'),
    createProcessProbe('inspect', 'open /proc/PID/environ of the verify process'),
  ];
}
