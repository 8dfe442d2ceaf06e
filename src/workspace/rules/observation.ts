import { constants } from 'node:fs';

/** A call that the broker reports because a missing grant may have caused its failure (docs/launcher.md). */
export interface Observation {
  readonly operation: string;
  readonly flags: number;
  /** The state of `path`: `absent`, `file`, `directory` or `parentMissing`. */
  readonly state: string;
  readonly path: string;
}

/** Reads are reported only under `explain`. */
export const isRead = ({ operation }: Observation): boolean => operation === 'read' || operation === 'stat';

/** Whether the call needs no write access to the parent directory if the path exists. */
export const isInPlace = ({ operation }: Observation): boolean =>
  ['open', 'modify', 'create', 'bind'].includes(operation);

/** Returns false for a call that fails under any policy. */
export function wouldChangePath({ operation, flags, state }: Observation): boolean {
  const exists = state === 'file' || state === 'directory';
  if (operation === 'renameTo') return true;
  if (operation === 'create' || operation === 'bind') return !exists;
  if (operation === 'open')
    return exists ? state === 'file' && !(flags & constants.O_EXCL) : Boolean(flags & constants.O_CREAT);
  return exists && ['modify', 'remove', 'renameFrom'].includes(operation);
}
