/**
 * The directory entries that a job may have created, so that another process's file in one of the job's new
 * directories is not attributed to the job. The daemon and the broker append a record before each change.
 */
import { createReadStream } from 'node:fs';
import { tryLstat } from '../../os/paths.ts';

/** The broker appends at most this much (native/launcher/files/history.c). */
export const MAX_NAME_LOG_BYTES = 2 ** 26;
/** A record with this suffix also covers the entry's descendants. */
export const TREE_SUFFIX = '/';

/** A record in latin1, without its NUL terminator. It uses the directory's inode number, which a rename preserves. */
export const formatNameRecord = (directoryInode: number, name: string): string => `${directoryInode}/${name}`;

/** Returns undefined if `file` is absent or may be incomplete. */
export async function readNameLog(file: string): Promise<Set<string> | undefined> {
  if ((tryLstat(file)?.size ?? Infinity) >= MAX_NAME_LOG_BYTES) return undefined;
  const records = new Set<string>();
  let remainder = '';
  for await (const chunk of createReadStream(file, 'latin1')) {
    const texts = (remainder + String(chunk)).split('\0');
    remainder = texts.pop() ?? '';
    // parseInt() rounds an inode number above 2 ** 53 as `Stats.ino` does.
    for (const text of texts) records.add(formatNameRecord(parseInt(text), text.slice(text.indexOf('/') + 1)));
  }
  return records;
}
