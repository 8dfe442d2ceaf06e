import { hash } from 'node:crypto';
import { PrivateRefusal, Refusal } from '../../common/protocol/refusal.ts';
import { matchesHost, type Destination, parseDestination } from '../network/destination.ts';
import { type NetworkPlan, NetworkRules } from '../network/rules.ts';
import type { SecretGrants } from './schema.ts';

/** Read access to stored secret values by name. The vault implements it. */
export interface SecretStore {
  get(name: string): Promise<string | undefined>;
}

/** A secret that a policy grants, with its value. */
export interface Secret {
  readonly name: string;
  readonly value: string;
  /** Canonical destinations. Empty for a revealed secret. */
  readonly hosts: readonly string[];
  readonly reveal: boolean;
}

/**
 * Returns the placeholder of the secret `name`. It is not confidential: only the gateway of a sandbox with the grant
 * replaces it. It is the same in every job. The digest ensures that no placeholder is a prefix of another.
 */
export const getSecretPlaceholder = (name: string): string =>
  `cordon_placeholder_${name}_${hash('sha256', name).slice(0, 16)}`;

function isReachable(rules: NetworkRules, { hosts, port }: Destination): boolean {
  const addresses = hosts.kind === 'addresses' ? hosts.ranges.map(({ first }) => first.toString()) : [];
  const allowedNames = rules.allow.flatMap((entry) => (entry.hosts.kind === 'name' ? [entry.hosts.name] : []));
  return [
    ...(hosts.kind === 'name' ? [hosts.name] : addresses),
    ...allowedNames.filter((name) => matchesHost(hosts, name)),
  ].some((host) => (typeof port === 'number' ? rules.checkTarget({ host, port }) : rules.checkHost(host)).allowed);
}

/** Throws INVALID_POLICY if a secret names a host that the network rules do not allow. */
export function checkSecretHosts(plan: Pick<NetworkPlan, 'allow' | 'deny'>, grants: SecretGrants): void {
  const rules = new NetworkRules(plan);
  for (const [name, { hosts }] of Object.entries(grants)) {
    const host = hosts.find((text) => !isReachable(rules, parseDestination(text)));
    if (host === undefined) continue;
    const cause = `secrets.${name}.hosts has "${host}", which the policy's network rules do not allow`;
    throw new Refusal('INVALID_POLICY', `${cause}. Add it: network: { allow: ["${host}"] }`);
  }
}

/** Reads the value of each secret from `vault`, or from `env`, the daemon's environment. */
export function resolveSecrets(grants: SecretGrants, vault: SecretStore, env: NodeJS.ProcessEnv): Promise<Secret[]> {
  return Promise.all(
    Object.entries(grants).map(async ([name, { hosts, fromEnv, reveal = false }]) => {
      const value = fromEnv === undefined ? await vault.get(name) : env[fromEnv];
      if (typeof value !== 'string' || value === '') {
        const cause = fromEnv
          ? `the daemon's variable ${fromEnv} is not set. Restart the daemon with it`
          : `it is not in the vault. Store it with: cordon secret set ${name}`;
        throw new PrivateRefusal('NOT_FOUND', `The policy grants the secret ${name}, but ${cause}`);
      }
      if (!reveal && /[^\t -~\u0080-\uffff]/.test(value)) {
        const cause = 'has a line break or another control character, which is invalid in an HTTP header';
        throw new Refusal('INVALID_POLICY', `The value of the secret ${name} ${cause}.`);
      }
      return { name, value, hosts, reveal };
    }),
  );
}
