import { connect } from '../../src/client/index.ts';
import { CLI_PATH, startDaemon } from '../../test/support/daemon.js';
import { runOnHost, requireSuccess } from './workloads.js';

/** Calls `callback` with a new daemon, so that no row depends on another's state. */
export async function withBench(callback) {
  const teardowns = [];
  const teardown = (cleanup) => teardowns.unshift(cleanup);
  try {
    const daemon = await startDaemon({ teardown }, { env: { PATH: process.env.PATH } });
    const cordon = await connect({ socket: daemon.socket, autostart: false });
    teardown(() => cordon.close());
    return await callback({
      daemon,
      cordon,
      teardown,
      /** Sends one `run` request directly on the socket, without the client library. */
      run: async (params) => requireSuccess(await daemon.run(params)),
      runCli: (args, options) => runOnHost([process.execPath, CLI_PATH, ...args], { env: daemon.env, ...options }),
      /** Creates a repository with a secret, so that every measurement includes the file rules. */
      createProject(files = {}) {
        const workspace = daemon.createWorkspace({
          '.env': 'KEY=canary\n',
          'src/main.c': 'int main(void) { return 0; }\n',
          ...files,
        });
        daemon.runOnHost(workspace, 'git init -q && git add src && git commit -qm start');
        return workspace;
      },
    });
  } finally {
    for (const cleanup of teardowns) await cleanup();
  }
}
