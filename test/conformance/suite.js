// Runs each case on every backend. A case must pass, or fail with UNENFORCEABLE on the backends in its `refusals`.
import { startDaemon } from '../support/daemon.js';
import { isLinuxOnly, getExpectedRefusal } from './seatbelt-exceptions.js';

const PLATFORM_BACKENDS = process.platform === 'darwin' ? ['seatbelt'] : ['bubblewrap', 'firejail', 'landlock'];

/** An unavailable backend fails every case. CORDON_TEST_BACKENDS overrides the list on a host that lacks some. */
export const BACKENDS = process.env.CORDON_TEST_BACKENDS?.split(',') ?? PLATFORM_BACKENDS;

/** Starts a daemon whose `run`, `runShell` and `call` use `daemon.backend`, the backend of the current case. */
export async function startSuite(t, options) {
  const baseDaemon = await startDaemon(t, options);
  const daemon = Object.assign(Object.create(baseDaemon), {
    /** Adds the current backend to `request`, unless it targets an open sandbox. */
    withBackend: (request) => (request.sandbox ? request : { backend: daemon.backend, ...request }),
    call: (method, params) =>
      baseDaemon.call(method, ['run', 'sandbox.open'].includes(method) ? daemon.withBackend(params) : params),
    run: (params) => daemon.call('run', params),
    runShell: (workspace, shell, overrides) => daemon.run({ workspace, shell, ...overrides }),
  });

  /**
   * Registers `body` as a test for each backend. The optional `refusals` maps a backend to its expected error message.
   */
  function testEachBackend(name, ...refusalsAndBody) {
    const [body, refusals = {}] = refusalsAndBody.reverse();
    for (const backend of BACKENDS) {
      if (backend === 'seatbelt' && isLinuxOnly(name)) continue;
      const message = backend === 'seatbelt' ? getExpectedRefusal(name) : refusals[backend];
      t.test(`${backend}${message ? ' refuses' : ''}: ${name}`, async (t) => {
        daemon.backend = backend;
        await (message ? t.rejects(body(t), { code: 'UNENFORCEABLE', message }) : body(t));
      });
    }
  }
  return { daemon, testEachBackend };
}
