import { getSystemErrorMap } from 'node:util';
import koffi from 'koffi';
import { isMac } from '../../common/platform.ts';

const libc = koffi.load(null);

type Argument = number | bigint | string | null | NodeJS.TypedArray | object;

/** Returns an error in the format of Node's system errors, with `context` appended to the message. */
export function createSystemError(errno: number, context: string): NodeJS.ErrnoException {
  const [code, description] = getSystemErrorMap().get(-errno) ?? ['UNKNOWN', `error ${errno}`];
  return Object.assign(new Error(`${code}: ${description}, ${context}`), { code, errno: -errno });
}

/** Symbols are resolved at the first call, because some exist only on Linux or only on macOS. */
function resolveFunction(prototype: string): (...args: Argument[]) => number {
  // System call numbers differ on macOS.
  if (isMac && prototype.includes(' syscall(')) throw new Error(`${prototype} is available only on Linux`);
  return libc.func(prototype) as (...args: Argument[]) => number;
}

/** Binds a C library function that returns -1 on failure. The wrapper returns -errno instead. */
export function bindFunction(prototype: string): (...args: Argument[]) => number {
  let nativeFunction: ReturnType<typeof resolveFunction> | undefined;
  return (...args) => {
    const result = (nativeFunction ??= resolveFunction(prototype))(...args);
    return result === -1 ? -koffi.errno() : result;
  };
}

export function checkResult(result: number, context: string): number {
  if (result < 0) throw createSystemError(-result, context);
  return result;
}
