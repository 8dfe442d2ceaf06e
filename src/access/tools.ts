import { resolve } from 'node:path';
import type { ErrorObject, ValidateFunction } from 'ajv';
import { z } from 'zod';
import type { ToolInfo } from '../common/protocol/access.ts';
import { getErrorMessage, Refusal } from '../common/protocol/refusal.ts';
import type { RuntimeName } from '../common/protocol/results.ts';
import { quoteText } from '../common/protocol/validation.ts';
import type { Json } from '../common/protocol/wire.ts';
import { fillTemplate } from './argv-template.ts';
import { canUseResource, type Principal } from './authorize.ts';
import { computeFingerprint } from './fingerprint.ts';
import { checkOperations } from './operation-arguments.ts';
import type { AdmissionConfig, ToolConfig } from './schema.ts';

const MAX_ARGUMENT_BYTES = 2 ** 20;

export interface Tool extends ToolConfig {
  readonly name: string;
  readonly validateArguments: ValidateFunction;
}

export type ToolCommand = { argv: string[] } | { code: string; runtime: RuntimeName; input: Json };

export interface PathRules {
  /** The job's working directory, against which relative paths are resolved. */
  readonly cwd: string;
  /** Whether the tool's policy allows `access`. `path` is absolute and has no `..`; its symlinks are unresolved. */
  isAllowed(path: string, access: 'read' | 'write'): boolean | Promise<boolean>;
}

const FORMAT_SCHEMAS = {
  date: z.iso.date(),
  'date-time': z.iso.datetime({ offset: true }),
  email: z.email(),
  hostname: z.hostname(),
  uri: z.url(),
  uuid: z.guid(),
};

async function compileTools(toolConfigs: AdmissionConfig['tools']): Promise<Tool[]> {
  // Imported lazily, so that a daemon with no declared tools does not load ajv.
  const { Ajv2020 } = (await import('ajv/dist/2020.js')).default;
  const ajv = new Ajv2020({ useDefaults: true, ownProperties: true, strictTypes: false, strictTuples: false });
  for (const [name, schema] of Object.entries(FORMAT_SCHEMAS))
    ajv.addFormat(name, (text) => schema.safeParse(text).success);
  return [...toolConfigs].map(([name, tool]) => {
    try {
      if ('$async' in tool.arguments) throw new Error('"$async" is not JSON Schema');
      return { ...tool, name, validateArguments: ajv.compile(tool.arguments) };
    } catch (error) {
      throw new Refusal('INVALID_POLICY', `tools.${name}.arguments: ${getErrorMessage(error)}`);
    }
  });
}

/** The declared tools of one configuration. */
export class ToolManifest {
  /** The fingerprint of every field of every tool. */
  readonly hash: string;
  readonly #tools: ReadonlyMap<string, Tool>;

  /** Throws INVALID_POLICY if an `arguments` schema is invalid, or has a keyword that ajv would ignore. */
  static async load(toolConfigs: AdmissionConfig['tools']): Promise<ToolManifest> {
    const tools = toolConfigs.size > 0 ? await compileTools(toolConfigs) : [];
    return new ToolManifest(tools, computeFingerprint(Object.fromEntries(toolConfigs)));
  }

  private constructor(tools: Tool[], hash: string) {
    this.hash = hash;
    this.#tools = new Map(tools.map((tool) => [tool.name, tool]));
  }

  list(principal: Principal): ToolInfo[] {
    return [...this.#tools.values()]
      .filter((tool) => canUseResource(principal, 'tools', tool.name))
      .map(({ name, description, arguments: schema, sideEffects, cost, operations }) => {
        return { name, description, arguments: schema, sideEffects, cost, operations };
      });
  }

  /** A forbidden tool and a nonexistent tool produce the same error. */
  find(principal: Principal, name: string): Tool {
    const tool = this.#tools.get(name);
    if (tool && canUseResource(principal, 'tools', name)) return tool;
    throw new Refusal('NOT_FOUND', `Unknown tool ${quoteText(name)}. See tools.list.`);
  }
}

function formatValidationError({ instancePath, message = 'is not valid', params }: ErrorObject): string {
  const detail: unknown = params.additionalProperty ?? params.allowedValues;
  const subject = instancePath ? JSON.stringify(instancePath.slice(1, 200)) : 'the arguments';
  return `${subject} ${message}${detail === undefined ? '' : `: ${JSON.stringify(detail).slice(0, 500)}`}`;
}

async function checkPath(name: string, value: Json, access: 'read' | 'write', rules: PathRules): Promise<string> {
  if (typeof value !== 'string' || value === '' || value.length > 4096 || value.includes('\0')) {
    const message = `The argument "${name}" must be a path of 1 to 4096 characters, without NUL.`;
    throw new Refusal('INVALID_REQUEST', message, { argument: name });
  }
  const path = resolve(rules.cwd, value);
  if (await rules.isAllowed(path, access)) return path;
  const message = `The argument "${name}" resolves to ${JSON.stringify(path)}, which the tool's policy may not ${access}.`;
  throw new Refusal('FORBIDDEN', message, { argument: name });
}

/** Validates `input` and returns the command, with each path argument in the absolute form that was checked. */
export async function prepareCall(tool: Tool, input: Json | undefined, rules: PathRules): Promise<ToolCommand> {
  const json = JSON.stringify(input ?? {});
  const byteCount = Buffer.byteLength(json);
  if (byteCount > MAX_ARGUMENT_BYTES)
    throw new Refusal('TOO_LARGE', `The arguments of "${tool.name}" have ${byteCount} bytes; the limit is 1MB.`);
  // Copies `input`, because validation inserts default values.
  const args = JSON.parse(json) as Record<string, Json>;
  if (!tool.validateArguments(args)) {
    const reasons = (tool.validateArguments.errors ?? []).slice(0, 5).map(formatValidationError).join('; ');
    throw new Refusal('INVALID_REQUEST', `Invalid arguments for "${tool.name}": ${reasons}.`);
  }
  checkOperations(tool.name, tool.operations, args);
  for (const [name, access] of Object.entries(tool.paths)) {
    const value = args[name] ?? null;
    if (value === null) continue;
    const paths: string[] = [];
    for (const item of Array.isArray(value) ? value : [value]) paths.push(await checkPath(name, item, access, rules));
    args[name] = Array.isArray(value) ? paths : (paths[0] ?? null);
  }
  if (tool.argv) return { argv: fillTemplate(tool.argv, args, tool.optionLike) };
  return { code: tool.code ?? '', runtime: tool.runtime ?? 'isolate', input: args };
}
