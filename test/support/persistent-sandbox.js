import { waitUntil } from './daemon.js';

/** Opens a sandbox on a new workspace that contains `files`, unless `overrides.workspace` is set. */
export async function openSandbox(daemon, files, overrides = {}) {
  const workspace = overrides.workspace ?? daemon.createWorkspace(files);
  const { sandbox: id } = await daemon.call('sandbox.open', { workspace, ...overrides });
  return createSandboxHandle(daemon, id, workspace);
}

function createSandboxHandle(daemon, id, workspace) {
  const call = (method, params) => daemon.call(method, { sandbox: id, ...params });
  const runShell = (shell, params) => call('run', { shell, ...params });
  /** Returns the stdout of `script`, and throws if any of its commands fails. */
  const getOutput = async (script) => {
    const { exitCode, stdout, stderr } = await runShell(`set -e\n${script}`);
    if (exitCode !== 0)
      throw new Error(`the script ${JSON.stringify(script)} exited with status ${exitCode}: ${stderr}`);
    return stdout;
  };
  return {
    ...{ id, workspace, call, runShell, getOutput },
    fork: async () => createSandboxHandle(daemon, (await call('sandbox.fork')).sandbox, workspace),
    runOnHost: (script) => daemon.runOnHost(workspace, script),
    startProcess: async (shell, params) => (await call('process.start', { shell, ...params })).process,
    /** Waits until `path` exists in the sandbox. */
    waitForFile: (path) => waitUntil(() => call('files.stat', { path }).catch(() => undefined), path),
    listChanges: async () => (await call('sandbox.changes')).changes.map(({ kind, path }) => `${kind} ${path}`),
  };
}

export const openStagedSandbox = (daemon, files, overrides) =>
  openSandbox(daemon, files, { writes: 'staged', ...overrides });

/**
 * Calls `openAndRun` with an idle timeout in milliseconds, and returns its result. Under load the timeout can expire
 * before the sandbox's first request starts, so NOT_FOUND causes a retry with twice the timeout, up to 16 seconds.
 */
export async function retryWithIdleTimeout(openAndRun) {
  for (let idleTimeoutMs = 1000; ; idleTimeoutMs *= 2) {
    try {
      return await openAndRun(idleTimeoutMs);
    } catch (error) {
      if (error.code !== 'NOT_FOUND' || idleTimeoutMs >= 16_000) throw error;
    }
  }
}

/** Returns the `data` and message of the error that `request` rejects with, or undefined if it resolves. */
export const captureRefusal = (request) =>
  request.then(
    () => undefined,
    ({ message, rpc }) => ({ message, ...rpc?.data }),
  );

/** Returns the state that sandbox.list reports for `id`, or undefined if it is not listed. */
export async function getSandboxState(daemon, id) {
  const { sandboxes } = await daemon.call('sandbox.list', {});
  return sandboxes.find(({ sandbox }) => sandbox === id)?.state;
}

/** A bash script that prints the sorted arguments of the sandbox's `sleep` processes. */
export const LIST_SLEEP_PROCESSES = `for file in /proc/[0-9]*/cmdline; do tr '\\0' ' ' <$file || :; echo; done 2>/dev/null | sed -n 's/^sleep //p' | sort | xargs`;
