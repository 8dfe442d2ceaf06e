import { constants } from 'node:os';
import t from 'tap';
import { SCMP_ACT, AUDIT_ARCHITECTURES, Libseccomp } from '../../../../src/os/ffi/seccomp.ts';
import { BASELINE } from '../../../../src/policy/baselines.ts';
import { compileFilters } from '../../../../src/sandbox/backends/linux/seccomp-filters.ts';

/** Interprets the BPF `program` and returns its action, so that one host can test the filters of both architectures. */
function evaluateFilter(program, architecture, syscallNumber, args = []) {
  const seccompData = Buffer.alloc(64);
  seccompData.writeUInt32LE(syscallNumber, 0);
  seccompData.writeUInt32LE(architecture, 4);
  args.forEach((value, index) => seccompData.writeBigUInt64LE(BigInt(value), 16 + 8 * index));
  for (let offset = 0, accumulator = 0; ; offset += 8) {
    const [opcode, jumpIfTrue, jumpIfFalse, operand] = [
      program.readUInt16LE(offset),
      program[offset + 2],
      program[offset + 3],
      program.readUInt32LE(offset + 4),
    ];
    const isConditionTrue = {
      0x15: accumulator === operand,
      0x25: accumulator > operand,
      0x35: accumulator >= operand,
    }[opcode];
    if (opcode === 0x06) return operand;
    if (opcode === 0x20) accumulator = seccompData.readUInt32LE(operand);
    else if (opcode === 0x54) accumulator = (accumulator & operand) >>> 0;
    else if (opcode === 0x05) offset += 8 * operand;
    else if (isConditionTrue === undefined) throw new Error(`unknown instruction ${opcode}`);
    else offset += 8 * (isConditionTrue ? jumpIfTrue : jumpIfFalse);
  }
}

const library = new Libseccomp();
const ENOSYS_ACTION = SCMP_ACT.fail(constants.errno.ENOSYS);
const UNLISTED_SYSCALLS =
  `bpf io_uring_setup userfaultfd perf_event_open keyctl add_key init_module kexec_load reboot swapon
  open_by_handle_at clone3 fanotify_init`.split(/\s+/);
const FOREIGN_ABIS = { i386: 0x40000003, arm: 0x40000028 };

function createMatchingArguments(conditions) {
  const args = [0, 0, 0, 0, 0, 0];
  for (const { argument, equals } of conditions) args[argument] = equals;
  return args;
}

for (const [name, auditArch] of Object.entries(AUDIT_ARCHITECTURES)) {
  const { allowList, rootDenyList, getJobFilters } = compileFilters(name, { abi: 9, hasNamespaces: true });
  const getAction = (program, syscall, args) =>
    evaluateFilter(program, auditArch, library.getSyscallNumber(syscall, name), args);
  const listExistingSyscalls = (groups) =>
    groups.flatMap(({ syscalls, when }) =>
      syscalls
        .filter((syscall) => library.getSyscallNumber(syscall, name) !== undefined)
        .map((syscall) => [syscall, when]),
    );

  t.test(`${name}: compileFilters gives each allow and refuse rule of seccomp.yaml its action`, async (t) => {
    const { allow, refuse, refuseForRoot } = BASELINE.seccomp;
    const findMismatches = (program, groups, action) =>
      listExistingSyscalls(groups).filter(
        ([syscall, when]) => getAction(program, syscall, createMatchingArguments(when)) !== action,
      );
    t.ok(listExistingSyscalls(allow).length > 200);
    t.strictSame(findMismatches(allowList, allow, SCMP_ACT.allow), []);
    t.strictSame(findMismatches(rootDenyList, [...refuse, ...refuseForRoot], SCMP_ACT.fail(constants.errno.EPERM)), []);
  });

  t.test(`${name}: a reported system call is never allowed, and goes to the broker in a job`, async (t) => {
    const [, brokerFilter] = getJobFilters('none');
    for (const [syscall, when] of listExistingSyscalls(BASELINE.seccomp.reported)) {
      const actions = [allowList, brokerFilter].map((filter) =>
        getAction(filter, syscall, createMatchingArguments(when)),
      );
      t.strictSame(actions, [SCMP_ACT.notify, SCMP_ACT.notify], syscall);
    }
  });

  t.test(`${name}: allowList fails unlisted system calls and arguments with ENOSYS`, async (t) => {
    t.strictSame(
      UNLISTED_SYSCALLS.filter((syscall) => getAction(allowList, syscall) !== ENOSYS_ACTION),
      [],
    );
    t.equal(evaluateFilter(allowList, auditArch, 999), ENOSYS_ACTION, 'an unassigned system call number');
    t.equal(getAction(allowList, 'socket', [40]), ENOSYS_ACTION, 'AF_VSOCK');
    for (const flag of [0x2000000, 0x4000000, 0x8000000, 0x20000000, 0x40000000]) {
      t.equal(
        getAction(allowList, 'clone', [flag | 17]),
        ENOSYS_ACTION,
        `clone with namespace flag ${flag.toString(16)}`,
      );
    }
  });

  t.test(`${name}: the job filter fails the broker's system calls with ENOSYS`, async (t) => {
    for (const level of ['none', 'guarded', 'readOnly']) {
      const [jobFilter] = getJobFilters(level);
      for (const syscall of ['process_vm_writev', 'pidfd_getfd', 'openat2'])
        t.equal(getAction(jobFilter, syscall), ENOSYS_ACTION, syscall);
    }
  });

  t.test(`${name}: allowList rejects the system calls of other ABIs`, async (t) => {
    for (const [abi, foreignAuditArch] of Object.entries(FOREIGN_ABIS))
      t.equal(evaluateFilter(allowList, foreignAuditArch, 20), SCMP_ACT.kill, abi);
    t.not(evaluateFilter(allowList, auditArch, 0x40000000 + 39), SCMP_ACT.allow, 'x32');
  });
}
