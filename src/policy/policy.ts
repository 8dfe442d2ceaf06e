import { hash } from 'node:crypto';
import { toCanonicalJson } from '../common/canonical-json.ts';
import type { Limits } from '../common/protocol/quantities.ts';
import type { ParsedDocument } from './document.ts';
import { DEFAULT_NETWORK_LIMITS, type NetworkPlan } from './network/rules.ts';
import type { PolicyDocument } from './schema.ts';
import type { SecretGrants } from './secrets/schema.ts';

/** One entry of a policy's list, with its source location. */
export interface Rule {
  /** The policy key, such as `filesystem.hide`. */
  readonly key: string;
  readonly value: string;
  /** The source location, as `file:line`. */
  readonly origin: string;
  /** True for a built-in `protect` entry, which quarantines a write. Other `protect` entries deny the write. */
  readonly quarantinesWrites?: boolean;
}

export const formatRule = ({ key, value }: Pick<Rule, 'key' | 'value'>): string => `${key}: ${value}`;

/** A policy merged with every policy in its `extends` chain. It does not depend on the host. */
export interface Policy {
  readonly read: readonly Rule[];
  readonly write: readonly Rule[];
  readonly sockets: readonly Rule[];
  readonly persist: readonly Rule[];
  /** In source order: the last matching pattern applies. */
  readonly hide: readonly Rule[];
  readonly hideUncommitted: readonly Rule[];
  readonly protect: readonly Rule[];
  readonly hideCredentials: boolean;
  readonly protectGit: boolean;
  readonly toolchains: boolean;
  readonly network: NetworkPlan;
  readonly registries: boolean;
  readonly expose: readonly (number | '*')[];
  readonly pass: readonly string[];
  readonly set: Readonly<Record<string, string>>;
  readonly secrets: SecretGrants;
  readonly node: readonly string[];
  readonly limits: Limits & { readonly sessionTime: number };
}

const mergeUniqueValues = <T extends string | number>(...lists: (readonly T[] | undefined)[]): T[] =>
  [...new Set(lists.flatMap((list) => list ?? []))].sort();

/** Merges `document` into `parent`: lists are appended and other values override. Only `sealed` has no parent. */
export function extendPolicy(parent: Policy | undefined, parsedDocument: ParsedDocument<PolicyDocument>): Policy {
  const { value: document, getOrigin } = parsedDocument;
  const { filesystem, network, env, limits } = document;
  const createRules = (section: string, name: string, values: readonly string[] = []): Rule[] =>
    values.map((value, index) => ({ key: `${section}.${name}`, value, origin: getOrigin([section, name, index]) }));
  const hide = createRules('filesystem', 'hide', filesystem?.hide);
  // `wallTime` also sets `sessionTime`. Otherwise a job could raise its limit by requesting a terminal.
  const sessionLimit = limits?.wallTime ? { sessionTime: limits.wallTime } : {};

  return {
    read: [...(parent?.read ?? []), ...createRules('filesystem', 'read', filesystem?.read)],
    write: [...(parent?.write ?? []), ...createRules('filesystem', 'write', filesystem?.write)],
    sockets: [...(parent?.sockets ?? []), ...createRules('network', 'sockets', network?.sockets)],
    persist: [...(parent?.persist ?? []), ...createRules('filesystem', 'persist', filesystem?.persist)],
    hide: [...(parent?.hide ?? []), ...hide],
    hideUncommitted: [
      ...(parent?.hideUncommitted ?? []),
      ...createRules('filesystem', 'hideUncommitted', filesystem?.hideUncommitted),
      ...hide.filter(({ value }) => value.startsWith('!')),
    ],
    protect: [...(parent?.protect ?? []), ...createRules('filesystem', 'protect', filesystem?.protect)],
    hideCredentials: filesystem?.hideCredentials ?? parent?.hideCredentials ?? false,
    protectGit: filesystem?.protectGit ?? parent?.protectGit ?? false,
    toolchains: filesystem?.toolchains ?? parent?.toolchains ?? false,
    network: {
      allow: mergeUniqueValues(parent?.network.allow, network?.allow),
      deny: mergeUniqueValues(parent?.network.deny, network?.deny),
      limits: { ...DEFAULT_NETWORK_LIMITS, ...parent?.network.limits, ...network?.limits },
    },
    registries: network?.registries ?? parent?.registries ?? false,
    expose: mergeUniqueValues(parent?.expose, network?.expose),
    pass: mergeUniqueValues(parent?.pass, env?.pass),
    set: { ...parent?.set, ...env?.set },
    secrets: { ...parent?.secrets, ...document.secrets },
    node: mergeUniqueValues(parent?.node, document.node?.allow),
    limits: { ...parent?.limits, ...sessionLimit, ...limits } as Policy['limits'],
  };
}

export const computeSha256 = (content: string | Buffer): string => hash('sha256', content);

/** Returns a hash that does not depend on format, units, file names, or the order of grants. */
export function hashPolicy(policy: Policy): string {
  const normalizeGrants = (rules: readonly Rule[]): string[] =>
    mergeUniqueValues(rules.map(({ value }) => value.replace(/(?<=.)\/+$/, '')));
  const normalizePatterns = (rules: readonly Rule[]): string[] => [
    ...new Set(rules.map(({ value }) => value).reverse()),
  ];
  return computeSha256(
    toCanonicalJson({
      ...policy,
      read: normalizeGrants(policy.read),
      write: normalizeGrants(policy.write),
      sockets: normalizeGrants(policy.sockets),
      hide: normalizePatterns(policy.hide),
      hideUncommitted: normalizePatterns(policy.hideUncommitted),
      protect: normalizePatterns(policy.protect),
      // Omitted when unused, so that the hash in a lock file stays valid for a policy that does not use them.
      hideCredentials: policy.hideCredentials || undefined,
      persist: policy.persist.length > 0 ? normalizeGrants(policy.persist) : undefined,
    }),
  );
}
