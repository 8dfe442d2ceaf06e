import { z } from 'zod';
import { toCanonicalJson } from '../../common/canonical-json.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { listAllPolicyNames } from '../../daemon/config/settings.ts';
import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { parseDocumentFile } from '../../policy/document.ts';
import { hashPolicy, computeSha256 } from '../../policy/policy.ts';
import { getUserPolicyDirectory, loadUserSettings, loadUserPolicy } from './resolved-policy.ts';

const hashesSchema = z.record(z.string(), z.string());
const lockSchema = z.strictObject({ format: z.literal(1), policies: hashesSchema, tools: hashesSchema });

export type Lock = z.output<typeof lockSchema>;

export const listPolicyNames = (): string[] => listAllPolicyNames(getUserPolicyDirectory());

/** Returns the hash of every named policy and declared tool. */
export async function createLock(): Promise<Lock> {
  const tools = [...(await loadUserSettings()).config.tools].sort(([a], [b]) => (a < b ? -1 : 1));
  return {
    format: 1,
    policies: Object.fromEntries(listPolicyNames().map((name) => [name, hashPolicy(loadUserPolicy(name))])),
    tools: Object.fromEntries(tools.map(([name, tool]) => [name, computeSha256(toCanonicalJson(tool))])),
  };
}

/** Lists the policies and tools that were added, removed or changed since `file` was written. */
export async function findLockDrift(file: string): Promise<string[]> {
  const text = new FsDependencyTracker().readText(file);
  if (text === undefined) throw new Refusal('NOT_FOUND', `cannot read ${file}. Create it with: cordon profile lock`);
  const [savedLock, currentLock] = [parseDocumentFile(lockSchema, file, text).value, await createLock()];
  return (['policies', 'tools'] as const).flatMap((kind) => {
    const savedHashes = new Map(Object.entries(savedLock[kind]));
    const currentHashes = new Map(Object.entries(currentLock[kind]));
    const describeChange = (name: string): string => (currentHashes.has(name) ? 'has changed' : 'was removed');
    return [...new Set([...savedHashes.keys(), ...currentHashes.keys()])]
      .filter((name) => savedHashes.get(name) !== currentHashes.get(name))
      .map((name) => `${kind}.${name} ${savedHashes.has(name) ? describeChange(name) : 'is new'}`);
  });
}
