import { readdirSync } from 'node:fs';
import { basename, dirname, extname, join, resolve } from 'node:path';
import { PROFILE_DIRECTORY } from '../common/installation.ts';
import { isMac } from '../common/platform.ts';
import { PrivateRefusal, Refusal } from '../common/protocol/refusal.ts';
import { quoteText, formatKeyPath, formatSuggestion, validateInput } from '../common/protocol/validation.ts';
import type { FsDependencyTracker } from '../os/fs-dependency-tracker.ts';
import { loadBuiltInDocument } from './built-in-documents.ts';
import { MAX_DOCUMENT_BYTES, type ParsedDocument, parseDocumentFile } from './document.ts';
import { extendPolicy, type Policy, type Rule } from './policy.ts';
import { type PolicyDocument, policySchema } from './schema.ts';

/** A policy name, an absolute file path, or an inline policy. */
export type PolicySource = string | Record<string, unknown>;

const MAX_EXTENDS_DEPTH = 32;
/** Each pattern is matched against every accessed path, and each grant is compared with every other grant. */
const MAX_RULES = 1000;
const POLICY_EXTENSIONS = ['.yaml', '.yml', '.json'];
const getPolicyName = (file: string): string => basename(file, extname(file));
const isFileReference = (reference: string): boolean =>
  reference.includes('/') || POLICY_EXTENSIONS.includes(extname(reference));

type BuiltInPolicy = Omit<LoadedPolicy, 'files'>;

function loadBuiltInPolicies(): Map<string, BuiltInPolicy> {
  const policies = new Map<string, BuiltInPolicy>();
  const loadBuiltInPolicy = (name: string): BuiltInPolicy => {
    const document = loadBuiltInDocument(policySchema, `${name}.yaml`);
    const parentName = document.value.extends;
    const parentPolicy =
      parentName === undefined ? undefined : (policies.get(parentName) ?? loadBuiltInPolicy(parentName));
    const policy = extendPolicy(parentPolicy?.policy, document);
    const protect = policy.protect.map((rule) => ({ ...rule, quarantinesWrites: true }));
    // Seatbelt matches files by name only. A user's policy that sets hideCredentials is refused on macOS.
    const hideCredentials = policy.hideCredentials && !isMac;
    return {
      policy: { ...policy, protect, hideCredentials },
      extendsChain: [name, ...(parentPolicy?.extendsChain ?? [])],
    };
  };
  for (const file of readdirSync(PROFILE_DIRECTORY).filter((name) => name.endsWith('.yaml'))) {
    policies.set(basename(file, '.yaml'), loadBuiltInPolicy(basename(file, '.yaml')));
  }
  return policies;
}

const BUILT_IN_ENTRIES = loadBuiltInPolicies();
export const BUILT_IN_POLICIES: ReadonlyMap<string, Policy> = new Map(
  [...BUILT_IN_ENTRIES].map(([name, { policy }]) => [name, policy]),
);

const AGENT_POLICY_DIRECTORY = join(PROFILE_DIRECTORY, 'agents');
/** The file of each agent CLI's policy, by name. These are loaded on demand, and a user's policy takes precedence. */
export const AGENT_POLICY_FILES: ReadonlyMap<string, string> = new Map(
  readdirSync(AGENT_POLICY_DIRECTORY).map((file) => [
    `agent:${getPolicyName(file)}`,
    join(AGENT_POLICY_DIRECTORY, file),
  ]),
);

interface PolicyLocations {
  /** The directory of the operator's named policies, one per file. */
  readonly policyDirectory: string;
  readonly home: string;
}

export interface LoadedPolicy {
  readonly policy: Policy;
  /** The policy files that were read. They are protected from jobs. */
  readonly files: readonly string[];
  /** The named policies in the `extends` chain, nearest first. Includes named policies referenced by path. */
  readonly extendsChain: readonly string[];
}

function checkRuleCount(rules: readonly Rule[], ruleKind: string): void {
  const excessRule = rules[MAX_RULES];
  if (!excessRule) return;
  const limit = `a policy has at most ${MAX_RULES} ${ruleKind}, including inherited ones`;
  throw new PrivateRefusal('TOO_LARGE', `${excessRule.origin}: ${limit}. List their parent directory instead.`);
}

/** Loads `source` and every policy in its `extends` chain. */
export function loadPolicy(source: PolicySource, paths: PolicyLocations, tracker: FsDependencyTracker): LoadedPolicy {
  const { policyDirectory, home } = paths;
  const files: string[] = [];
  const extendsChain: string[] = [];
  const listPolicyFiles = (): string[] =>
    tracker.listNames(policyDirectory).filter((file) => POLICY_EXTENSIONS.includes(extname(file)));
  const createError = (origin: string, message: string) => new Refusal('INVALID_POLICY', `${origin}: ${message}`);

  const loadParent = (reference: string, origin: string, directory: string | undefined): Policy => {
    if (!isFileReference(reference)) return loadNamedPolicy(reference, origin);
    const file = reference.replace(/^~(?=\/)/, () => home);
    if (directory === undefined && !file.startsWith('/'))
      throw createError(origin, `${quoteText(reference)} must be an absolute path.`);
    return loadFile(resolve(directory ?? '/', file), origin);
  };

  const loadDocument = (document: ParsedDocument<PolicyDocument>, directory?: string): Policy => {
    const parentPolicy = loadParent(document.value.extends ?? 'sealed', document.getOrigin(['extends']), directory);
    const policy = extendPolicy(parentPolicy, document);
    checkRuleCount([...policy.read, ...policy.write, ...policy.sockets], 'grants');
    for (const key of ['hide', 'hideUncommitted', 'protect'] as const) checkRuleCount(policy[key], 'patterns per key');
    return policy;
  };

  const loadFile = (file: string, origin: string): Policy => {
    if (files.length === MAX_EXTENDS_DEPTH)
      throw createError(origin, `the extends chain exceeds the limit of ${MAX_EXTENDS_DEPTH} files.`);
    if (files.includes(file)) throw createError(origin, `a cycle of extends: ${[...files, file].join(' > ')}`);
    files.push(file);
    const { path, stats } = tracker.resolvePath(file);
    for (const policyFile of listPolicyFiles())
      if (tracker.resolvePath(join(policyDirectory, policyFile)).path === path)
        extendsChain.push(getPolicyName(policyFile));
    for (const [name, agentFile] of AGENT_POLICY_FILES) if (agentFile === path) extendsChain.push(name);
    const text = tracker.readText(file);
    if (text !== undefined)
      return loadDocument(parseDocumentFile(policySchema, file, text, ['env', 'set']), dirname(file));
    if (stats && stats.size > MAX_DOCUMENT_BYTES)
      throw new PrivateRefusal('TOO_LARGE', `${file}: the policy file has ${stats.size} bytes, and the limit is 1 MB.`);
    const reason = stats ? 'is not a readable file' : 'does not exist';
    throw createError(origin, `the policy file ${quoteText(file)} ${reason}.`);
  };

  const loadNamedPolicy = (name: string, origin: string): Policy => {
    const policyFiles = listPolicyFiles();
    const [file, otherFile] = policyFiles.filter((candidate) => getPolicyName(candidate) === name);
    const builtInEntry = BUILT_IN_ENTRIES.get(name);
    if (builtInEntry && file)
      throw createError(origin, `${join(policyDirectory, file)} has the name of a built-in policy. Rename it.`);
    if (builtInEntry) {
      extendsChain.push(...builtInEntry.extendsChain);
      return builtInEntry.policy;
    }
    if (otherFile)
      throw createError(origin, `both ${file} and ${otherFile} in ${policyDirectory} are named ${quoteText(name)}.`);
    if (file) return loadFile(join(policyDirectory, file), origin);
    const agentFile = AGENT_POLICY_FILES.get(name);
    if (agentFile) return loadFile(agentFile, origin);
    const validNames = [...BUILT_IN_POLICIES.keys(), ...AGENT_POLICY_FILES.keys(), ...policyFiles.map(getPolicyName)];
    const suggestion = formatSuggestion(name, validNames);
    throw createError(origin, `no policy is named ${quoteText(name)}.${suggestion}`);
  };

  const loadSource = (): Policy => {
    if (typeof source === 'string') return (source.startsWith('/') ? loadFile : loadNamedPolicy)(source, 'policy');
    const value = validateInput(policySchema, source, ({ message }) => createError('policy', message));
    return loadDocument({ value, getOrigin: (path) => `policy.${formatKeyPath(path)}` });
  };
  return { policy: loadSource(), files, extendsChain };
}
