/** Loads the files of sandbox-profiles. Parsing their YAML would delay the daemon's start, so the build does it. */
import { globSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { INSTALL_DIRECTORY, PROFILE_DIRECTORY } from '../common/installation.ts';
import { ignoreError } from '../common/protocol/refusal.ts';
import { type ParsedDocument, parseDocumentFile } from './document.ts';

interface CompiledDocument {
  readonly text: string;
  readonly content: unknown;
  /** The `file:line` of each value, by its key path in JSON. */
  readonly origins: Readonly<Record<string, string>>;
}

const COMPILED_FILE = join(INSTALL_DIRECTORY, 'dist/profiles.json');
const compiledDocuments = ignoreError(
  () => JSON.parse(readFileSync(COMPILED_FILE, 'utf8')) as Record<string, CompiledDocument>,
);

const readProfile = (file: string): string => readFileSync(join(PROFILE_DIRECTORY, file), 'utf8');

function* listKeyPaths(value: unknown, path: readonly PropertyKey[] = []): Generator<readonly PropertyKey[]> {
  yield path;
  if (typeof value !== 'object' || value === null) return;
  for (const [key, child] of Array.isArray(value) ? value.entries() : Object.entries(value))
    yield* listKeyPaths(child, [...path, key]);
}

export function compileBuiltInDocuments(): void {
  const entries = globSync(['*.yaml', 'baselines/*.yaml'], { cwd: PROFILE_DIRECTORY }).map((file) => {
    const text = readProfile(file);
    const { value: content, getOrigin } = parseDocumentFile(z.unknown(), file, text);
    // Only a policy's rules have origins.
    const paths = file.includes('/') ? [] : [...listKeyPaths(content)];
    const origins = Object.fromEntries(paths.map((path) => [JSON.stringify(path), getOrigin(path)]));
    return [file, { text, content, origins }] as const;
  });
  writeFileSync(COMPILED_FILE, JSON.stringify(Object.fromEntries(entries)));
}

/** `file` is relative to sandbox-profiles. A file that has been edited since the build is parsed again. */
export function loadBuiltInDocument<T>(schema: z.ZodType<T>, file: string): ParsedDocument<T> {
  const text = readProfile(file);
  const document = compiledDocuments?.[file];
  const result = document?.text === text ? schema.safeParse(document.content, { jitless: true }) : undefined;
  if (!document || !result?.success) return parseDocumentFile(schema, file, text);
  return { value: result.data, getOrigin: (path) => document.origins[JSON.stringify(path)] ?? file };
}
