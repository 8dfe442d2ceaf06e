import { chmodSync, mkdtempSync, realpathSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const TERMINATION_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

/**
 * Creates a temporary directory that is removed on disposal or on a termination signal. Its mode and the umask are
 * permissive, so that only the sandbox can cause a refusal.
 */
export function createTempDirectory(): { path: string } & Disposable {
  const umask = process.umask(0o022);
  const path = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-verify-')));
  chmodSync(path, 0o755);
  const removeDirectory = (): void => {
    for (const signal of TERMINATION_SIGNALS) process.off(signal, handleSignal);
    process.umask(umask);
    rmSync(path, { recursive: true, force: true, maxRetries: 3 });
  };
  const handleSignal = (signal: NodeJS.Signals): void => {
    removeDirectory();
    process.kill(process.pid, signal);
  };
  for (const signal of TERMINATION_SIGNALS) process.on(signal, handleSignal);
  return { path, [Symbol.dispose]: removeDirectory };
}
