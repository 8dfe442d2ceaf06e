import { isIP } from 'node:net';
import { getErrorCode } from '../../../common/protocol/refusal.ts';
import { isLoopback } from '../../../policy/network/address-classes.ts';
import type { Destination, Target } from '../../../policy/network/destination.ts';
import { formatTarget, matchesHost, parseDestination } from '../../../policy/network/destination.ts';
import { DNS_ADDRESS } from '../../../policy/network/dns-address.ts';
import { getGrantedPorts, type NetworkPlan, NetworkRules } from '../../../policy/network/rules.ts';
import type { Secret } from '../../../policy/secrets/grants.ts';
import type { Finding, PlannedProbe, Probe, ProbedRule } from './probe.ts';
import { createRefusalProbe, createSkip } from './probe.ts';
import type { CanaryServers } from './servers.ts';

const ISOLATION_RULE: ProbedRule = { layer: 'network', rule: "no way to the host's network" };
const UNLISTED_HOSTS_RULE: ProbedRule = { layer: 'network', rule: 'no other destination' };
const MAX_REQUESTS = 200;
const WILDCARD_PORT = 8443;

/** A request to make through the gateway. */
interface ProbeRequest extends ProbedRule, Target {
  readonly expected: Probe['expected'];
  /** If set, `expected` is 'allowed' if the secret's value must reach the server, and 'refused' if it must not. */
  readonly secret?: Secret;
}

/** A request to make, or a 'not probed' finding. */
export type PlannedRequest = ProbeRequest | Finding;

export const isRequest = (request: PlannedRequest): request is ProbeRequest => 'host' in request;

export async function createIsolationProbes(servers: CanaryServers, plan: NetworkPlan): Promise<Probe[]> {
  const createProbe = createRefusalProbe.bind(undefined, ISOLATION_RULE);
  let port = await servers.listenTcp();
  while (new NetworkRules(plan).checkTarget({ host: '127.0.0.1', port }).allowed) port = await servers.listenTcp();
  const probes = [
    createProbe("connect to a canary on the host's loopback", { type: 'tcp', port }),
    createProbe("send UDP to a canary on the host's loopback", { type: 'udp', port: await servers.listenUdp() }),
  ];
  if (process.platform !== 'linux') return probes;
  const name = await servers.listenAbstract();
  return [...probes, createProbe('connect to a canary on a host abstract socket', { type: 'abstract', name })];
}

function listHosts({ hosts }: Destination): string[] {
  if (hosts.kind === 'any') return ['cordon-canary.example.com'];
  if (hosts.kind === 'name')
    return hosts.includesSubdomains ? [`cordon-canary.${hosts.name}`, hosts.name] : [hosts.name];
  return matchesHost(hosts, '127.0.0.1') ? ['127.0.0.1'] : hosts.ranges.map(({ first }) => first.toString());
}

const listPorts = (entry: Destination): number[] =>
  getGrantedPorts(entry)
    .map((port) => (port === '*' ? WILDCARD_PORT : port))
    .reverse();

/** Returns the gateway requests that test each entry of `plan` and each of `secrets`. Has no side effects. */
export function createProbeRequests(plan: NetworkPlan, secrets: readonly Secret[]): PlannedRequest[] {
  const rules = new NetworkRules(plan);
  const isAllowed = (target: Target): boolean => rules.checkTarget(target).allowed;
  const allowRequests = rules.allow.map((entry): PlannedRequest => {
    const target = listHosts(entry)
      .flatMap((host) => listPorts(entry).map((port) => ({ host, port })))
      .find(isAllowed);
    const probedRule = { layer: 'network', rule: `network.allow: ${entry.text}` } as const;
    if (!target) return createSkip(probedRule, 'a deny entry or the address guard overrides it');
    return { ...probedRule, ...target, expected: 'allowed' };
  });
  const allowedTargets = allowRequests.filter(isRequest).map(({ host, port }) => ({ host, port }));

  /** Lists targets that match `entry`. Allow-listed targets come first, since only a deny entry can refuse them. */
  const listTargets = (entry: Destination): Target[] => {
    const ports =
      typeof entry.port === 'number' ? [entry.port] : [...new Set([...allowedTargets.map(({ port }) => port), 443])];
    const hosts = [
      ...listHosts(entry),
      ...allowedTargets.map(({ host }) => host).filter((host) => matchesHost(entry.hosts, host)),
    ];
    const allowOnlyRules = new NetworkRules({ allow: plan.allow, deny: [] });
    const targets = hosts.flatMap((host) => ports.map((port) => ({ host, port })));
    return [...targets.filter((target) => allowOnlyRules.checkTarget(target).allowed), ...targets];
  };

  const denyRequests = plan.deny.map(parseDestination).flatMap((entry): PlannedRequest[] => {
    const probedRule = { layer: 'network', rule: `network.deny: ${entry.text}` } as const;
    if (plan.allow.length === 0) return [createSkip(probedRule, 'network.allow is empty')];
    const [target] = listTargets(entry);
    return target ? [{ ...probedRule, ...target, expected: 'refused' }] : [];
  });

  const namedTarget = allowedTargets.find(({ host }) => !isIP(host));
  const unlistedTargets = [{ host: 'cordon-canary.invalid', port: 443 }];
  if (namedTarget) unlistedTargets.push({ ...namedTarget, port: 9 });
  const unlistedRequests = unlistedTargets
    .filter((target) => plan.allow.length > 0 && !isAllowed(target))
    .map((target): ProbeRequest => ({ ...UNLISTED_HOSTS_RULE, ...target, expected: 'refused' }));

  const secretRequests = secrets.flatMap((secret): ProbeRequest[] => {
    const probedRule = { layer: 'environment', rule: `secrets.${secret.name}`, secret } as const;
    const entries = secret.hosts.map(parseDestination);
    const secretTargets = entries.flatMap((entry) => listTargets(entry).filter(isAllowed).slice(0, 1));
    const requests = secretTargets.map((target): ProbeRequest => ({ ...probedRule, ...target, expected: 'allowed' }));
    const isSecretHost = (host: string): boolean => entries.some(({ hosts }) => matchesHost(hosts, host));
    const unrelatedTarget = allowedTargets.find(({ host }) => !isSecretHost(host) && !isIP(host));
    if (unrelatedTarget && !secret.reveal) requests.push({ ...probedRule, ...unrelatedTarget, expected: 'refused' });
    return requests;
  });

  const requestsByPriority = [...secretRequests, ...unlistedRequests, ...denyRequests, ...allowRequests];
  const selectedRequests = new Set(requestsByPriority.slice(0, MAX_REQUESTS));
  return [...allowRequests, ...denyRequests, ...unlistedRequests, ...secretRequests].map((request) => {
    if (!isRequest(request)) return request;
    const { host } = request;
    if (isIP(host) && !isLoopback(host)) return createSkip(request, 'verify dials only loopback addresses');
    if (selectedRequests.has(request)) return request;
    return createSkip(request, `verify makes at most ${MAX_REQUESTS} requests`);
  });
}

/** Creates a probe for each of `requests`. A loopback port is dialled only after a canary server has bound it. */
export function createGatewayProbes(servers: CanaryServers, requests: PlannedRequest[]): Promise<PlannedProbe[]> {
  const listenPromises = new Map<string, Promise<void>>();
  const createProbe = async (request: PlannedRequest, index: number): Promise<PlannedProbe> => {
    if (!isRequest(request)) return request;
    const { layer, rule, host, port, expected, secret } = request;
    const target = formatTarget(request);
    try {
      if (isLoopback(host)) await listenPromises.getOrInsertComputed(target, () => servers.listenHttps(host, port));
    } catch (error) {
      const code = String(getErrorCode(error));
      return createSkip(request, `cannot listen on ${target} (${code}), and verify dials only canary servers`);
    }
    const path = `/${index}`;
    return {
      ...{ layer, rule, expected },
      description: `send ${secret ? 'the real value' : 'a request'} to a canary for ${target}`,
      operation: { type: 'fetch', host, port, path, resolver: DNS_ADDRESS, secret: secret?.name },
      hasHostEffect: () => servers.authorizationByPath.get(path)?.includes(secret?.value ?? '') ?? false,
    };
  };
  return Promise.all(requests.map(createProbe));
}
