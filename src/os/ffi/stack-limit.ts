import { bindFunction, checkResult } from './libc.ts';

const RLIMIT_STACK = 3;
const getrlimit = bindFunction('int getrlimit(int resource, void *limits)');

/** Returns the soft RLIMIT_STACK in bytes, which child processes inherit. */
export function getStackLimit(): number {
  const limits = new BigUint64Array(2);
  checkResult(getrlimit(RLIMIT_STACK, limits), 'getrlimit');
  return Number(limits[0]);
}
