import { readFileSync } from 'node:fs';
import { homedir, userInfo } from 'node:os';
import { resolve } from 'node:path';
import { isMac } from '../common/platform.ts';
import { ignoreError } from '../common/protocol/refusal.ts';
import { setFsCredentials, getUserEntry } from './ffi/users.ts';

/** The user on whose behalf a job runs. */
export interface UserAccount {
  readonly uid: number;
  readonly gid: number;
  readonly name: string;
  readonly home: string;
  /** The home directory in the user database, which may differ from $HOME. */
  readonly registeredHome: string;
  /** True for uid 0 in the initial user namespace, and false for uid 0 in a container's user namespace. */
  readonly isHostRoot: boolean;
  /** All of the user's groups. Set only if the user is not the daemon's user. */
  readonly groups?: readonly number[];
}

export function getDaemonAccount(): UserAccount {
  const uid = process.getuid?.() ?? -1;
  if (isMac && uid === 0) throw new Error("on macOS a job has the daemon's own uid, so run Cordon as a non-root user");
  // Containers often run under a uid that has no name.
  const entry = ignoreError(() => userInfo());
  const home = resolve('/', entry || process.env.HOME ? homedir() : '/');
  return {
    uid,
    gid: process.getgid?.() ?? -1,
    name: entry?.username ?? 'user',
    home,
    registeredHome: entry?.homedir ?? home,
    isHostRoot: uid === 0 && /^\s*0\s+0\s+4294967295\s*$/.test(readFileSync('/proc/self/uid_map', 'utf8')),
  };
}

/** Returns the account of a root daemon's client. `uid` and `gid` are the socket's peer credentials. */
export function getClientAccount(uid: number, gid: number): UserAccount {
  const { name = 'user', home = '/', groups = [] } = getUserEntry(uid, gid) ?? {};
  return { uid, gid, name, home, registeredHome: home, isHostRoot: false, groups };
}

/** Runs the synchronous `operation` with the file system credentials of `account`. */
export function withFsCredentials<T>(account: UserAccount | undefined, operation: () => T): T {
  if (!account?.groups) return operation();
  using _ = setFsCredentials(account.uid, account.gid, account.groups);
  return operation();
}
