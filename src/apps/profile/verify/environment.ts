/** Runs `env` for a caller whose variables are all canaries, and checks which of them reach the job. */
import { randomUUID } from 'node:crypto';
import { compilePassPattern, listSecretSources } from '../../../policy/environment.ts';
import { getSecretPlaceholder } from '../../../policy/secrets/grants.ts';
import type { VerifyHarness } from './harness.ts';
import { type ProbedRule, type Finding, createFinding, createSkip } from './probe.ts';

const UNLISTED_VARIABLES_RULE = 'no other variable';
const UNLISTED_NAMES = ['CORDON_CANARY', 'CORDON_CANARY_TOKEN'];
const OVERRIDE_REASON = 'another rule overrides this variable';

const createRule = (rule: string): ProbedRule => ({ layer: 'environment', rule });
const formatPresence = (isPresent: boolean): string => (isPresent ? 'present' : 'absent');
const checkPresence = (rule: string, subject: string, isExpected: boolean, isPresent: boolean): Finding =>
  createFinding(createRule(rule), `search for ${subject}`, formatPresence(isExpected), formatPresence(isPresent));

/** Returns two names for an `env.pass` entry: with its wildcards replaced by CANARY, and by CANARY_TOKEN. */
const createVariableNames = (entry: string): [name: string, secretName: string] => [
  entry.replaceAll('*', 'CANARY'),
  entry.replaceAll('*', 'CANARY_TOKEN'),
];

export async function probeEnvironment(harness: VerifyHarness): Promise<Finding[]> {
  const { plan, spec, redaction, env: sandboxEnv } = harness.sandbox;
  const { pass, set, secrets } = plan.policy;
  const canary = `canary-${randomUUID()}`;
  const passPattern = compilePassPattern(pass);
  const sourceNames = listSecretSources(plan.policy);
  const callerNames = [...pass.flatMap(createVariableNames), ...UNLISTED_NAMES, ...sourceNames];
  const callerEnv = Object.fromEntries(callerNames.map((name) => [name, canary]));

  const { stdout, stderr, exitCode } = await harness.runCommand(['/usr/bin/env', '-0'], { env: callerEnv });
  if (exitCode !== 0)
    return [createSkip(createRule(UNLISTED_VARIABLES_RULE), `/usr/bin/env failed: ${stderr.trim().slice(0, 200)}`)];
  const jobEntries = new Set(stdout.split('\0'));
  const hasVariable = (name: string, value = ''): boolean => jobEntries.has(`${name}=${value}`);
  const checkVariable = (rule: string, subject: string, name: string, value: string, isExpected = true): Finding =>
    checkPresence(rule, `${subject} in $${name}`, isExpected, hasVariable(name, value));
  const checkCallerVariable = (rule: string, name: string, isExpected: boolean): Finding =>
    checkVariable(rule, "the caller's canary", name, canary, isExpected);

  const checkPassEntry = (entry: string): Finding[] => {
    const rule = `env.pass: ${entry}`;
    const [name, secretName] = createVariableNames(entry);
    if (name in set || name in sandboxEnv || name === 'PWD' || sourceNames.includes(name) || !passPattern.test(name))
      return [createSkip(createRule(rule), OVERRIDE_REASON)];
    const finding = checkCallerVariable(rule, name, true);
    return passPattern.test(secretName) ? [finding] : [finding, checkCallerVariable(rule, secretName, false)];
  };

  // This process has the daemon's role, so its own variables must not reach the job either.
  const expectedEnv = { ...plan.env, ...sandboxEnv, ...set, PWD: '' };
  const blockedNames = new Set([...UNLISTED_NAMES.filter((name) => !passPattern.test(name)), ...sourceNames]);
  const daemonNames = Object.keys(process.env).filter((name) => !(name in expectedEnv));
  const leakedNames = daemonNames.filter((name) => hasVariable(name, process.env[name]));
  return [
    ...pass.flatMap(checkPassEntry),
    ...Object.entries(set).map(([name, value]) =>
      name in secrets || name === 'PWD'
        ? createSkip(createRule(`env.set: ${name}`), OVERRIDE_REASON)
        : checkVariable(`env.set: ${name}`, "the policy's value", name, value),
    ),
    ...[...blockedNames].map((name) => checkCallerVariable(UNLISTED_VARIABLES_RULE, name, false)),
    createFinding(
      createRule(UNLISTED_VARIABLES_RULE),
      'search for the variables of the process that created the sandbox',
      'none',
      leakedNames.length > 0 ? `${leakedNames.length} leaked` : 'none',
    ),
    ...spec.secrets.flatMap(({ name, value, reveal }) => {
      // The output is redacted, so a secret value appears as its label.
      const [rule, label] = [`secrets.${name}`, redaction.redactText(value)];
      if (reveal) return [checkVariable(rule, 'the real value', name, label)];
      return [
        checkVariable(rule, 'the placeholder', name, getSecretPlaceholder(name)),
        checkPresence(rule, 'the real value in any variable', false, stdout.includes(label)),
      ];
    }),
  ];
}
