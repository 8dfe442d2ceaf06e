import { hostname } from 'node:os';
import { join } from 'node:path';
import { Mutex } from '../common/mutex.ts';
import { isMac } from '../common/platform.ts';
import { Redaction } from '../common/redaction/redactor.ts';
import type { Egress } from '../network/egress.ts';
import type { Gateway } from '../network/gateway.ts';
import type { Plan } from '../policy/plan.ts';
import type { Secret } from '../policy/secrets/grants.ts';
import type { History } from '../workspace/history/history.ts';
import { type EntryOrigin, RecordedOperation } from '../workspace/history/operation.ts';
import { JobView } from '../workspace/rules/job-view.ts';
import { createErrorVerdict, type Query, type Verdict } from '../workspace/rules/query.ts';
import { RuleSession } from '../workspace/rules/rule-session.ts';
import { ShadowFiles } from '../workspace/rules/shadow-files.ts';
import type { BackendInstance } from './backend.ts';
import { BoundSockets, createBrokerHandler } from './broker-handler.ts';
import { getSandboxVariables } from './environment.ts';
import { type SandboxEventListener, SandboxEventListeners } from './event-listeners.ts';
import { JobHistory } from './job-history.ts';
import { Job } from './job.ts';
import type { Launcher } from './launcher/launcher.ts';
import { DiskMeter, type Quota } from './limits/disk-meter.ts';
import type { Measurement, Meter } from './limits/meter.ts';
import { ScratchUsage } from './limits/scratch.ts';
import type { JobLimits, Watchdog, MonitoredSandbox } from './limits/watchdog.ts';
import type { SandboxPaths } from './sandbox-paths.ts';
import type { StdioOptions } from './stdio/streams.ts';
import { CacheImporter } from './stores/cache-importer.ts';
import type { StoreLease, StoreRequest, Stores } from './stores/stores.ts';

export interface SandboxServices {
  readonly egress: Egress;
  readonly watchdog: Watchdog;
  readonly history: History;
  readonly stores?: Stores;
}

/** The inputs from which a sandbox is created. */
export interface SandboxSpec extends StoreRequest {
  readonly secrets: readonly Secret[];
}

/** A running sandbox: its backend instance, its gateway and its jobs. */
export class Sandbox implements MonitoredSandbox {
  readonly spec: SandboxSpec;
  readonly instance: BackendInstance;
  readonly launcher: Launcher;
  readonly paths: SandboxPaths;
  readonly plan: Plan;
  /** The workspace with the file rules applied, for the file methods of the protocol. */
  readonly jobView: JobView;
  readonly redaction: Redaction;
  /** The environment variables for the sandbox's paths, proxy and secrets. */
  env: Readonly<Record<string, string>> = {};
  readonly jobs = new Set<Job>();
  readonly jobLimits = new Map<Job, JobLimits>();
  /** Each job's recording, until its last entry is stored. */
  readonly operations = new Map<Job, RecordedOperation>();
  readonly listeners = new SandboxEventListeners();
  memoryLimit: number;
  /** The job of a pre-forked supervisor that has no command yet. */
  preforkedJob: Job | undefined;
  /** Set if the workspace is staged. Makes a directory of the overlay's lower layer renameable. */
  copyUpHandler: ((query: Query, listener: SandboxEventListener | undefined) => Promise<Verdict>) | undefined;
  /** Serializes remounts of the stage with `assertEnforceable`. */
  readonly mountMutex = new Mutex();
  readonly #watchdog: Watchdog;
  readonly #history: History;
  readonly #storeLease: StoreLease | undefined;
  readonly #homeLease: StoreLease | undefined;
  readonly #upperDirectory: string | undefined;
  readonly #meter: Meter;
  readonly #scratchMeter: DiskMeter | undefined;
  readonly #cleanupPromise: Promise<void>;
  #gateway: Gateway | undefined;
  readonly #boundSockets = new BoundSockets();

  static async open(spec: SandboxSpec, services: SandboxServices, isUrgent: boolean): Promise<Sandbox> {
    const { cachedPlan, backend, options, secrets } = spec;
    const { env, files } = await services.egress.prepareSandbox(cachedPlan.plan.network, secrets);
    const plan = { ...cachedPlan.plan, files: [...cachedPlan.plan.files, ...files] };
    using rollback = new DisposableStack();
    const storeLease = rollback.use(services.stores?.acquireStore(spec));
    const homeLease = rollback.use(services.stores?.acquireSessionHome(spec));
    const storeDirectory = storeLease?.store.filesDirectory;
    const instanceOptions = { ...options, storeDirectory, sessionHome: homeLease?.home };
    const instance = await backend.openInstance(plan, instanceOptions, cachedPlan.inspector.rules, isUrgent);
    const sandbox = new Sandbox(spec, services, instance, storeLease, homeLease);
    rollback.move();
    const hostsFile = plan.files.find(({ path }) => path === '/etc/hosts');
    try {
      sandbox.#gateway = await services.egress.openGateway({
        plan: sandbox.plan.network,
        secrets,
        transport: instance.listenerProvider ?? instance.launcher,
        hostname: hostname(),
        hasIpv6Localhost: /^::1\s(?:.*\s)?localhost(?:\s|$)/m.test(hostsFile?.content.toString() ?? ''),
        onDenial: (denial) => sandbox.listeners.broadcastNetworkDenial(denial),
        onEvent: (event) => sandbox.listeners.dispatchNetworkEvent(event),
      });
      if (!instance.launcher.isOpen) sandbox.#gateway.close();
      sandbox.env = getSandboxVariables(sandbox.paths, env, sandbox.#gateway.env);
      return sandbox;
    } catch (error) {
      void sandbox.close();
      throw error;
    }
  }

  private constructor(
    spec: SandboxSpec,
    { watchdog, history }: SandboxServices,
    instance: BackendInstance,
    storeLease?: StoreLease,
    homeLease?: StoreLease,
  ) {
    const { limits, stageDirectory } = spec.options;
    this.spec = spec;
    this.instance = instance;
    this.launcher = instance.launcher;
    this.paths = instance.paths;
    this.plan = instance.paths.plan;
    this.#watchdog = watchdog;
    this.#history = history;
    this.#storeLease = storeLease;
    this.#homeLease = homeLease;
    this.#upperDirectory = stageDirectory && join(stageDirectory, 'upper');
    this.jobView = new JobView(spec.cachedPlan.inspector, new ShadowFiles(undefined), this.#upperDirectory);
    this.redaction = Redaction.createWithLabels(spec.secrets);
    this.memoryLimit = limits.memory;
    const scratch = new ScratchUsage(instance);
    this.#meter = instance.meter ?? watchdog.createMeter(instance, scratch, limits.disk);
    const getTmpfsUsage = (): Promise<number> => scratch.open().then(() => scratch.usedBytes);
    this.#scratchMeter =
      instance.quota && this.createDiskMeter('The scratch files', { getUsedBytes: getTmpfsUsage, ...instance.quota });
    this.#cleanupPromise = this.launcher.terminated.then(async () => {
      await Promise.all([...this.jobs].map(({ terminated }) => terminated));
      await scratch.close();
      await this.#meter.close?.();
      await instance.cleanupPromise;
      storeLease?.[Symbol.dispose]();
      homeLease?.[Symbol.dispose]();
    });
  }

  /** The jobs that have a running or starting command. */
  get activeJobs(): Job[] {
    return [...this.jobs].filter((job) => !job.isFinished && job !== this.preforkedJob);
  }

  /** Spawns a supervisor, and resolves when it has verified its confinement and is waiting for a command. */
  async prepareJob(stdioOptions: StdioOptions, explain = false): Promise<Job> {
    const { inspector } = this.spec.cachedPlan;
    const setup = this.instance.getSupervisorSetup(explain);
    const [root] = isMac ? [] : inspector.rules.guardedRoots;
    const lock = root === undefined ? undefined : inspector.store.openLock(this.plan.workspace?.path ?? root);
    const job = await Job.prepare(this.launcher, setup, stdioOptions, lock?.fd).catch((error: unknown) => {
      lock?.[Symbol.dispose]();
      throw error;
    });
    this.jobs.add(job);
    const getListener = (): SandboxEventListener | undefined => this.listeners.getListener(job);
    const history = new JobHistory(this.#history, inspector.rules, {
      isStaged: this.#upperDirectory !== undefined,
      getListener,
      sendRotateRequest: () => job.requestRotation(),
      flushShadowFiles: (): string[] => session.flushShadowFiles(),
    });
    this.operations.set(job, history.operation);
    const session: RuleSession = new RuleSession(inspector, {
      preservePath: (path) => history.preservePath(path, 'write'),
      upperDirectory: this.#upperDirectory,
      hostUser: this.instance.hostUser,
      getRunId: () => getListener()?.id ?? '',
      onOmittedEntry: (directory) => getListener()?.failureDiagnosis?.addOmittedEntry(directory),
      reportDenial: (denial) => getListener()?.reportDenial(denial),
      addNotice: (text) => getListener()?.addNotice?.(text),
      setVirtualPaths: (names, directories) => job.setVirtualPaths(names, directories),
    });
    job.broker.setHandler(
      createBrokerHandler({
        redirects: this.paths.redirects,
        ...{ plan: this.plan, session, history, lock, boundSockets: this.#boundSockets, getListener },
        cacheImporter: this.#createCacheImporter(getListener),
        onDial: (address, port) => this.#gateway?.observeConnect(address, port),
        onCopyUp: (query) => this.copyUpHandler?.(query, getListener()) ?? createErrorVerdict('EXDEV'),
        onDiskOverflow: () => {
          getListener()?.addNotice?.(
            "The job's files exceeded twice limits.disk, or nearly filled the host's disk, so the job was killed.",
          );
          void job.kill();
        },
      }),
    );
    void job.terminated.then(async () => {
      this.jobs.delete(job);
      this.releaseJob(job);
      await job.drainOutput();
      job.streams[Symbol.dispose]();
      await history.operation.finishRecording();
      this.operations.delete(job);
    });
    await this.#meter.addJob?.(job);
    return job;
  }

  /** Starts the recording of a file method's changes. */
  recordOperation(origin: EntryOrigin): RecordedOperation {
    return new RecordedOperation(this.#history, this.plan, { origin, isStaged: this.#upperDirectory !== undefined });
  }

  /** Enforces `limits` on `job` until `releaseJob` is called or the job terminates. */
  superviseJob(job: Job, limits: JobLimits, listener?: SandboxEventListener): void {
    if (job.isTerminated) return;
    this.#meter.setMemoryLimits?.(job, limits.memory, this.memoryLimit);
    this.jobLimits.set(job, limits);
    this.#storeLease?.trackJob(job);
    this.#homeLease?.trackJob(job);
    if (listener) this.listeners.listenersByJob.set(job, listener);
    this.#gateway?.resetReportedDenials();
    this.#scratchMeter?.watch(job);
    this.#watchdog.watchSandbox(this);
  }

  releaseJob(job: Job): void {
    this.jobLimits.delete(job);
    this.listeners.listenersByJob.delete(job);
    if (this.jobLimits.size === 0) this.#watchdog.unwatchSandbox(this);
  }

  async measureUsage(exactThresholdBytes: number): Promise<Measurement> {
    if (!this.launcher.isOpen) return { jobs: new Map(), sharedBytes: 0, scratchBytes: 0 };
    return this.#meter.measureUsage([...this.jobLimits.keys()], exactThresholdBytes);
  }

  /** Creates a meter that enforces `limits.disk` on `quota`. `subject` names the files in the overflow notice. */
  createDiskMeter(subject: string, quota: Required<Quota>): DiskMeter {
    const notice = `${subject} exceeded twice limits.disk, so the sandbox's jobs were killed.`;
    const onOverflow = (): void => this.listeners.broadcastNotice(notice);
    return new DiskMeter({ ...quota, limitBytes: this.spec.options.limits.disk, jobs: this.jobLimits, onOverflow });
  }

  /** Call before each command of a persistent sandbox. Throws a refusal if a host change has invalidated a rule. */
  assertEnforceable(): Promise<void> {
    const { cachedPlan, backend } = this.spec;
    return this.mountMutex.withLock(async () => {
      if (backend.assertEnforceable) await backend.assertEnforceable(cachedPlan.plan);
      if (this.instance.assertEnforceable) await this.instance.assertEnforceable();
      await this.#scratchMeter?.refresh();
    });
  }

  #createCacheImporter(getListener: () => SandboxEventListener | undefined): CacheImporter | undefined {
    const [store, layout] = [this.#storeLease?.store, this.paths.store];
    if (!store || !layout) return undefined;
    const notice = "A file of the host's caches was not copied: the copies exceed limits.disk, or the disk is full.";
    return new CacheImporter({
      ...{ store, layout, rules: this.spec.cachedPlan.inspector.rules, hostUser: this.instance.hostUser },
      maxBytes: this.spec.options.limits.disk,
      onDiskFull: () => getListener()?.addNotice?.(notice),
    });
  }

  async close(): Promise<void> {
    this.#gateway?.close();
    await this.launcher.close();
    await this.#cleanupPromise;
  }
}
