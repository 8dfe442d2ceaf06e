/** Computes a job's environment variables and working directory in one sandbox. Does no I/O. */
import { SANDBOX_RUNTIME_DIRECTORY } from '../policy/generated-files.ts';
import type { SandboxPaths } from './sandbox-paths.ts';

type Variables = Readonly<Record<string, string>>;

/** `providedEnv` contains the secrets and CA certificate paths. `env.set` overrides all variables except secrets. */
export function getSandboxVariables(
  { plan, generatedDirectory, env }: SandboxPaths,
  providedEnv: Variables,
  proxyEnv: Variables = {},
): Variables {
  const { set, secrets } = plan.policy;
  const generatedPaths = Object.entries(plan.env).filter(
    ([name, value]) => value.startsWith(`${SANDBOX_RUNTIME_DIRECTORY}/`) && !Object.hasOwn(env, name),
  );
  const entries = [...generatedPaths, ...Object.entries(providedEnv)].map(([name, value]): [string, string] => [
    name,
    Object.hasOwn(secrets, name)
      ? value
      : value.replace(`${SANDBOX_RUNTIME_DIRECTORY}/`, () => `${generatedDirectory}/`),
  ]);
  const isRetained = (name: string): boolean => !Object.hasOwn(set, name) || Object.hasOwn(secrets, name);
  const allEntries = [...Object.entries({ ...env, ...proxyEnv }), ...entries];
  return Object.fromEntries(allEntries.filter(([name]) => isRetained(name)));
}

/** Returns the system properties that replace HOME and HTTPS_PROXY, which Java does not read, for Gradle. */
function getGradleProperties({ plan, home }: SandboxPaths, { HTTPS_PROXY = '', NO_PROXY }: Variables): string[] {
  const proxy = HTTPS_PROXY ? URL.parse(HTTPS_PROXY) : null;
  const proxyProperties = ['http', 'https'].flatMap((scheme) =>
    Object.entries({ Host: proxy?.hostname, Port: proxy?.port, User: proxy?.username, Password: proxy?.password }).map(
      ([name, value]) => `${scheme}.proxy${name}=${value}`,
    ),
  );
  // The JDK refuses Basic authentication for CONNECT by default, and the Gradle wrapper uses its client.
  proxyProperties.push(
    'jdk.http.auth.tunneling.disabledSchemes=',
    `http.nonProxyHosts=${NO_PROXY ? 'localhost|127.0.0.1' : ''}`,
  );
  const hasOtherHome = plan.policy.toolchains && home !== plan.account.registeredHome;
  return [...(hasOtherHome ? [`user.home=${home}`] : []), ...(proxy ? proxyProperties : [])];
}

/** Without a workspace, maps /tmp in `cwd` to the sandbox's `tmp`. Variables in `requestedEnv` take precedence. */
export function resolveJobEnvironment(
  sandbox: { readonly paths: SandboxPaths; readonly env: Variables },
  processSpec: { readonly cwd: string; readonly env: Variables },
  requestedEnv?: Variables,
): { cwd: string; env: Variables } {
  const { plan, tmp } = sandbox.paths;
  const cwd = plan.workspace ? processSpec.cwd : processSpec.cwd.replace(/^\/tmp/, () => tmp);
  const env: Record<string, string> = {
    ...processSpec.env,
    ...(processSpec.env.PWD && { PWD: cwd }),
    ...sandbox.env,
    ...requestedEnv,
  };
  const gradleOptions = getGradleProperties(sandbox.paths, sandbox.env).map((property) => `"-D${property}"`);
  if (gradleOptions.length > 0) env.GRADLE_OPTS = [...gradleOptions, env.GRADLE_OPTS ?? []].flat().join(' ');
  return { cwd, env };
}
