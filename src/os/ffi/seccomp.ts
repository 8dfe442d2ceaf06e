import { readFileSync } from 'node:fs';
import koffi from 'koffi';
import { createMemfd, wrapFd } from './descriptors.ts';
import { checkResult } from './libc.ts';

export const AUDIT_ARCHITECTURES = { x64: 0xc000003e, arm64: 0xc00000b7 };
export type Architecture = keyof typeof AUDIT_ARCHITECTURES;

export const SCMP_ACT = {
  allow: 0x7fff0000,
  notify: 0x7fc00000,
  kill: 0x80000000,
  fail: (errno: number): number => 0x00050000 + errno,
};

/** Matches when the argument, ANDed with `mask` if present, equals `equals`. */
interface Condition {
  readonly argument: number;
  readonly mask?: number | undefined;
  readonly equals: number;
  /** Negates the comparison. Cannot be combined with `mask`. */
  readonly differs?: boolean | undefined;
}

export interface FilterRule {
  readonly syscall: string;
  readonly action: number;
  readonly conditions: readonly Condition[];
}

const SCMP_CMP = { notEqual: 1n, equal: 4n, maskedEqual: 7n };
const FILTER_ATTRIBUTES = { badArchitecture: 2, optimize: 8 };
const OPTIMIZE_BINARY_TREE = 2;
const UNKNOWN_SYSCALL = -1;

type NativeFunction = (...args: unknown[]) => number;

export class Libseccomp {
  readonly #library = koffi.load('libseccomp.so.2');
  readonly #createFilter = this.#library.func('void *seccomp_init(uint32_t action)') as (action: number) => bigint;
  readonly #releaseFilter = this.#bindFunction('void seccomp_release(void *filter)');
  readonly #getNativeArchitecture = this.#bindFunction('uint32_t seccomp_arch_native()');
  readonly #addArchitecture = this.#bindFunction('int seccomp_arch_add(void *filter, uint32_t token)');
  readonly #removeArchitecture = this.#bindFunction('int seccomp_arch_remove(void *filter, uint32_t token)');
  readonly #setAttribute = this.#bindFunction('int seccomp_attr_set(void *filter, int attribute, uint32_t value)');
  readonly #resolveName = this.#bindFunction('int seccomp_syscall_resolve_name_arch(uint32_t token, const char *name)');
  readonly #addRuleArray = this.#bindFunction(
    'int seccomp_rule_add_array(void *filter, uint32_t act, int nr, uint32_t n, void *args)',
  );
  readonly #exportBpf = this.#bindFunction('int seccomp_export_bpf(void *filter, int fd)');

  #bindFunction(prototype: string): NativeFunction {
    return this.#library.func(prototype) as NativeFunction;
  }

  /** Returns undefined if `architecture` lacks `syscall`, as arm64 lacks `open`. */
  getSyscallNumber(syscall: string, architecture: Architecture): number | undefined {
    const syscallNumber = this.#resolveName(AUDIT_ARCHITECTURES[architecture], syscall);
    return syscallNumber < 0 ? undefined : syscallNumber;
  }

  /** Returns a BPF program for `architecture`. A system call through another ABI (i386, x32, arm) kills the process. */
  compileFilter(architecture: Architecture, defaultAction: number, rules: readonly FilterRule[]): Buffer {
    using outputFile = wrapFd(createMemfd());
    const filter = this.#createFilter(defaultAction);
    try {
      if (AUDIT_ARCHITECTURES[architecture] !== this.#getNativeArchitecture()) {
        checkResult(this.#addArchitecture(filter, AUDIT_ARCHITECTURES[architecture]), 'seccomp architecture');
        checkResult(this.#removeArchitecture(filter, this.#getNativeArchitecture()), 'seccomp architecture');
      }
      checkResult(this.#setAttribute(filter, FILTER_ATTRIBUTES.badArchitecture, SCMP_ACT.kill), 'seccomp attribute');
      checkResult(this.#setAttribute(filter, FILTER_ATTRIBUTES.optimize, OPTIMIZE_BINARY_TREE), 'seccomp attribute');
      for (const rule of rules) this.#addRule(filter, architecture, rule);
      checkResult(this.#exportBpf(filter, outputFile.fd), 'seccomp export');
      return readFileSync(outputFile.path);
    } finally {
      this.#releaseFilter(filter);
    }
  }

  #addRule(filter: bigint, architecture: Architecture, { syscall, action, conditions }: FilterRule): void {
    const syscallNumber = this.#resolveName(this.#getNativeArchitecture(), syscall);
    if (syscallNumber === UNKNOWN_SYSCALL) throw new Error(`libseccomp cannot resolve the system call ${syscall}`);
    if (this.getSyscallNumber(syscall, architecture) === undefined) return;
    const comparisons = BigUint64Array.from(
      conditions.flatMap(({ argument, mask, equals, differs }) =>
        mask === undefined
          ? [BigInt(argument) | ((differs ? SCMP_CMP.notEqual : SCMP_CMP.equal) << 32n), BigInt(equals), 0n]
          : [BigInt(argument) | (SCMP_CMP.maskedEqual << 32n), BigInt(mask), BigInt(equals)],
      ),
    );
    const result = this.#addRuleArray(filter, action, syscallNumber, conditions.length, comparisons);
    checkResult(result, `seccomp rule for ${syscall}`);
  }
}
