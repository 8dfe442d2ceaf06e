import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';

export const isDiskFull = (error: unknown): boolean => ['ENOSPC', 'EDQUOT'].includes(getErrorCode(error) ?? '');

/** Maps ENOSPC and EDQUOT to TOO_LARGE, with a message that starts with `outcome`. Returns other errors unchanged. */
export const translateDiskFull = (error: unknown, outcome: string): unknown =>
  isDiskFull(error) ? new Refusal('TOO_LARGE', `${outcome}: the disk is full.`, { errno: getErrorCode(error) }) : error;

/** True if a component of the path is missing or has changed type. */
export const isMissingPath = (error: unknown): boolean =>
  ['ENOENT', 'ENOTDIR', 'ELOOP'].includes(getErrorCode(error) ?? '');

/** Runs `operation`. Returns undefined if it throws an error that matches `isMissingPath`. */
export function ignoreMissingPath<T>(operation: () => T): T | undefined {
  try {
    return operation();
  } catch (error) {
    if (isMissingPath(error)) return undefined;
    throw error;
  }
}
