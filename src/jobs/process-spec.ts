/** Validates the job parameters of a request. They are untrusted, so they can only narrow the policy. */
import { resolve } from 'node:path';
import { decodeData } from '../common/protocol/base64.ts';
import { type Limits, formatDuration, formatSize } from '../common/protocol/quantities.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Request } from '../common/protocol/requests.ts';
import { quoteText } from '../common/protocol/validation.ts';
import { FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import { isWithin } from '../os/paths.ts';
import { createBaseEnvironment } from '../policy/environment.ts';
import { findCoveringGrant, type Plan } from '../policy/plan.ts';
import type { CachedPlan } from '../workspace/plan-cache.ts';

export type Caller = Request<'run'>['caller'];
type ProcessRequest = Pick<Request<'run'>, 'argv' | 'shell' | 'cwd' | 'env'>;

const LIMIT_FORMATTERS: Record<keyof Limits, (amount: number) => string> = {
  wallTime: formatDuration,
  cpuTime: formatDuration,
  memory: formatSize,
  output: formatSize,
  disk: formatSize,
  processes: String,
};

/** The kernel's MAX_ARG_STRLEN, excluding the terminating NUL. */
const MAX_ARGUMENT_BYTES = 128 * 1024 - 1;
const DEFAULT_UMASK = 0o022;
/** A snapshot, because enumerating `process.env` is slow. */
const DAEMON_ENVIRONMENT = { ...process.env };

/** With `isSession` (a session, a terminal or a background process), `sessionTime` replaces `wallTime`. */
export function narrowLimits(
  policyLimits: Plan['policy']['limits'],
  requestedLimits: Partial<Limits> = {},
  isSession = false,
): Limits {
  const { sessionTime, ...limits } = policyLimits;
  if (isSession) limits.wallTime = sessionTime;
  for (const name of Object.keys(LIMIT_FORMATTERS) as (keyof Limits)[]) {
    const amount = requestedLimits[name] ?? limits[name];
    if (amount > limits[name]) {
      const [requestedText, maxText] = [LIMIT_FORMATTERS[name](amount), LIMIT_FORMATTERS[name](limits[name])];
      const cause = `limits.${name} is ${requestedText}, above the policy's ${isSession && name === 'wallTime' ? 'sessionTime of ' : ''}${maxText}`;
      throw new Refusal('FORBIDDEN', `${cause}. A request can only lower a limit.`, { rule: `limits.${name}` });
    }
    limits[name] = amount;
  }
  return limits;
}

export function resolveWorkingDirectory(plan: Plan, cwd = '.'): string {
  const { path, requestedPath } = plan.workspace ?? { path: '/tmp', requestedPath: '/tmp' };
  const directory = resolve(requestedPath, cwd);
  const isLexicallyInside = isWithin(directory, requestedPath) || isWithin(directory, path);
  const isResolvedInside =
    directory === requestedPath ||
    !findCoveringGrant(plan, path) ||
    isWithin(new FsDependencyTracker().resolvePath(directory).path, path);
  if (isLexicallyInside && isResolvedInside) return directory;
  const rootName = plan.workspace ? 'the workspace' : 'the scratch directory';
  throw new Refusal('FORBIDDEN', `cwd ${quoteText(cwd)} is outside ${rootName} ${requestedPath}.`, { rule: 'cwd' });
}

function checkArgumentSize(label: string, text: string): void {
  if (text.length * 3 <= MAX_ARGUMENT_BYTES || Buffer.byteLength(text) <= MAX_ARGUMENT_BYTES) return;
  const cause = `${label} is ${Buffer.byteLength(text)} bytes, above the kernel's limit of 128 KB`;
  throw new Refusal('TOO_LARGE', `${cause}. Pass it on stdin or in a file.`);
}

export interface ProcessSpec {
  readonly argv: readonly string[];
  readonly cwd: string;
  readonly env: Readonly<Record<string, string>>;
  readonly umask: number;
}

export const getArgv = ({ argv, shell }: ProcessRequest): readonly string[] =>
  argv ?? (shell === undefined ? [] : ['bash', '-c', shell]);

export function createProcessSpec(cachedPlan: CachedPlan, caller: Caller, request: ProcessRequest): ProcessSpec {
  const { plan, passPattern } = cachedPlan;
  const argv = getArgv(request);
  for (const argument of argv) checkArgumentSize(request.argv ? 'An element of argv' : 'shell', argument);
  for (const [name, value] of Object.entries(request.env ?? {}))
    checkArgumentSize(`The env variable ${quoteText(name)}`, `${name}=${value}`);
  const cwd = resolveWorkingDirectory(plan, request.cwd);
  const baseEnv = createBaseEnvironment(plan, passPattern, caller?.env ?? DAEMON_ENVIRONMENT);
  return { argv, cwd, env: { ...baseEnv, PWD: cwd, ...request.env }, umask: caller?.umask ?? DEFAULT_UMASK };
}

const createInvalidRequestError = (message: string): Refusal => new Refusal('INVALID_REQUEST', message);

/** Throws INVALID_REQUEST if `request` has mutually exclusive parameters. */
export function checkRunRequest(request: Request<'run'>): void {
  const findPresentKeys = (...names: (keyof Request<'run'>)[]): string[] =>
    names.filter((name) => request[name] !== undefined);
  const programKeys = findPresentKeys('argv', 'shell', 'code');
  if (programKeys.length === 0) throw createInvalidRequestError('Set exactly one of argv, shell and code.');
  if (programKeys.length > 1)
    throw createInvalidRequestError(`Set exactly one of argv, shell and code, not ${programKeys.join(' and ')}.`);

  const [codeOnlyKey] = request.code === undefined ? findPresentKeys('runtime', 'input', 'tools', 'repl') : [];
  if (codeOnlyKey)
    throw createInvalidRequestError(`${codeOnlyKey} requires code, and cannot be used with ${programKeys.join()}.`);
  const commandOnlyKey =
    request.code !== undefined && (['pty', 'explain', 'session'] as const).find((name) => request[name]);
  if (commandOnlyKey)
    throw createInvalidRequestError(`${commandOnlyKey} requires argv or shell, and cannot be used with code.`);

  const [sandboxKey] = request.sandbox === undefined ? [] : findPresentKeys('policy', 'workspace', 'backend', 'caller');
  if (sandboxKey)
    throw createInvalidRequestError(`sandbox excludes ${sandboxKey}, which is a parameter of sandbox.open.`);
  if (request.sandbox !== undefined && request.session)
    throw createInvalidRequestError('sandbox excludes session. Call process.start for a long-running process.');
  if (request.sandbox === undefined && request.repl)
    throw createInvalidRequestError('repl requires the sandbox parameter. Call sandbox.open first.');

  if (request.stdin) decodeData(request.stdin, request.encoding);
  if (request.code === undefined || !(request.stdin || request.stdinOpen)) return;
  if ((request.runtime ?? 'isolate') === 'isolate')
    throw createInvalidRequestError('The isolate runtime has no standard input. Pass data as input.');
  if (request.sandbox !== undefined && request.repl !== false)
    throw createInvalidRequestError('A REPL has no standard input. Pass data as input, or set repl: false.');
}
