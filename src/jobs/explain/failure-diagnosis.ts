/** Selects the few refused operations that probably made a job fail (docs/profiles.md, "Why a job failed"). */
import type { Stats } from 'node:fs';
import { constants } from 'node:os';
import { basename, dirname, join, resolve } from 'node:path';
import { isMac } from '../../common/platform.ts';
import type { Denial, RunResult, StreamName } from '../../common/protocol/results.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin, tryLstat } from '../../os/paths.ts';
import { withFsCredentials } from '../../os/user-account.ts';
import { BASELINE } from '../../policy/baselines.ts';
import { findCoveringGrant } from '../../policy/plan.ts';
import { STUB_DIRECTORY } from '../../policy/shadowed-programs.ts';
import { explainInaccessiblePath } from '../../sandbox/backends/hosted/workspace-owner.ts';
import type { Sandbox } from '../../sandbox/sandbox.ts';
import {
  createNotGrantedDenial,
  createSocketDenial,
  formatGrantEntry,
  NOT_GRANTED_HINT,
  truncateAtWildcard,
} from '../../workspace/rules/grant-denials.ts';
import { findReadDenial, isSpeculativeRead, mapToHostHome } from './denied-reads.ts';
import { FailureEvidence } from './failure-evidence.ts';
import { OutputTail } from './output-tail.ts';
import { isGrantable, isTooBroad, listProgramGrants, mayBeCredential } from './suggested-grant.ts';
import { createAbiDenial, createSyscallDenials } from './syscall-denials.ts';

export interface DiagnosedCommand {
  readonly argv: readonly string[];
  readonly env: Readonly<Record<string, string>>;
}

type Failure = { [Key in 'exitCode' | 'signal' | 'error']: RunResult[Key] | undefined };

/** A record of native/launcher/files/failures.c, a path in an error line (`output`), or a failed `write` to scratch space. */
interface FailureRecord {
  readonly operation: string;
  readonly text: string;
}

/** The strength of the evidence that a lookup caused the failure. */
const RANK = { none: 0, accessed: 1, inCommand: 2, basenameInError: 3, pathInError: 4 };
const MAX_CAUSES = 3;
/** Bounds the host lookups for one result. */
const MAX_INSPECTED_PATHS = 64;
/** The capacity of the broker's two buffers. */
const MAX_RECORDS = 512;
const OUTPUT_TAIL_BYTES = 16 * 2 ** 10;
const [EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, EXIT_SIGSYS] = [126, 127, 128 + constants.signals.SIGSYS];

const UNIMPLEMENTED_CALL_NOTICE =
  'The output mentions ENOSYS. The sandbox returns it for a system call that is not on its allow-list, such as those of io_uring, bpf, perf and keyrings. No policy can allow one.';

const splitSearchPath = (searchPath = ''): string[] =>
  searchPath.split(':').flatMap((entry) => (entry.startsWith('/') ? resolve(entry) : []));

export class FailureDiagnosis {
  readonly #sandbox: Sandbox;
  readonly #command: DiagnosedCommand;
  readonly #records: FailureRecord[] = [];
  /** The directories whose listings have omitted a hidden file. */
  readonly #filteredDirectories = new Set<string>();
  readonly #outputTails = { stdout: new OutputTail(OUTPUT_TAIL_BYTES), stderr: new OutputTail(OUTPUT_TAIL_BYTES) };

  constructor(sandbox: Sandbox, command: DiagnosedCommand) {
    this.#sandbox = sandbox;
    this.#command = command;
  }

  addRecord(operation: string, text: string): void {
    if (this.#records.length < MAX_RECORDS) this.#records.push({ operation, text });
  }

  addOmittedEntry(directory: string): void {
    if (this.#filteredDirectories.size < MAX_RECORDS) this.#filteredDirectories.add(directory);
  }

  addOutput(stream: StreamName, chunk: Buffer): void {
    this.#outputTails[stream].append(chunk);
  }

  /**
   * Returns the `denials` of a job that succeeded, without suggestions of grants. An ungranted write is omitted if the
   * job only probed it: it is outside the policy's grants, and neither the command nor the output names it.
   */
  filterAfterSuccess(denials: Denial[]): Denial[] {
    if (denials.length === 0) return denials;
    const { plan } = this.#sandbox;
    const evidence = this.#collectEvidence();
    return denials.flatMap((denial) => {
      const { rule, target, hint } = denial;
      if (rule === 'filesystem.read') return { ...denial, hint: hint.replace(/ To allow it, .*/s, '') };
      if (rule !== 'filesystem.write') return denial;
      const isIntended =
        findCoveringGrant(plan, target)?.source === 'policy' ||
        [target, basename(target)].some((name) => evidence.isInCommandLine(name) || evidence.isInOutput(name));
      return isIntended ? { ...denial, hint: NOT_GRANTED_HINT } : [];
    });
  }

  /** Returns the likeliest cause first. With `includesPaths`, the result discloses which host files exist. */
  explainFailure(failure: Failure, includesPaths: boolean): { causes: Denial[]; notices: string[] } {
    const { plan } = this.#sandbox;
    const evidence = this.#collectEvidence(failure.error?.message);
    const notices = plan.toolNotices
      .filter(({ programs }) => programs.some((program) => evidence.mentionsProgram(program)))
      .filter(({ isAboutCredentials }) => !isAboutCredentials || evidence.hasAuthenticationError)
      .map(({ text }) => text);
    if (isMac) return { causes: [], notices };
    const causes = [
      ...this.#findSyscallCauses(failure, evidence),
      ...(includesPaths ? withFsCredentials(plan.account, () => this.#findPathCauses(failure, evidence)) : []),
    ].slice(0, MAX_CAUSES);
    if (causes.length === 0 && evidence.hasUnimplementedCallError) notices.unshift(UNIMPLEMENTED_CALL_NOTICE);
    const directory = this.#filteredDirectories.values().find((path) => evidence.hasNotEmptyError(basename(path)));
    if (directory !== undefined)
      notices.push(`${quoteText(directory)} contains hidden files, which a job can neither list nor remove.`);
    return { causes, notices: [...notices, ...this.#listAgentNotices(evidence)] };
  }

  /** ssh-agent closes the connection of a peer whose uid is neither its own nor 0. */
  #listAgentNotices(evidence: FailureEvidence): string[] {
    const { plan, instance } = this.#sandbox;
    const socket = plan.grants.find(({ path, source }) => source === 'socket' && path === plan.env.SSH_AUTH_SOCK);
    const { uid } = instance.hostUser ?? {};
    if (!socket || uid === undefined || uid === socket.owner.uid || !evidence.hasAgentError) return [];
    return [
      `ssh-agent accepts only its own user, uid ${socket.owner.uid}, and a root daemon runs this job as host uid ${uid}. Run Cordon and the agent as an ordinary user, or use the landlock backend in a workspace that the agent's user owns.`,
    ];
  }

  #collectEvidence(errorMessage = ''): FailureEvidence {
    const { stdout, stderr } = this.#outputTails;
    const output = [stdout.getText(), stderr.getText(), errorMessage.slice(0, OUTPUT_TAIL_BYTES)].join('\n');
    return new FailureEvidence(this.#command.argv.join(' ').slice(0, OUTPUT_TAIL_BYTES), this.#command.env, output);
  }

  #findSyscallCauses({ exitCode, signal }: Failure, evidence: FailureEvidence): Denial[] {
    const listTexts = (name: string): string[] =>
      this.#records.filter(({ operation }) => operation === name).map(({ text }) => text);
    const programs = listTexts('abi').map((path) => resolve(path));
    if (
      programs.length === 0 &&
      (signal === 'SIGSYS' || (exitCode === EXIT_SIGSYS && evidence.isInOutput('system call')))
    )
      programs.push('a 32-bit system call');
    // Programs test for namespaces and continue without them, so a call counts only if no other error is printed.
    const syscallNumbers = evidence.hasSyscallError || evidence.isOutputEmpty ? listTexts('syscall').map(Number) : [];
    return [...programs.map(createAbiDenial), ...createSyscallDenials(syscallNumbers)];
  }

  #findPathCauses({ exitCode }: Failure, evidence: FailureEvidence): Denial[] {
    const errorRecords = evidence
      .listErrorPaths()
      .map((path) => ({ operation: 'output', text: truncateAtWildcard(path) }));
    const isExecFailure = exitCode === EXIT_NOT_EXECUTABLE || exitCode === EXIT_NOT_FOUND;
    const candidates = [...errorRecords, ...this.#records, ...this.#listOmittedSearches()]
      .filter(({ operation }) => !['abi', 'syscall', 'write'].includes(operation))
      .map(({ operation, text }) => {
        const path = mapToHostHome(this.#sandbox.paths, resolve(text));
        return { path, rank: this.#rankLookup(operation, text, path, evidence, isExecFailure) };
      })
      .filter(({ rank }) => rank > RANK.none)
      // Of equal ranks, the latest lookup is first.
      .reverse()
      .sort((a, b) => b.rank - a.rank);

    const causesByTarget = new Map(this.#findWriteCauses(evidence).map((cause) => [cause.target, cause]));
    for (const { path, rank } of candidates.slice(0, MAX_INSPECTED_PATHS)) {
      if (causesByTarget.size >= MAX_CAUSES || (rank === RANK.accessed && causesByTarget.size > 0)) break;
      const denial = this.#createPathDenial(path, rank, evidence);
      const isRedundant = (cause: Denial): boolean =>
        cause.hint === denial?.hint && cause.hint.includes('filesystem:') ? true : isWithin(cause.target, path);
      if (denial && !causesByTarget.values().some(isRedundant)) causesByTarget.getOrInsert(denial.target, denial);
    }
    return [...causesByTarget.values()];
  }

  /** Returns the writes that failed because their directory exists on the host, but not in the job's scratch space. */
  #findWriteCauses(evidence: FailureEvidence): Denial[] {
    const { plan, paths } = this.#sandbox;
    return (
      this.#records
        .filter(
          ({ operation, text }) =>
            operation === 'write' && (evidence.isInErrorLine(text) || evidence.isBasenameInErrorLine(text)),
        )
        .slice(-MAX_CAUSES)
        .map(({ text }) => mapToHostHome(paths, text))
        // A hidden directory has a tool's settings or credentials, and the tool creates its own.
        .filter((path) => !path.includes('/.') && tryLstat(dirname(path))?.isDirectory())
        .map((path) => createNotGrantedDenial(plan, 'write', path, false))
    );
  }

  /** `text` is the path argument of the job's call, and `path` is the corresponding host path. */
  #rankLookup(
    operation: string,
    text: string,
    path: string,
    evidence: FailureEvidence,
    isExecFailure: boolean,
  ): number {
    const { plan } = this.#sandbox;
    if (operation === 'output' || evidence.isInErrorLine(text)) return RANK.pathInError;
    if (evidence.isBasenameInErrorLine(path)) return RANK.basenameInError;
    if (operation === 'interpreter') return isExecFailure || evidence.hasLookupError ? RANK.inCommand : RANK.none;
    const isCommand = this.#isOnSearchPath(path);
    if (
      evidence.isInCommandLine(text) ||
      (isCommand && evidence.isOutputEmpty && evidence.isInCommandLine(basename(path)))
    )
      return RANK.inCommand;
    const variable = evidence.findVariable(text);
    if (variable && (evidence.hasLookupError || evidence.isInOutput(variable.name))) return RANK.inCommand;
    if (operation === 'connect' && evidence.hasLookupError) return RANK.accessed;
    if (operation === 'stat' || isSpeculativeRead(plan, path, false)) return RANK.none;
    // Programs probe /tmp for their cache files, which the same program on the host also creates there.
    if (BASELINE.system.scratch.some((directory) => isWithin(path, directory))) return RANK.none;
    return isCommand && !isExecFailure ? RANK.none : RANK.accessed;
  }

  /** firejail and landlock remove the directories that no grant covers from the caller's PATH. */
  #listOmittedDirectories(): string[] {
    const { plan, env } = this.#sandbox.paths;
    const retainedDirectories = splitSearchPath(env.PATH ?? plan.env.PATH);
    return splitSearchPath(plan.env.PATH).filter(
      (path) => path !== STUB_DIRECTORY && !retainedDirectories.includes(path),
    );
  }

  /** Returns the lookups that the job's searches for commands would have made in the omitted directories. */
  #listOmittedSearches(): FailureRecord[] {
    const directories = this.#listOmittedDirectories();
    const names = this.#records.filter(({ text }) => dirname(text) === '/usr/bin').map(({ text }) => basename(text));
    return [...new Set(names)].flatMap((name) =>
      directories.map((directory) => ({ operation: 'stat', text: join(directory, name) })),
    );
  }

  #isOnSearchPath(path: string): boolean {
    return [this.#command.env, this.#sandbox.plan.env].some(({ PATH }) =>
      splitSearchPath(PATH).includes(dirname(path)),
    );
  }

  /** Returns undefined if the plan allows the lookup, or if it would also fail on the host. */
  #createPathDenial(path: string, rank: number, evidence: FailureEvidence): Denial | undefined {
    const { plan, jobView, instance, paths } = this.#sandbox;
    // The sandbox has its own version of these paths.
    if (plan.files.some((file) => file.path === path)) return undefined;
    const denial = findReadDenial(plan, path);
    if (!denial) return undefined;
    const { target } = denial;
    const { path: realPath, stats } = new FsDependencyTracker().resolvePath(target);
    if (!stats || (stats.isDirectory() && isTooBroad(plan, realPath))) return undefined;
    if (plan.reserved.some((entry) => entry.effect === 'hide' && isWithin(realPath, entry.path))) return undefined;
    const { hostUser } = instance;
    // Without mounts, a job reaches a file only through the host's directories.
    const cause = hostUser && paths.hasVisibleHostFiles && explainInaccessiblePath(realPath, hostUser);
    if (cause) return { ...denial, hint: cause };
    if (stats.isSocket()) return createSocketDenial(target);
    if (mayBeCredential(jobView.inspector, realPath, stats)) {
      const hint = `${NOT_GRANTED_HINT} It may contain a credential, so no grant is suggested.`;
      return rank > RANK.accessed ? { ...denial, hint } : undefined;
    }

    const { description, grants } = this.#suggestGrants(path, target, stats, evidence);
    const entries = grants.map((grant) => JSON.stringify(formatGrantEntry(plan, grant))).join(', ');
    const grantHint = `To allow it, add to the policy: filesystem: { read: [${entries}] }`;
    return { ...denial, hint: `${NOT_GRANTED_HINT}${description} ${grantHint}` };
  }

  /** `path` is the path of the lookup, and `stats` describes the denial's `target`. */
  #suggestGrants(
    path: string,
    target: string,
    stats: Stats,
    evidence: FailureEvidence,
  ): { description: string; grants: string[] } {
    const { plan, jobView } = this.#sandbox;
    const variable = evidence.findVariable(target);
    if (variable && isGrantable(jobView.inspector, variable.path))
      return { description: ` ${variable.name} names it.`, grants: [variable.path] };
    if (!stats.isFile() || !(stats.mode & 0o111)) return { description: '', grants: [target] };
    // An omitted directory is kept in PATH only if a grant covers all of it.
    const needsDirectory =
      this.#listOmittedDirectories().includes(dirname(path)) && isGrantable(jobView.inspector, dirname(path));
    return {
      description: this.#isOnSearchPath(path) ? ' It is on PATH.' : '',
      grants: listProgramGrants(plan, target, needsDirectory ? dirname(path) : target),
    };
  }
}
