import { createRequire } from 'node:module';
import { join } from 'node:path';
import type * as Koffi from 'koffi';
import { INSTALL_DIRECTORY } from '../../common/installation.ts';

const TCSADRAIN = 1;
/** An upper bound on sizeof(struct termios) for every platform. Only the C library reads the fields. */
const TERMIOS_BYTES = 256;

/**
 * Applies cfmakeraw() to the terminal on descriptor 0. Node's raw mode still translates "\n" to "\r\n" on output; the
 * job's own terminal has already done that where needed, and a full-screen program sends a bare "\n" to move down.
 */
export function stopOutputProcessing(): void {
  // Loaded on first use, so that koffi adds nothing to the CLI's bundle size or start-up time.
  const libc = (createRequire(join(INSTALL_DIRECTORY, 'package.json'))('koffi') as typeof Koffi).load(null);
  const termios = Buffer.alloc(TERMIOS_BYTES);
  if (libc.func('int tcgetattr(int, void *)')(0, termios) !== 0) return;
  libc.func('void cfmakeraw(void *)')(termios);
  libc.func('int tcsetattr(int, int, void *)')(0, TCSADRAIN, termios);
}
