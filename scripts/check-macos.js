// Checks the macOS port from any host: the launcher compiles and links, and the constants and functions that the daemon
// binds match the macOS headers. Requires zig, which ships those headers.
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { execa } from 'execa';
import { MACOS } from '../src/os/ffi/macos.ts';
import { getLauncherFlags, getLauncherSources } from './build-sources.js';

/** Constants and struct layouts that src/ assumes to be identical on Linux and macOS. */
const SHARED_CONSTANTS = {
  ...{ AF_UNIX: 1, SOCK_STREAM: 1, SCM_RIGHTS: 1, LOCK_EX: 2, LOCK_NB: 4, POLLIN: 1, POLLHUP: 0x10, WNOHANG: 1 },
  ...{ RLIMIT_FSIZE: 1, RLIMIT_CORE: 4, 'sizeof(mode_t)': 2, 'sizeof(socklen_t)': 4, 'sizeof(struct iovec)': 16 },
  'offsetof(struct msghdr, msg_iov)': 16,
  'offsetof(struct msghdr, msg_iovlen)': 24,
  'offsetof(struct msghdr, msg_control)': 32,
  'offsetof(struct msghdr, msg_controllen)': 40,
  'sizeof(struct msghdr) <= 56': 1,
  'offsetof(struct cmsghdr, cmsg_level)': 4,
  'offsetof(struct pollfd, revents)': 6,
  'sizeof(posix_spawn_file_actions_t) <= 256': 1,
};
const LINUX_ONLY_FUNCTIONS = ['pipe2', 'memfd_create'];
const HEADER_NAMES = `fcntl limits poll spawn stddef stdlib sys/file sys/ioctl sys/resource sys/socket sys/stat sys/un
  sys/wait unistd`;

const bindingSources = await Promise.all(
  ['macos', 'descriptors', 'spawn'].map((name) => readFile(`src/os/ffi/${name}.ts`)),
);
const functionNames = [
  ...new Set([...bindingSources.join().matchAll(/bindFunction\('\w+ (\w+)\(/g)].map(([, name]) => name)),
].filter((name) => !LINUX_ONLY_FUNCTIONS.includes(name));
const constants = Object.entries({ ...MACOS, ...SHARED_CONSTANTS });
const programSource = [
  ...HEADER_NAMES.split(/\s+/).map((name) => `#include <${name}.h>`),
  ...constants.map(([expression, value]) => `_Static_assert((${expression}) == ${value}, "${expression}");`),
  `void *volatile bound_functions[] = {${functionNames.join(', ')}};`,
  'int main(void) { return !bound_functions[0]; }\n',
].join('\n');

const directory = await mkdtemp(join(tmpdir(), 'cordon-macos-'));
try {
  await writeFile(join(directory, 'bindings.c'), programSource);
  for (const target of ['aarch64-macos.13.0', 'x86_64-macos.13.0']) {
    for (const sources of [[join(directory, 'bindings.c')], getLauncherSources('darwin')]) {
      const options = ['-target', target, ...getLauncherFlags('darwin'), '-Werror', '-o', join(directory, 'program')];
      await execa('zig', ['cc', ...options, ...sources], { stdio: 'inherit' });
    }
    console.log(
      `${target}: the launcher links; ${constants.length} constants and ${functionNames.length} functions match`,
    );
  }
} finally {
  await rm(directory, { recursive: true });
}
