import type { Method } from '../common/protocol/requests.ts';

export interface MethodRules {
  /** The permission that a non-owner needs. `runCommands` requires the agent role without `declaredToolsOnly`. */
  readonly permission: 'anyone' | 'owner' | 'approver' | 'agent' | 'runCommands' | 'exposePorts';
  /**
   * How the request is recorded in the audit log.
   * - `required`: the request is refused unless its record is written.
   * - `deferred`: the record is buffered while the log is unwritable, so that jobs can be observed and terminated.
   * - `none`: the method has a dedicated event, carries one chunk of a stream, or is polled by a monitor.
   */
  readonly audit: 'required' | 'deferred' | 'none';
  /** The request counts against the rate limit, and is refused during shutdown. */
  readonly startsWork?: true;
  /** The response can be megabytes, so concurrency is limited and backpressure applies. */
  readonly hasLargeResponse?: true;
  /** `params` are omitted from the record of a refusal. */
  readonly hasSecretParams?: true;
}

/** A method without an entry is a compile error. */
export const METHOD_RULES: Readonly<Record<Method, MethodRules>> = {
  version: { permission: 'anyone', audit: 'none' },
  hello: { permission: 'anyone', audit: 'none', hasSecretParams: true },
  health: { permission: 'anyone', audit: 'none' },
  metrics: { permission: 'owner', audit: 'none' },
  watch: { permission: 'anyone', audit: 'deferred' },
  doctor: { permission: 'owner', audit: 'required', startsWork: true },
  status: { permission: 'owner', audit: 'deferred' },
  stop: { permission: 'owner', audit: 'deferred' },
  reload: { permission: 'owner', audit: 'required' },
  'policy.passes': { permission: 'runCommands', audit: 'deferred' },
  run: { permission: 'runCommands', audit: 'none', startsWork: true },
  'run.stdin': { permission: 'runCommands', audit: 'none' },
  'run.signal': { permission: 'runCommands', audit: 'deferred' },
  'run.resize': { permission: 'runCommands', audit: 'none' },
  'run.hold': { permission: 'runCommands', audit: 'none' },
  'run.closeOutput': { permission: 'runCommands', audit: 'deferred' },
  'run.cancel': { permission: 'agent', audit: 'deferred' },
  'run.toolResult': { permission: 'runCommands', audit: 'none' },
  'tools.list': { permission: 'agent', audit: 'deferred' },
  'tools.call': { permission: 'agent', audit: 'none', startsWork: true },
  'approvals.list': { permission: 'anyone', audit: 'deferred' },
  'approvals.decide': { permission: 'approver', audit: 'none' },
  'budgets.list': { permission: 'agent', audit: 'deferred' },
  'budgets.reset': { permission: 'owner', audit: 'required' },
  'quarantine.list': { permission: 'owner', audit: 'deferred' },
  'quarantine.restore': { permission: 'owner', audit: 'required' },
  'quarantine.discard': { permission: 'owner', audit: 'required' },
  'cache.list': { permission: 'runCommands', audit: 'deferred', startsWork: true },
  'cache.clear': { permission: 'runCommands', audit: 'required', startsWork: true },
  'workspace.history': { permission: 'runCommands', audit: 'deferred', hasLargeResponse: true },
  'workspace.diff': { permission: 'runCommands', audit: 'required', hasLargeResponse: true },
  'workspace.undo': { permission: 'runCommands', audit: 'required', startsWork: true },
  'sandbox.open': { permission: 'runCommands', audit: 'none', startsWork: true },
  'sandbox.list': { permission: 'runCommands', audit: 'deferred' },
  'sandbox.close': { permission: 'runCommands', audit: 'deferred' },
  'sandbox.changes': { permission: 'runCommands', audit: 'required', hasLargeResponse: true },
  'sandbox.diff': { permission: 'runCommands', audit: 'required', hasLargeResponse: true },
  'sandbox.apply': { permission: 'runCommands', audit: 'required' },
  'sandbox.discard': { permission: 'runCommands', audit: 'required' },
  'sandbox.checkpoint': { permission: 'runCommands', audit: 'required', startsWork: true },
  'sandbox.rollback': { permission: 'runCommands', audit: 'required', startsWork: true },
  'sandbox.fork': { permission: 'runCommands', audit: 'required', startsWork: true },
  'process.start': { permission: 'runCommands', audit: 'none', startsWork: true },
  'process.list': { permission: 'runCommands', audit: 'deferred' },
  'process.write': { permission: 'runCommands', audit: 'required' },
  'process.signal': { permission: 'runCommands', audit: 'deferred' },
  'process.resize': { permission: 'runCommands', audit: 'required' },
  'process.wait': { permission: 'runCommands', audit: 'deferred' },
  'process.read': { permission: 'runCommands', audit: 'deferred' },
  'files.read': { permission: 'runCommands', audit: 'required', hasLargeResponse: true },
  'files.write': { permission: 'runCommands', audit: 'none' },
  'files.list': { permission: 'runCommands', audit: 'deferred', hasLargeResponse: true },
  'files.stat': { permission: 'runCommands', audit: 'required' },
  'files.remove': { permission: 'runCommands', audit: 'none' },
  'files.download': { permission: 'runCommands', audit: 'required' },
  'files.upload': { permission: 'runCommands', audit: 'required' },
  'files.upload.write': { permission: 'runCommands', audit: 'none' },
  'files.upload.commit': { permission: 'runCommands', audit: 'none' },
  'files.upload.abort': { permission: 'runCommands', audit: 'deferred' },
  'ports.expose': { permission: 'exposePorts', audit: 'required' },
  'ports.close': { permission: 'exposePorts', audit: 'deferred' },
  'secret.set': { permission: 'owner', audit: 'none', hasSecretParams: true },
  'secret.list': { permission: 'owner', audit: 'deferred', hasSecretParams: true },
  'secret.remove': { permission: 'owner', audit: 'none', hasSecretParams: true },
};
