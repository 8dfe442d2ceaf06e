import { basename, dirname, extname, join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { findUnknownPolicies, findUnknownSecrets } from '../../access/reference-validation.ts';
import { ToolManifest } from '../../access/tools.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText, formatKeyPath } from '../../common/protocol/validation.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { getDaemonAccount } from '../../os/user-account.ts';
import { AGENT_POLICY_FILES, BUILT_IN_POLICIES, loadPolicy } from '../../policy/load.ts';
import { computeSha256 } from '../../policy/policy.ts';
import { type Config, loadConfig } from './schema.ts';

/** A validated and compiled configuration. A request uses one instance from start to end. */
export interface Settings {
  readonly config: Config;
  readonly manifest: ToolManifest;
  /** The SHA-256 of the file's text. */
  readonly hash: string;
  readonly hasFile: boolean;
}

/** These keys are read only at startup, so a reload must not change them. */
const STARTUP_ONLY_KEYS = ['backends', 'idleExit', 'network', 'redact', 'sharedSocket', 'vault'] as const;

export const getPolicyDirectory = (configFile: string): string => join(dirname(configFile), 'policies');

/** Lists the policy names without loading the files, so an invalid file does not affect the others. */
export function listAllPolicyNames(policyDirectory: string): string[] {
  const files = new FsDependencyTracker().listNames(policyDirectory).filter((file) => /\.(?:ya?ml|json)$/.test(file));
  const userNames = files.map((file) => basename(file, extname(file)));
  return [...BUILT_IN_POLICIES.keys(), ...new Set([...AGENT_POLICY_FILES.keys(), ...userNames])].sort();
}

function findUnknownNames(config: Config, policyDirectory: string) {
  const tracker = new FsDependencyTracker();
  const policies = listAllPolicyNames(policyDirectory);
  const listSecretNames = (name: string): string[] =>
    Object.keys(loadPolicy(name, { policyDirectory, home: getDaemonAccount().home }, tracker).policy.secrets);
  const secrets = config.approvals.secrets.length > 0 ? policies.flatMap(listSecretNames) : [];
  return [...findUnknownPolicies(config, policies), ...findUnknownSecrets(config, secrets)];
}

export async function loadSettings(file: string, isRequired: boolean): Promise<Settings> {
  const { value: config, getOrigin, text } = loadConfig(file, isRequired);
  const [validationIssue] = findUnknownNames(config, getPolicyDirectory(file));
  if (validationIssue) {
    const { path, message } = validationIssue;
    throw new Refusal('INVALID_POLICY', `${getOrigin(path)}: ${quoteText(formatKeyPath(path))}: ${message}`);
  }
  const manifest = await ToolManifest.load(config.tools);
  return { config, manifest, hash: computeSha256(text ?? ''), hasFile: text !== undefined };
}

/** Loads `file` for a reload. Throws if it was deleted: empty settings would remove every limit. */
export async function loadNextSettings(file: string, { config, hasFile }: Settings): Promise<Settings> {
  const nextSettings = await loadSettings(file, hasFile);
  const changedKeys = STARTUP_ONLY_KEYS.filter((key) => !isDeepStrictEqual(config[key], nextSettings.config[key]));
  if (changedKeys.length === 0) return nextSettings;
  const keyList = changedKeys.map(quoteText).join(', ');
  throw new Refusal('INVALID_POLICY', `${file}: ${keyList} cannot change in a reload. Revert, or restart the daemon.`);
}
