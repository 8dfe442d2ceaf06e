import koffi from 'koffi';
import { bindFunction, checkResult } from './libc.ts';

const MAX_GROUPS = 1024;
/** The C library's setgroups() applies to every thread, but the daemon's other threads must keep root's groups. */
const SYS_SETGROUPS = process.arch === 'arm64' ? 159 : 116;
const INVALID_ID = 0xffffffff;

const passwdStruct = koffi.struct({
  name: 'str',
  password: 'str',
  uid: 'uint32_t',
  gid: 'uint32_t',
  gecos: 'str',
  home: 'str',
  shell: 'str',
});

const libc = {
  getpwuid: bindFunction('int getpwuid_r(uint32_t uid, void *entry, void *buffer, size_t size, void *result)'),
  getgrouplist: bindFunction('int getgrouplist(const char *name, uint32_t gid, void *groups, void *count)'),
  getgroups: bindFunction('int getgroups(int size, void *groups)'),
  setgroups: bindFunction('long syscall(long number, size_t count, void *groups)'),
  setfsuid: bindFunction('uint32_t setfsuid(uint32_t uid)'),
  setfsgid: bindFunction('uint32_t setfsgid(uint32_t gid)'),
};

/** Looks up `uid` with getpwuid_r() and getgrouplist(), which include NSS directory services. */
export function getUserEntry(uid: number, gid: number): { name: string; home: string; groups: number[] } | undefined {
  const buffers = {
    entry: Buffer.alloc(koffi.sizeof(passwdStruct)),
    strings: Buffer.alloc(16384),
    resultPointer: new BigUint64Array(1),
  };
  libc.getpwuid(uid, buffers.entry, buffers.strings, buffers.strings.length, buffers.resultPointer);
  if (!buffers.resultPointer[0]) return undefined;
  const { name, home } = koffi.decode(buffers.entry, passwdStruct) as { name: string; home: string };
  const groups = new Uint32Array(MAX_GROUPS);
  const groupCount = libc.getgrouplist(name, gid, groups, Int32Array.of(MAX_GROUPS));
  return { name, home, groups: [...groups.subarray(0, Math.max(0, groupCount))] };
}

/** Sets this thread's fsuid, fsgid and groups until the result is disposed. Requires root. */
export function setFsCredentials(uid: number, gid: number, groups: readonly number[]): Disposable {
  const originalGroups = new Uint32Array(MAX_GROUPS);
  const groupCount = checkResult(libc.getgroups(MAX_GROUPS, originalGroups), 'getgroups');
  checkResult(libc.setgroups(SYS_SETGROUPS, groups.length, Uint32Array.from(groups)), 'setgroups');
  const [originalGid, originalUid] = [libc.setfsgid(gid), libc.setfsuid(uid)];
  const restoreCredentials = (): void => {
    libc.setfsuid(originalUid);
    libc.setfsgid(originalGid);
    checkResult(libc.setgroups(SYS_SETGROUPS, groupCount, originalGroups), 'setgroups');
  };
  // setfsuid() and setfsgid() report no errors, so the values are read back.
  if (libc.setfsuid(INVALID_ID) === uid && libc.setfsgid(INVALID_ID) === gid)
    return { [Symbol.dispose]: restoreCredentials };
  restoreCredentials();
  throw new Error(`cannot set the daemon's fsuid to ${uid} and fsgid to ${gid}`);
}
