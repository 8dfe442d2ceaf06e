/** Pure: searches a failed job's command line, environment and output for a path or a system call error. */
import { basename } from 'node:path';
import { isWithin } from '../../os/paths.ts';

/** Matches the error message for a path that is absent or inaccessible. */
const LOOKUP_ERROR_PATTERN =
  /no such|not found|denied|ENOENT|EACCES|no module named|not exist|n't exist|missing|not (?:defined|set|installed|a valid|a dir)|(?:cannot|can't|could ?n[o']t|unable to|failed to) (?:open|find|read|load|access|locate|connect|exec|stat|run|import)/i;
/** Matches the error message for a refused system call. */
const SYSCALL_ERROR_PATTERN = /not permitted|EPERM|permission|namespace|sandbox|superuser|privilege/i;
/** A registry may return 404 for a private package, and Gradle reports a removed property as unknown. */
const AUTH_ERROR_PATTERN = /\bE?40[134]\b|unauthori[sz]ed|authenticat|credential|(?:unknown|missing) .{0,20}propert/i;
/** The errors of ssh, ssh-add, ssh-keygen and git for a key that an agent did not supply. */
const AGENT_ERROR_PATTERN = /\bagent\b|private key|publickey|failed to (?:sign|write commit)|unable to sign/i;
/** A word that starts with a slash. */
const ABSOLUTE_PATH_PATTERN = /(?<![\w.~/-])\/[^\s'"`‘’:;,()<>[\]]+/g;
/** Their values are directories that every program uses. */
const COMMON_VARIABLES = new Set(['PATH', 'HOME', 'PWD', 'OLDPWD', 'TMPDIR', 'SHELL']);
const MAX_LINE_LENGTH = 1000;
const MAX_NAMED_PATHS = 32;

const isNameCharacter = (character = ''): boolean => /[\w.+@/-]/.test(character);

/** Whether `text` has `name`, other than as part of a longer name or path. */
function containsName(text: string, name: string): boolean {
  for (let index = name ? text.indexOf(name) : -1; index >= 0; index = text.indexOf(name, index + name.length)) {
    const suffix = text.slice(index + name.length, index + name.length + 2).replace(/^[./](?![\w.])/, '');
    if (!isNameCharacter(text[index - 1]) && !isNameCharacter(suffix[0])) return true;
  }
  return false;
}

export class FailureEvidence {
  readonly #commandLine: string;
  readonly #env: Readonly<Record<string, string>>;
  readonly #output: string;
  /** The lines of the output that match LOOKUP_ERROR_PATTERN. */
  readonly #errorText: string;

  constructor(commandLine: string, env: Readonly<Record<string, string>>, output: string) {
    this.#commandLine = commandLine;
    this.#env = env;
    this.#output = output;
    const lines = output.split('\n').map((line) => line.slice(0, MAX_LINE_LENGTH));
    this.#errorText = lines.filter((line) => LOOKUP_ERROR_PATTERN.test(line)).join('\n');
  }

  get hasLookupError(): boolean {
    return this.#errorText !== '';
  }

  get hasSyscallError(): boolean {
    return SYSCALL_ERROR_PATTERN.test(this.#output);
  }

  get hasUnimplementedCallError(): boolean {
    return /function not implemented|\bENOSYS\b/i.test(this.#output);
  }

  get hasAuthenticationError(): boolean {
    return AUTH_ERROR_PATTERN.test(this.#output);
  }

  get hasAgentError(): boolean {
    return AGENT_ERROR_PATTERN.test(this.#output);
  }

  /** Whether a line of the output has both ENOTEMPTY and `name`. */
  hasNotEmptyError(name: string): boolean {
    return this.#output.split('\n').some((line) => /not empty|ENOTEMPTY/i.test(line) && line.includes(name));
  }

  get isOutputEmpty(): boolean {
    return this.#output.trim() === '';
  }

  /** Returns the last absolute paths in the error lines. The broker does not intercept every lookup. */
  listErrorPaths(): string[] {
    const paths = this.#errorText.match(ABSOLUTE_PATH_PATTERN) ?? [];
    return [...new Set(paths.map((path) => path.replace(/\.$/, '')))].slice(-MAX_NAMED_PATHS);
  }

  isInErrorLine(name: string): boolean {
    return containsName(this.#errorText, name);
  }

  /** Whether an error line has the last component of `path`, alone or in a relative path. */
  isBasenameInErrorLine(path: string): boolean {
    const name = basename(path);
    if (!this.#errorText.includes(name)) return false;
    const relativePaths = this.#errorText.match(/(?<![\w./-])[\w.~-]+\/[\w./@+-]+/g) ?? [];
    return (
      this.isInErrorLine(name) ||
      relativePaths.some((relativePath) => path.endsWith(`/${relativePath.replace(/^(?:(?:\.\.?|~)\/)+/, '')}`))
    );
  }

  isInCommandLine(name: string): boolean {
    return containsName(this.#commandLine, name);
  }

  mentionsProgram(name: string): boolean {
    return this.#commandLine.split(/[^\w.-]+/).includes(name) || this.isInOutput(name);
  }

  isInOutput(name: string): boolean {
    return containsName(this.#output, name);
  }

  /** Returns the variable whose value is `path` or, in a list separated by colons, its nearest ancestor. */
  findVariable(path: string): { name: string; path: string } | undefined {
    return Object.entries(this.#env)
      .filter(([name]) => !COMMON_VARIABLES.has(name))
      .flatMap(([name, value]) => value.split(':').map((entry) => ({ name, path: entry.replace(/\/+$/, '') })))
      .filter((variable) => variable.path.startsWith('/') && isWithin(path, variable.path))
      .sort((a, b) => b.path.length - a.path.length)[0];
  }
}
