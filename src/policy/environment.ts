import type { Plan } from './plan.ts';
import type { Policy } from './policy.ts';
import { TOOL_VARIABLE_NAMES } from './tools/catalog.ts';

/** The alternatives of a regular expression. A variable whose name matches one is likely to contain a secret. */
const SECRET_NAME_PATTERN =
  'TOKEN|SECRET|PASS|PWD|KEY|CREDENTIAL|AUTH|PRIVATE|COOKIE|SESSION|SIGNATURE|CERT|DSN|DATABASE_UR|CONNECTION|' +
  'WEBHOOK|PROXY|_PAT$|_PW$|JWT|SALT';

const toCaseInsensitivePattern = (pattern: string): string =>
  pattern.replace(/[A-Z]/g, (letter) => `[${letter}${letter.toLowerCase()}]`);

/** Narrower than SECRET_NAME_PATTERN, which also matches settings such as GOPRIVATE, GOPROXY and PIP_CERT. */
const CREDENTIAL_NAME_PATTERN = 'TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTH(?!OR|_SOCK$)|KEY$|COOKIE|_PAT$|_PW$|JWT';

/** Matches the caller's variables that configure a tool. The daemon reads them; a job gets only what it derives. */
export const TOOL_VARIABLES = new RegExp(
  `^(?!.*(?:${toCaseInsensitivePattern(CREDENTIAL_NAME_PATTERN)}))(?:${TOOL_VARIABLE_NAMES.join('|').replaceAll('*', '.*')})$`,
);

export const selectToolVariables = (env: NodeJS.ProcessEnv): NodeJS.ProcessEnv =>
  Object.fromEntries(Object.entries(env).filter(([name]) => TOOL_VARIABLES.test(name)));

/** Compiles `env.pass`. A wildcard entry excludes every name that matches SECRET_NAME_PATTERN. */
export function compilePassPattern(entries: readonly string[]): RegExp {
  const secretExclusion = `(?!.*(?:${toCaseInsensitivePattern(SECRET_NAME_PATTERN)}))`;
  const alternatives = entries.map((entry) => {
    const literals = entry.split('*').map((literal) => literal.replace(/\W/g, '\\$&'));
    return `${literals.length > 1 ? secretExclusion : ''}${literals.join('.*')}`;
  });
  return new RegExp(`^(?!CORDON_VAULT_)(?:${alternatives.join('|')})$`);
}

/** Returns the names of the variables that the policy's unrevealed secrets are read from. */
export const listSecretSources = ({ secrets }: Policy): string[] =>
  Object.values(secrets).flatMap(({ fromEnv, reveal }) => (reveal ? [] : (fromEnv ?? [])));

/** Merges `plan.env`, the `callerEnv` variables that match `passPattern`, and `env.set`. Later values override. */
export function createBaseEnvironment(plan: Plan, passPattern: RegExp, callerEnv: NodeJS.ProcessEnv): Plan['env'] {
  const env = { ...plan.env };
  const secretVariables = listSecretSources(plan.policy);
  for (const [name, value] of Object.entries(callerEnv)) {
    if (value !== undefined && passPattern.test(name) && !secretVariables.includes(name)) env[name] = value;
  }
  return { ...env, ...plan.policy.set };
}
