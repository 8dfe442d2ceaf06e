/** The entry point of an autostarted daemon. `cordon serve` runs the daemon in the foreground. */
import { parseArgs } from 'node:util';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import { AlreadyRunningError, runDaemon } from './load-bundle.ts';

const { values } = parseArgs({
  options: { socket: { type: 'string' }, config: { type: 'string' }, 'idle-exit': { type: 'boolean', default: false } },
});

// The client closes the stderr pipe once the daemon is listening, so ignore EPIPE.
process.stderr.on('error', () => undefined);

try {
  await runDaemon({ socket: values.socket, config: values.config, idleExit: values['idle-exit'] });
} catch (error) {
  if (error instanceof AlreadyRunningError) process.exit(0);
  process.stderr.write(`cordon: ${getErrorMessage(error)}\n`, () => process.exit(125));
}
