import { isMac } from '../common/platform.ts';
import type { Plan } from '../policy/plan.ts';
import { Bubblewrap } from '../sandbox/backends/bubblewrap/backend.ts';
import { Firejail } from '../sandbox/backends/firejail/backend.ts';
import type { PrivateDirectories } from '../sandbox/backends/hosted/private-directories.ts';
import { Landlock } from '../sandbox/backends/landlock/backend.ts';
import { RootOnlyFiles } from '../sandbox/backends/linux/root-only-files.ts';
import { Seatbelt } from '../sandbox/backends/seatbelt/backend.ts';
import { BackendSelector } from '../sandbox/backends/selection.ts';
import type { PlanCache } from '../workspace/plan-cache.ts';
import type { Config } from './config/schema.ts';

/** `canaryPath` is a file that no sandbox may read. */
export function createBackendSelector(
  { backends }: Config,
  canaryPath: string,
  planCache: PlanCache,
  privateDirectories: PrivateDirectories,
): BackendSelector {
  const rootOnlyFiles = new RootOnlyFiles();
  // firejail is setuid and can run a command unconfined. landlock has no namespaces.
  const backendsByPriority = isMac
    ? [new Seatbelt(canaryPath, privateDirectories)]
    : [
        new Bubblewrap({ path: backends.bubblewrap.path, canaryPath }),
        new Firejail(backends.firejail.path, canaryPath, rootOnlyFiles),
        new Landlock(canaryPath, privateDirectories, rootOnlyFiles),
      ];
  const getSealedPlan = (): Plan => planCache.get({ policy: 'sealed', workspace: undefined, searchPath: '' }).plan;
  return new BackendSelector(backendsByPriority, getSealedPlan, backends.pin);
}
