import { constants } from 'node:os';
import { z } from 'zod';
import { durationSchema, limitsSchema } from './quantities.ts';
import { TRACEPARENT_PATTERN } from './trace-context.ts';
import type { Json } from './wire.ts';

/** A string that is passed to the kernel, which would truncate it at the first NUL. */
export const textSchema = z.string().refine((value) => !value.includes('\0'), 'must not contain a NUL character');
export const backendName = z.enum(['bubblewrap', 'firejail', 'landlock', 'seatbelt']);
export const variableName = textSchema.max(1024).regex(/^[^=]+$/, 'a variable name must not be empty or contain "="');

const optionalJson = z.custom<Json>().optional();
const idSchema = z.union([z.string(), z.number()]);
const pathSchema = textSchema.min(1).max(4096);
const absolutePath = pathSchema.startsWith('/', 'must be an absolute path');
const encodingSchema = z.enum(['utf8', 'base64']).default('utf8');
const offsetSchema = z.int().min(0);
const portSchema = z.int().min(1).max(65535);
const signalSchema = z.enum(Object.keys(constants.signals) as [NodeJS.Signals, ...NodeJS.Signals[]]);
const terminalSize = { cols: z.int().min(1).max(10000), rows: z.int().min(1).max(10000) };
const streamName = z.enum(['stdout', 'stderr']);
const toolName = z.string().regex(/^[A-Za-z_]\w{0,63}$/, 'a tool name must be an identifier');
const noParams = z.strictObject({});

const hasValidDirectoryLengths = (value: string): boolean => value.split(':').every(({ length }) => length <= 4096);
const searchPath = textSchema.max(128 * 1024).refine(hasValidDirectoryLengths, 'a directory has over 4096 characters');

/** The caller's shell state. Set by the runtime, never by a model: PATH grants toolchain directories. */
const callerSchema = z.strictObject({
  path: searchPath.optional(),
  /** Values for the policy's `env.pass` names. */
  env: z.record(variableName, textSchema).optional(),
  umask: z.int().min(0).max(0o777).optional(),
});

/** The named budget that a job is charged to, in addition to its principal's budget. */
const taskSchema = z.string().max(64).optional();

/** The caller's W3C trace context, for the daemon log and the audit log. */
const traceparent = z
  .string()
  .regex(TRACEPARENT_PATTERN, 'must be a W3C traceparent: 00-TRACE_ID-SPAN_ID-FLAGS')
  .optional();

const confinementFields = {
  /** A name, or an inline policy. A policy file is `{extends: "/absolute/path.yaml"}`. */
  policy: z.union([textSchema.min(1), z.record(z.string(), z.unknown())], 'expected a name or a policy').optional(),
  workspace: absolutePath.optional(),
  backend: backendName.optional(),
  caller: callerSchema.optional(),
};

const commandFields = {
  argv: z.array(textSchema).min(1).optional(),
  shell: textSchema.optional(),
  cwd: textSchema.max(4096).optional(),
  env: z.record(variableName, textSchema).optional(),
  stdin: z.string().optional(),
  limits: limitsSchema.optional(),
  /** Connects all three streams to a terminal, whose output is `stdout`. With `separateStderr`, stderr is a pipe. */
  pty: z
    .union([z.boolean(), z.strictObject({ ...terminalSize, separateStderr: z.boolean().optional() })])
    .transform((pty) => (pty === true ? { cols: 80, rows: 24 } : pty || undefined))
    .optional(),
  /** Redirects stderr to stdout, which preserves their order. */
  mergeOutput: z.boolean().optional(),
  task: taskSchema,
  traceparent,
  encoding: encodingSchema,
};

const runParams = z.strictObject({
  ...confinementFields,
  ...commandFields,
  code: z.string().optional(),
  runtime: z.enum(['isolate', 'node', 'python']).optional(),
  input: optionalJson,
  /** Names of the caller's functions that `code` may call. */
  tools: z.array(toolName).max(256).optional(),
  sandbox: z.string().optional(),
  /** In a sandbox, the name of the REPL that retains variables (default "main"). False uses a new interpreter. */
  repl: z.union([z.string().min(1).max(64), z.literal(false)]).optional(),
  /** Sends untruncated output as `run.output` notifications instead of in the result. */
  stream: z.boolean().optional(),
  /** Keeps standard input open for `run.stdin`. */
  stdinOpen: z.boolean().optional(),
  /** Also reports denied reads, and returns in `addition` the policy entries that would allow the denials. */
  explain: z.boolean().optional(),
  /** Runs under `sessionTime`, with a persistent home directory. A string names it; by default the program does. */
  session: z
    .union(
      [z.boolean(), textSchema.min(1).max(64, 'expected a name of at most 64 characters')],
      'expected true, false or a name',
    )
    .optional(),
});

const sandboxFields = { sandbox: z.string() };
const sandboxParams = z.strictObject(sandboxFields);
const pathSelectionParams = z.strictObject({ ...sandboxFields, paths: z.array(pathSchema).optional() });
/** Without `runId`, selects the latest entry that is not undone and is no undo or rollback. */
const historySelectionParams = z.strictObject({
  workspace: absolutePath,
  runId: z.string().min(1).max(64).optional(),
  paths: z.array(pathSchema).min(1).optional(),
});
const processFields = { ...sandboxFields, process: z.string() };
const fileFields = { ...sandboxFields, path: pathSchema };
const modeSchema = z.int().min(0).max(0o777).optional();
const stdinFields = { data: z.string().default(''), end: z.boolean().optional() };
const transferFields = { transfer: z.string() };

/** Every method and its parameters. `id` is the JSON-RPC id of a `run` in flight on the same connection. */
export const schemasByMethod = {
  version: noParams,
  /** Sets the connection's principal, and the default trace context of its requests. */
  hello: z.strictObject({ token: z.string().max(256).optional(), traceparent }),
  health: noParams,
  metrics: noParams,
  /** Sends `watch.update` notifications until the connection closes or the daemon stops. */
  watch: noParams,
  doctor: noParams,
  status: noParams,
  /** With `now`, running jobs are cancelled immediately. */
  stop: z.strictObject({ now: z.boolean().optional() }),
  reload: noParams,
  'policy.passes': z.strictObject({ policy: confinementFields.policy, workspace: confinementFields.workspace }),

  run: runParams,
  /** Responds once the job has accepted the data, which provides backpressure. */
  'run.stdin': z.strictObject({ id: idSchema, ...stdinFields }),
  'run.signal': z.strictObject({ id: idSchema, signal: signalSchema }),
  'run.resize': z.strictObject({ id: idSchema, ...terminalSize }),
  /** While `held` is true the daemon does not read the stream, so the job blocks and the connection does not. */
  'run.hold': z.strictObject({ id: idSchema, stream: streamName, held: z.boolean() }),
  /** Closes the read end: the job gets SIGPIPE or EPIPE when it writes to that stream. */
  'run.closeOutput': z.strictObject({ id: idSchema, stream: streamName }),
  'run.cancel': z.strictObject({ id: idSchema }),
  /** The response to a `run.tool` notification. */
  'run.toolResult': z.strictObject({ id: idSchema, call: z.int(), value: optionalJson, error: z.string().optional() }),

  'tools.list': noParams,
  'tools.call': z.strictObject({
    name: z.string(),
    arguments: optionalJson,
    notify: z.boolean().optional(),
    workspace: confinementFields.workspace,
    limits: commandFields.limits,
    task: taskSchema,
    traceparent,
  }),

  'approvals.list': noParams,
  'approvals.decide': z.strictObject({
    approval: z.string(),
    approve: z.boolean(),
    /** If set, it must equal the fingerprint of the pending request. */
    fingerprint: z.string().optional(),
    message: z.string().max(1000).optional(),
  }),

  'budgets.list': noParams,
  'budgets.reset': z.strictObject({ account: z.string() }),

  'quarantine.list': noParams,
  'quarantine.restore': z.strictObject({ entry: z.string() }),
  'quarantine.discard': z.strictObject({ entry: z.string() }),

  'cache.list': z.strictObject({ workspace: absolutePath.optional() }),
  'cache.clear': z.strictObject({
    workspace: absolutePath.optional(),
    names: z.array(z.string().max(255)).min(1).max(1000).optional(),
    /** Without `names`, whether persistent directories are emptied too. */
    persist: z.boolean().optional(),
  }),

  'workspace.history': z.strictObject({ workspace: absolutePath, limit: z.int().min(1).max(1000).default(100) }),
  'workspace.diff': historySelectionParams,
  'workspace.undo': historySelectionParams.extend({ force: z.boolean().optional() }),

  'sandbox.open': z.strictObject({
    ...confinementFields,
    writes: z.enum(['live', 'staged']).default('live'),
    limits: limitsSchema.optional(),
    idleTimeout: durationSchema.optional(),
    traceparent,
  }),
  'sandbox.list': noParams,
  'sandbox.close': sandboxParams,
  'sandbox.changes': sandboxParams,
  'sandbox.diff': pathSelectionParams,
  /** With `branch`, creates that git branch instead of changing the work tree. */
  'sandbox.apply': pathSelectionParams.extend({ branch: textSchema.min(1).max(255).optional() }),
  'sandbox.discard': pathSelectionParams,
  'sandbox.checkpoint': sandboxParams,
  'sandbox.rollback': z.strictObject({ ...sandboxFields, checkpoint: z.string().max(64) }),
  'sandbox.fork': sandboxParams,

  'process.start': z.strictObject({ ...sandboxFields, ...commandFields }),
  'process.list': sandboxParams,
  'process.write': z.strictObject({ ...processFields, ...stdinFields, encoding: encodingSchema }),
  'process.signal': z.strictObject({ ...processFields, signal: signalSchema.default('SIGTERM') }),
  'process.resize': z.strictObject({ ...processFields, ...terminalSize }),
  /** Returns the process's state when it ends, or when `timeout` expires. */
  'process.wait': z.strictObject({ ...processFields, timeout: durationSchema.optional() }),
  /** Returns the output that starts at `offset`. If there is none, blocks for up to `wait`. */
  'process.read': z.strictObject({
    ...processFields,
    stream: streamName.default('stdout'),
    offset: offsetSchema.default(0),
    wait: durationSchema.optional(),
    encoding: encodingSchema,
  }),

  'files.read': z.strictObject({
    ...fileFields,
    offset: offsetSchema.default(0),
    length: offsetSchema.optional(),
    encoding: encodingSchema,
  }),
  'files.write': z.strictObject({ ...fileFields, data: z.string(), mode: modeSchema, encoding: encodingSchema }),
  'files.list': z.strictObject({ ...sandboxFields, path: pathSchema.default('.') }),
  'files.stat': z.strictObject(fileFields),
  'files.remove': z.strictObject({ ...fileFields, recursive: z.boolean().optional() }),
  /** Sends the file as `files.data` notifications, then responds. */
  'files.download': z.strictObject(fileFields),
  /** Starts an atomic write. `files.upload.commit` creates the file; a disconnect aborts the upload. */
  'files.upload': z.strictObject({ ...fileFields, mode: modeSchema }),
  'files.upload.write': z.strictObject({ ...transferFields, data: z.string() }),
  'files.upload.commit': z.strictObject(transferFields),
  'files.upload.abort': z.strictObject(transferFields),

  'ports.expose': z.strictObject({ ...sandboxFields, port: portSchema, hostPort: portSchema.optional() }),
  'ports.close': z.strictObject({ ...sandboxFields, port: portSchema }),

  'secret.set': z.strictObject({ name: z.string(), value: z.string() }),
  'secret.list': noParams,
  'secret.remove': z.strictObject({ name: z.string() }),
};

export type Method = keyof typeof schemasByMethod;
/** A method's parameters before validation. */
export type Params<M extends Method> = z.input<(typeof schemasByMethod)[M]>;
/** A method's parameters after validation, with defaults applied. */
export type Request<M extends Method> = z.output<(typeof schemasByMethod)[M]>;
