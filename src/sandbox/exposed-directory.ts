/** Storage for a root daemon's sandboxes that run as another user without mounts, and so cannot enter the state directory. */
import { hash } from 'node:crypto';
import { chmodSync, mkdirSync, realpathSync, rmdirSync } from 'node:fs';
import { dirname } from 'node:path';
import { ignoreError } from '../common/protocol/refusal.ts';

/** Returns the counterpart of the state directory's entry `name`. */
export const getExposedDirectory = (stateDirectory: string, name: string): string =>
  `/var/cache/cordon-${hash('sha256', realpathSync(stateDirectory)).slice(0, 12)}/${name}`;

/** Any user can enter `directory`, and only root can list or change it. */
export function createExposedDirectory(directory: string): void {
  mkdirSync(directory, { recursive: true, mode: 0o700 });
  for (const path of [dirname(directory), directory]) chmodSync(path, 0o711);
}

/** Does nothing unless `directory` is empty. */
export function pruneExposedDirectory(directory: string): void {
  for (const path of [directory, dirname(directory)]) ignoreError(() => rmdirSync(path));
}
