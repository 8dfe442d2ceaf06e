/** The entry point of `cordon profile verify`, which tests a policy in real sandboxes on this host. */
import { randomUUID } from 'node:crypto';
import { mkdirSync, writeFileSync } from 'node:fs';
import { hostname, machine, release, type } from 'node:os';
import { join } from 'node:path';
import { CANARY_TEXT } from '../../../../guest/prober/operations.ts';
import { getInstalledVersion } from '../../../common/installation.ts';
import { Refusal } from '../../../common/protocol/refusal.ts';
import type { BackendName } from '../../../common/protocol/results.ts';
import { createBackendSelector } from '../../../daemon/backends.ts';
import type { PolicySource } from '../../../policy/load.ts';
import { DEFAULT_NETWORK_LIMITS } from '../../../policy/network/rules.ts';
import type { Plan } from '../../../policy/plan.ts';
import type { PlanHost } from '../../../policy/resolve.ts';
import type { Secret } from '../../../policy/secrets/grants.ts';
import { PrivateDirectories } from '../../../sandbox/backends/hosted/private-directories.ts';
import { Watchdog } from '../../../sandbox/limits/watchdog.ts';
import { Sandbox } from '../../../sandbox/sandbox.ts';
import { History } from '../../../workspace/history/history.ts';
import { PlanCache, CachedPlan } from '../../../workspace/plan-cache.ts';
import { RuleStore } from '../../../workspace/rules/rule-store.ts';
import { loadHost, createPlanRequest } from '../resolved-policy.ts';
import { listWarnings } from '../warnings.ts';
import { probeEnvironment } from './environment.ts';
import { isHidden } from './file-probes.ts';
import { createReplicaProbes, listPolicyDirectories } from './grant-probes.ts';
import { PROBER_LIMITS, VerifyHarness } from './harness.ts';
import { createHostProbes } from './host-probes.ts';
import { probeLimits } from './limits.ts';
import type { PlannedRequest } from './network-probes.ts';
import { createGatewayProbes, createIsolationProbes, createProbeRequests, isRequest } from './network-probes.ts';
import { type Finding, createSkip } from './probe.ts';
import { Replica } from './replica.ts';
import { type VerifyReport, summarizeFindings } from './report.ts';
import { CanaryServers } from './servers.ts';
import { createSystemProbes } from './system-probes.ts';
import { createTempDirectory } from './temp-directory.ts';

export { renderHtml } from './html.ts';

export interface VerifyOptions {
  /** The policy's name in the report. */
  readonly name: string;
  readonly policy: PolicySource;
  readonly workspace: string | undefined;
  readonly backend: BackendName | undefined;
}

const STATE_RULE = "verify's state directory in TMPDIR";
const ADDRESS_GUARD_RULE = { layer: 'network', rule: 'the address guard' } as const;

/** Replaces each secret's value with a canary, so that the vault is never opened. */
function createCanarySecrets({ policy }: Plan): Secret[] {
  const grants = Object.entries(policy.secrets);
  return grants.map(([name, { hosts, reveal = false }]) => ({ name, hosts, reveal, value: `canary-${randomUUID()}` }));
}

const listUnprobedRules = ({ policy, network }: Plan): Finding[] => [
  ...(network.allow.length > 0 ? [createSkip(ADDRESS_GUARD_RULE, 'verify connects to no private address')] : []),
  ...policy.expose.map((port) =>
    createSkip({ layer: 'network', rule: `network.expose: ${port}` }, 'it restricts daemon requests, not jobs'),
  ),
  ...policy.node.map((permission) =>
    createSkip({ layer: 'processes', rule: `node.allow: ${permission}` }, "Node's permission model enforces it"),
  ),
];

interface VerifyContext {
  readonly plan: Plan;
  readonly host: PlanHost;
  /** verify's temporary directory. */
  readonly directory: string;
  readonly servers: CanaryServers;
  readonly store: RuleStore;
  readonly openHarness: (cachedPlan: CachedPlan) => Promise<VerifyHarness>;
}

function findSkipReason({ sandbox }: VerifyHarness, findings: readonly Finding[]): string | undefined {
  if (findings.some(({ layer, status }) => layer === 'network' && status === 'broken'))
    return 'the sandbox is not isolated, so a probe could reach the external network';
  const isGatewayOverridden = sandbox.instance.listenerProvider && !sandbox.env.HTTPS_PROXY;
  return isGatewayOverridden ? 'env.set replaces the address of the gateway' : undefined;
}

/** Probes the sandbox that a job would use. No probe changes a file. */
async function probeHost(context: VerifyContext, requests: PlannedRequest[]): Promise<Finding[]> {
  const { plan, servers, store, openHarness } = context;
  const cachedPlan = new CachedPlan({ ...plan, network: { ...plan.network, limits: DEFAULT_NETWORK_LIMITS } }, store);
  await using harness = await openHarness(cachedPlan);
  const probes = [...createHostProbes(cachedPlan.inspector), ...(await createIsolationProbes(servers, plan.network))];
  const hostFindings = await harness.runProbes(probes);
  const skipReason = findSkipReason(harness, hostFindings);
  const gatewayProbes = skipReason
    ? requests.map((request) => (isRequest(request) ? createSkip(request, skipReason) : request))
    : await createGatewayProbes(servers, requests);
  return [...hostFindings, ...(await harness.runProbes(gatewayProbes))];
}

/** Probes a sandbox over a replica of the host's layout, in which probes can change files. */
async function probeReplica(context: VerifyContext): Promise<Finding[]> {
  const { plan, host, directory, servers, store, openHarness } = context;
  const replica = new Replica(join(directory, 'replica'), plan);
  const cachedPlan = new CachedPlan(await replica.createPlan(host, servers), store);
  const { inspector } = cachedPlan;
  const probes = [...(await createReplicaProbes(replica, inspector, servers)), ...createSystemProbes(cachedPlan.plan)];
  await using harness = await openHarness(cachedPlan).catch((error: unknown) => {
    if (!(error instanceof Refusal)) throw error;
    const message = `Cannot open a sandbox for the canaries in ${directory} (under TMPDIR). ${error.message}`;
    throw new Refusal(error.code, message);
  });
  const resumePath = listPolicyDirectories(cachedPlan.plan)
    .map((path) => join(path, 'resume'))
    .find((path) => !isHidden(inspector, path));
  const findings = await harness.runProbes(probes, resumePath);
  return [...findings, ...(await probeEnvironment(harness)), ...(await probeLimits(harness, plan))];
}

export async function verifyPolicy(options: VerifyOptions): Promise<VerifyReport> {
  const { host: userHost, config } = await loadHost();
  using directory = createTempDirectory();
  using servers = new CanaryServers(directory.path);
  const stateDirectory = join(directory.path, 'state');
  const canaryPath = join(stateDirectory, 'canary');
  mkdirSync(stateDirectory);
  writeFileSync(canaryPath, CANARY_TEXT);
  const reservedStatePath = { path: stateDirectory, effect: 'hide', reason: STATE_RULE } as const;
  const host = { ...userHost, reserved: [...userHost.reserved, reservedStatePath] };
  const store = new RuleStore(stateDirectory);
  const planCache = new PlanCache(host, store);
  const { plan } = planCache.get(createPlanRequest(options.policy, options.workspace));
  const watchdog = new Watchdog(config.ceiling.memory);
  await using history = new History(join(stateDirectory, 'history'), config.history, () => undefined);
  await using directories = new PrivateDirectories(stateDirectory);
  await using backends = createBackendSelector(config, canaryPath, planCache, directories);
  const backend = await backends.selectBackend(options.backend, { plan, isStaged: false });

  const secrets = createCanarySecrets(plan);
  const requests = createProbeRequests(plan.network, secrets);
  const egress = await servers.createEgress(requests.filter(isRequest).map((request) => request.host));
  const openHarness = async (cachedPlan: CachedPlan): Promise<VerifyHarness> => {
    const spec = { cachedPlan, backend, secrets, options: { limits: PROBER_LIMITS, hasGuests: true } };
    return new VerifyHarness(await Sandbox.open(spec, { egress, watchdog, history }, false));
  };
  const context = { plan, host, directory: directory.path, servers, store, openHarness };
  const hostFindings = (await probeHost(context, requests)).filter(({ rule }) => rule !== STATE_RULE);
  const replicaFindings = await probeReplica(context);
  const availability = await backend.probeAvailability(planCache.get(createPlanRequest('sealed', undefined)).plan);
  return {
    ...{ format: 1, time: new Date().toISOString(), policy: options.name, policyHash: plan.hash },
    ...{ workspace: plan.workspace?.path ?? null, backend: backend.name },
    host: {
      ...{ name: hostname(), system: `${type()} ${release()} ${machine()}`, cordon: getInstalledVersion() },
      user: `${plan.account.name} (uid ${plan.account.uid})`,
      backendVersion: availability.available ? availability.version : 'unknown',
    },
    warnings: listWarnings(plan),
    ...summarizeFindings([...replicaFindings, ...hostFindings, ...listUnprobedRules(plan)]),
  };
}
