import type { z } from 'zod';
import { type Problem, quoteText, formatSuggestion } from '../common/protocol/validation.ts';
import { getPlaceholderNames, validateTemplate } from './argv-template.ts';
import { OPERATION_ARGUMENTS } from './operation-arguments.ts';
import type { AdmissionConfig, PrincipalConfig, ToolConfig } from './schema.ts';

function findUnknownNames(path: string[], kind: string, names: string[], validNames: string[]): Problem[] {
  const formatMessage = (name: string): string =>
    `unknown ${kind} ${quoteText(name)}.${formatSuggestion(name, validNames) || ' None is declared.'}`;
  return names.filter((name) => !validNames.includes(name)).map((name) => ({ path, message: formatMessage(name) }));
}

function* validatePrincipal(name: string, principal: PrincipalConfig, config: AdmissionConfig): Generator<Problem> {
  const basePath = ['principals', name];
  const { roles, uids } = principal;
  const createIssue = (key: string, message: string): Problem => ({ path: [...basePath, key], message });
  yield* findUnknownNames([...basePath, 'tools'], 'tool', principal.tools, [...config.tools.keys()]);
  yield* findUnknownNames([...basePath, 'tasks'], 'task', principal.tasks, [...config.budgets.keys()]);
  if (uids.length > 0 && roles.some((role) => role !== 'agent')) {
    yield createIssue('uids', 'an owner or approver needs a token. Remove "uids", and run: cordon token create');
  }
  for (const key of ['policies', 'workspaces', 'tools', 'secrets', 'tasks', 'declaredToolsOnly'] as const) {
    const value = principal[key];
    if (value === false || (value !== true && value.length === 0)) continue;
    if (roles.includes('owner')) yield createIssue(key, 'has no effect with the role "owner"');
    else if (!roles.includes('agent')) yield createIssue(key, 'requires the role "agent"');
  }
  if (principal.declaredToolsOnly && principal.policies.length > 0) {
    yield createIssue('policies', 'has no effect with declaredToolsOnly: each tool specifies its policy');
  }
}

function* validateTool(basePath: string[], tool: ToolConfig): Generator<Problem> {
  const declaredNames = Object.keys(tool.arguments.properties);
  const createIssue = (key: string, message: string): Problem => ({ path: [...basePath, key], message });
  if (!tool.argv === (tool.code === undefined)) yield { path: basePath, message: 'specify either "argv" or "code"' };
  if (tool.runtime && tool.argv) yield createIssue('runtime', 'requires "code", and cannot be used with "argv"');
  yield* findUnknownNames([...basePath, 'paths'], 'argument', Object.keys(tool.paths), declaredNames);
  yield* findUnknownNames([...basePath, 'optionLike'], 'argument', tool.optionLike, declaredNames);
  if (tool.operations && !OPERATION_ARGUMENTS.some((name) => declaredNames.includes(name))) {
    yield createIssue('operations', 'the tool has no argument named operation, method or action');
  }
  if (!tool.argv) return;
  const placeholderNames = tool.argv.flat().flatMap(getPlaceholderNames);
  yield* findUnknownNames([...basePath, 'argv'], 'argument', placeholderNames, declaredNames);
  const isAlwaysPresent = (name: string): boolean =>
    tool.arguments.required?.includes(name) === true ||
    'default' in (Object(tool.arguments.properties[name]) as object);
  for (const message of validateTemplate(tool.argv, isAlwaysPresent)) yield createIssue('argv', message);
}

function* findValidationIssues(config: AdmissionConfig): Generator<Problem> {
  const { principals, tools, approvals } = config;
  for (const [name, tool] of tools) yield* validateTool(['tools', name], tool);
  yield* findUnknownNames(['approvals', 'allowTools'], 'tool', approvals.allowTools, [...tools.keys()]);
  if (!principals) return;
  if (principals.size === 0)
    yield { path: ['principals'], message: 'define at least one principal, or remove the section' };
  const principalsByUid = new Map<number, string>();
  for (const [name, principal] of principals) {
    yield* validatePrincipal(name, principal, config);
    for (const uid of principal.uids) {
      const existingName = principalsByUid.get(uid) ?? name;
      if (existingName !== name)
        yield { path: ['principals', name, 'uids'], message: `uid ${uid} is already assigned to "${existingName}"` };
      principalsByUid.set(uid, existingName);
    }
  }
}

/** For `superRefine`, on any schema that includes `admissionShape`. */
export function validateReferences(config: AdmissionConfig, context: z.RefinementCtx): void {
  // zod also calls this after an earlier issue, with sections that are only partly parsed.
  if (context.issues.length > 0) return;
  for (const { path, message } of findValidationIssues(config))
    context.addIssue({ code: 'custom', path: [...path], message });
}

/** Policy names are validated at load, because a misspelled name under `approvals` would disable the approval. */
export function findUnknownPolicies(config: AdmissionConfig, validNames: string[]): Problem[] {
  const { principals = [], tools, approvals } = config;
  const checkNames = (path: string[], names: string[]) => findUnknownNames(path, 'policy', names, validNames);
  return [
    ...[...principals].flatMap(([name, { policies }]) => checkNames(['principals', name, 'policies'], policies)),
    ...[...tools].flatMap(([name, { policy }]) => checkNames(['tools', name, 'policy'], [policy])),
    ...checkNames(['approvals', 'policies'], approvals.policies),
  ];
}

/** Validates the secret names under `approvals`. `validNames` lists the secrets that any policy names. */
export const findUnknownSecrets = ({ approvals }: AdmissionConfig, validNames: string[]): Problem[] =>
  findUnknownNames(['approvals', 'secrets'], 'secret', approvals.secrets, validNames);
