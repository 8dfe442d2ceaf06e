/** `cordon/testing`: a temporary daemon and workspace for one test. */
import { join } from 'node:path';
import { getAuditDirectory, queryRecords } from '../../audit/readers.ts';
import { connect, type Cordon, type OpenOptions } from '../../client/cordon.ts';
import type { RunOptions } from '../../client/options.ts';
import type { Denial, RunResult } from '../../common/protocol/results.ts';
import { UpstreamStub, type StubHosts, type StubRequest } from './stub.ts';
import { type FileTree, TestDaemon } from './test-daemon.ts';

export type { FileTree, StubHosts, StubRequest };

type TeardownHook = (cleanUp: () => Promise<void>) => unknown;
/** The context object that tap, node:test or Vitest passes to a test. */
export type TestContext = { teardown: TeardownHook } | { after: TeardownHook } | { onTestFinished: TeardownHook };

export interface FixtureOptions {
  /** The workspace's files, by relative path. */
  files?: FileTree;
  /** Default: `workspace`, with the hosts of `upstream` allowed. */
  policy?: OpenOptions['policy'];
  /** The HTTP and HTTPS response for each host name. If set, all outbound traffic goes to the stub. */
  upstream?: StubHosts;
  /** The secret values to store in the vault, by name. */
  secrets?: Readonly<Record<string, string>>;
  /** The daemon's configuration. */
  config?: { network?: object } & Record<string, unknown>;
}

export interface Fixture extends AsyncDisposable {
  readonly client: Cordon;
  readonly workspace: string;
  /** The options to pass to `connect` or to an adapter. */
  readonly options: Pick<OpenOptions, 'policy'> & { socket: string; autostart: false; token: ''; workspace: string };
  /** Environment variables that connect the CLI, or another child process, to this daemon. */
  readonly env: Readonly<Record<string, string>>;
  /** The requests that `upstream` has received. */
  readonly requests: readonly StubRequest[];
  /** Runs a job, or a shell command, in the workspace under the policy. */
  readonly run: (job: string | RunOptions) => Promise<RunResult>;
  /** Returns the denials of all jobs so far, from any client. */
  readonly denials: () => Promise<Denial[]>;
  /** Stops the daemon and removes its files. Rejects if a handler of `upstream` has thrown. */
  readonly close: () => Promise<void>;
}

async function readDenials(stateDir: string): Promise<Denial[]> {
  const denials: Denial[] = [];
  for await (const record of queryRecords(getAuditDirectory(stateDir), { type: 'denial' })) {
    const { kind, target, rule, hint } = record as Denial;
    denials.push({ kind, target, rule, hint });
  }
  return denials;
}

async function writeConfig(daemon: TestDaemon, stub: UpstreamStub | undefined, config: FixtureOptions['config'] = {}) {
  const { certificate = '', network } = (await stub?.listen()) ?? {};
  const caFiles = [join(daemon.directory, 'config/stub.pem')];
  const stubConfig = network && { network: { ...config.network, ...network, caFiles } };
  const mergedConfig = { logLevel: 'error', ...config, ...stubConfig };
  daemon.writeTree('config', { 'config.yaml': JSON.stringify(mergedConfig, undefined, 2), 'stub.pem': certificate });
}

function getTeardownHook(t: TestContext): TeardownHook {
  if ('onTestFinished' in t) return (cleanUp) => t.onTestFinished(cleanUp);
  if ('teardown' in t) return (cleanUp) => t.teardown(cleanUp);
  if ('after' in t) return (cleanUp) => t.after(cleanUp);
  throw new TypeError('testCordon(t, options): t must be a tap, node:test or Vitest context, or undefined');
}

/** Starts a temporary daemon. It is removed at the first of: the end of test `t`, `close`, and process exit. */
export async function testCordon(t?: TestContext, options: FixtureOptions = {}): Promise<Fixture> {
  const { files = {}, upstream, secrets = {}, config } = options;
  const { policy = upstream && { extends: 'workspace', network: { allow: Object.keys(upstream) } } } = options;
  const registerTeardown = t && getTeardownHook(t);
  const stub = upstream && new UpstreamStub(upstream);
  const daemon = new TestDaemon();
  let activeClient: Cordon | undefined;
  const closeFixture = async (): Promise<void> => {
    activeClient?.close();
    stub?.close();
    await daemon.remove();
    for (const error of stub?.errors.splice(0) ?? []) throw error;
  };
  try {
    registerTeardown?.(closeFixture);
    const workspace = daemon.writeTree('workspace', files);
    await writeConfig(daemon, stub, config);
    await daemon.start();
    const { env } = daemon;
    const address = { socket: env.CORDON_SOCKET, autostart: false, token: '' } as const;
    const client = (activeClient = await connect(address));
    for (const [name, value] of Object.entries(secrets)) await client.call('secret.set', { name, value });
    return {
      ...{ client, workspace, env, close: closeFixture, [Symbol.asyncDispose]: closeFixture },
      options: { ...address, workspace, policy },
      requests: stub?.requests ?? [],
      run: (job) => client.run({ workspace, policy, ...(typeof job === 'string' ? { shell: job } : job) }),
      denials: () => readDenials(env.CORDON_STATE_DIR),
    };
  } catch (error) {
    await closeFixture();
    throw error;
  }
}
