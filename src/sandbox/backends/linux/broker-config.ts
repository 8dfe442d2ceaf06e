/** Pure: encodes the configuration of a job's broker (docs/launcher.md, "Setup"). */
import { BASELINE } from '../../../policy/baselines.ts';
import { isWritable, type Plan } from '../../../policy/plan.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import { createTrigger } from '../../../workspace/rules/triggers.ts';
import { encodeFields, prefixWithCount, type Field } from '../../launcher/frames.ts';
import type { StoreLayout } from '../../stores/layout.ts';
import { MIN_ABI, EMPTY_RULESET, type Ruleset, encodeRuleset } from './rulesets.ts';
import { type Filters, getFileRuleLevel, type KernelFeatures } from './seccomp-filters.ts';

/** The free space on the host's disk below which a job may not grow its files. */
const DISK_RESERVE_BYTES = 256 * 2 ** 20;
const ROOT_FLAGS = { writable: 1, guarded: 2, refusesWrites: 4, system: 8, store: 16, hostCache: 32, scratchHome: 64 };

/** The settings with which the broker emulates namespaces under the landlock backend. */
export interface NamespaceEmulation {
  readonly address: number;
  /** Maps the port that a job connects to onto the gateway's listening port. */
  readonly gatewayPorts: ReadonlyMap<number, number>;
}

export interface BrokerConfig {
  /** Its scratch directories are the paths that the kernel resolves, never the `path` of a redirect. */
  readonly plan: Plan;
  readonly home: string;
  readonly store?: StoreLayout | undefined;
  /** Like a store, a session's home directory is on the host's disk, so the broker measures its growth. */
  readonly sessionHomePath?: string | undefined;
  readonly rules: FileRules;
  readonly features: KernelFeatures;
  readonly filters: Filters;
  readonly diskLimit: number;
  /** If the sandbox shares the host's root, the paths that a job may open besides grants and scratch directories. */
  readonly readablePaths?: readonly string[];
  readonly emulation?: NamespaceEmulation | undefined;
  readonly jobRuleset?: Ruleset;
}

/** The directories in which a job may open files, each with its flags. The innermost one applies. */
function getRoots(config: BrokerConfig): Map<string, number> {
  const { plan, rules, readablePaths, features, store, home, sessionHomePath } = config;
  // With a private root directory, the mount flags enforce the grants.
  const roots = new Map(readablePaths ? [] : [['/', ROOT_FLAGS.writable]]);
  // Landlock cannot make an exception inside a write grant, such as for the guests in the state directory.
  for (const path of readablePaths ?? []) roots.set(path, isWritable(plan, path) ? ROOT_FLAGS.refusesWrites : 0);
  for (const path of readablePaths ? plan.scratch : []) roots.set(path, ROOT_FLAGS.writable);
  // A job with no grant or store is expected to leave nothing.
  if (plan.scratch.includes(home) && (store ?? rules.guardedRoots.length > 0))
    roots.set(home, ROOT_FLAGS.writable | ROOT_FLAGS.scratchHome);
  if (readablePaths && features.hasNamespaces) roots.set('/dev/pts', ROOT_FLAGS.writable);
  for (const { path, access, source } of plan.grants) {
    const isGuarded = rules.isGuarded(path);
    const isSystem = !isGuarded && (source === 'system' || source === 'toolchain') && !isWritable(plan, path);
    const writableFlag = access === 'write' || !readablePaths ? ROOT_FLAGS.writable : 0;
    if (isGuarded) roots.set(path, writableFlag | ROOT_FLAGS.guarded);
    else if (isSystem || readablePaths) roots.set(path, writableFlag | (isSystem ? ROOT_FLAGS.system : 0));
  }
  const storeFlags = ROOT_FLAGS.writable | ROOT_FLAGS.store;
  if (store) roots.set(store.path, storeFlags);
  if (sessionHomePath) roots.set(sessionHomePath, storeFlags);
  for (const { realPath, path, hostCache } of store?.directories ?? [])
    if (hostCache || realPath === path) roots.set(realPath, storeFlags | (hostCache ? ROOT_FLAGS.hostCache : 0));
  return roots;
}

/** Returns the fields of a supervisor's setup that follow its checks. */
export function createBrokerSetup(config: BrokerConfig): (explain: boolean) => Field[] {
  const { plan, rules, features, filters, diskLimit, emulation } = config;
  const rulesetFields = encodeFields(encodeRuleset(config.jobRuleset ?? EMPTY_RULESET));
  const { minBytes, maxBytes, markers, dotenvMarkers, listedNames } = BASELINE.credentials.content;
  const roots = getRoots(config);
  const isGuarded = rules.guardedRoots.length > 0;
  const interceptsFiles = isGuarded || config.store !== undefined || config.sessionHomePath !== undefined;
  const indexNames = config.store?.directories.flatMap(({ hostCache }) => hostCache?.indexes ?? []) ?? [];
  const zoneFields = encodeFields([
    ...[diskLimit, DISK_RESERVE_BYTES, roots.size, ...[...roots].flat()],
    ...prefixWithCount(isGuarded ? rules.hiddenNames : []),
    ...prefixWithCount(plan.policy.hideCredentials ? listedNames.map((glob) => createTrigger(glob, 'any')) : []),
    ...prefixWithCount([...new Set(indexNames)].map((glob) => createTrigger(glob, 'any'))),
    ...[minBytes, maxBytes, ...prefixWithCount(plan.policy.hideCredentials ? [...markers, ...dotenvMarkers] : [])],
    ...prefixWithCount(BASELINE.credentials.copySuffixes),
  ]);
  const grantedSockets = plan.grants.filter(({ source }) => source === 'socket').map(({ path }) => path);
  // An empty list would disable the check.
  const socketRoots =
    features.abi >= MIN_ABI.unixSockets
      ? []
      : [...grantedSockets, ...plan.scratch, ...(plan.scratch.length + grantedSockets.length > 0 ? [] : ['/dev/null'])];
  return (explain) => [
    ...[features.sharesHostRoot, features.sharesHostRoot || interceptsFiles || explain],
    ...[explain, !features.hasNamespaces, zoneFields],
    // Read on each call, since the gateway adds its ports after the sandbox is created.
    ...[
      emulation?.address ?? 0,
      ...prefixWithCount([...(emulation?.gatewayPorts ?? [])].flat()),
      ...prefixWithCount(socketRoots),
    ],
    rulesetFields,
    ...filters.getJobFilters(getFileRuleLevel(plan, interceptsFiles || explain)),
  ];
}
