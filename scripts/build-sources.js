// The launcher's source files and compiler flags for each platform.
import { globSync } from 'node:fs';

const SOURCE_DIRECTORY = 'native/launcher';
const SHARED_MODULES = ['command', 'common', 'init', 'main', 'messages', 'supervisor-table', 'user'];

const COMMON_FLAGS = [
  ...['-std=gnu11', '-O2', '-Wall', '-Wextra', '-Wmissing-prototypes', '-D_GNU_SOURCE'],
  ...['-fstack-protector-strong', '-U_FORTIFY_SOURCE'],
];
/** Apple's toolchain probes the stack by default, has no RELRO option, and supports fortification up to level 2. */
const MACOS_FLAGS = ['-D_FORTIFY_SOURCE=2'];
const LINUX_FLAGS = ['-D_FORTIFY_SOURCE=3', '-fstack-clash-protection', '-Wl,-z,relro,-z,now'];

export const getLauncherFlags = (platform) => [...COMMON_FLAGS, ...(platform === 'darwin' ? MACOS_FLAGS : LINUX_FLAGS)];

export const getLauncherSources = (platform) =>
  globSync(
    platform === 'darwin'
      ? `${SOURCE_DIRECTORY}/{${SHARED_MODULES},macos/*}.c`
      : `${SOURCE_DIRECTORY}/{.,files,network}/*.c`,
  ).sort();
