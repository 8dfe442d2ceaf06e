import { isMac } from '../../common/platform.ts';
import { bindFunction } from './libc.ts';

const LANDLOCK_CREATE_RULESET = 444;
const LANDLOCK_CREATE_RULESET_VERSION = 1;

const syscall = bindFunction('long syscall(long number, long a, long b, long c)');

/** Returns the kernel's Landlock ABI version, or 0 if Landlock is unavailable. */
export const getLandlockVersion = (): number =>
  isMac ? 0 : Math.max(0, syscall(LANDLOCK_CREATE_RULESET, 0, 0, LANDLOCK_CREATE_RULESET_VERSION));
