/** The pure access decision shared by the broker, the file methods, staging, `profile why` and `profile verify`. */
import type { Guards } from './guard.ts';

export type Operation = 'read' | 'write' | 'remove';

/** The properties of a host path that `decideAccess` uses. */
export interface PathProperties {
  readonly guards: Guards;
  readonly type: 'absent' | 'file' | 'directory' | 'symlink' | 'other';
  /** True if the content is in HEAD, was written by a job, or contains no secret. */
  readonly isPublic: boolean;
  /** The format of the file's stand-in. Only a `settings` stand-in can be edited. */
  readonly standIn: 'dotenv' | 'settings' | undefined;
  /** Set only when the caller is git, which must never commit a stand-in. */
  readonly gitStatus?: 'committed' | 'staged' | 'untracked' | undefined;
}

export type Effect =
  /** The call operates on the host's file. */
  | 'allow'
  /** The job reads a copy, so it cannot read a secret that the host later writes to the file. */
  | 'snapshot'
  | 'standIn'
  /** git reads the version in HEAD, so it detects no change to commit. */
  | 'committedVersion'
  | 'absent'
  | 'refuse'
  /** The job changes a shadow file, whose content determines whether it is published or quarantined. */
  | 'shadow';

/** Whether the host has an entry at the path that no job may read. */
export const isSecret = ({ guards: { hide }, type, isPublic }: PathProperties): boolean =>
  hide !== undefined && (hide.mode !== 'uncommitted' || (!isPublic && (type === 'file' || type === 'other')));

function decideRead(properties: PathProperties): Effect {
  const { type, standIn, gitStatus } = properties;
  const { hide, protect } = properties.guards;
  if (hide?.mode === 'always' || protect?.mode === 'gitConfigLock') return 'absent';
  if (hide?.mode === 'unreadable') return 'refuse';
  if (type === 'directory' || type === 'symlink') return 'allow';
  if (!hide && protect?.mode !== 'gitConfig') return 'allow';
  // The host may create the file between this decision and the broker's open.
  if (type === 'absent') return 'absent';
  if (!isSecret(properties)) return type === 'file' ? 'snapshot' : 'absent';
  if (gitStatus) return ({ committed: 'committedVersion', staged: 'refuse', untracked: 'absent' } as const)[gitStatus];
  return standIn ? 'standIn' : 'absent';
}

export function decideAccess(operation: Operation, properties: PathProperties): Effect {
  if (operation === 'read') return decideRead(properties);
  const { type, standIn, gitStatus } = properties;
  const { hide, protect } = properties.guards;
  if (protect?.mode === 'refuse' || (hide && hide.mode !== 'uncommitted')) return 'refuse';
  if (type === 'directory' || (!hide && !protect)) return 'allow';
  if (type === 'symlink' && !protect) return 'allow';
  // git changes its config by renaming a lock file. cp and tar write a config only if it is absent.
  if (protect?.mode === 'gitConfig' && operation === 'write' && type !== 'absent') return 'refuse';
  if (!isSecret(properties)) return type === 'other' && operation === 'write' ? 'refuse' : 'shadow';
  // A checkout that failed at this file would leave the working tree partially updated.
  if (gitStatus) return type === 'file' ? 'shadow' : 'refuse';
  return standIn === 'settings' && operation === 'write' ? 'shadow' : 'refuse';
}
