/** The checks that the launcher runs inside the sandbox before each job (native/launcher/checks.c). */
import { statSync } from 'node:fs';
import type { Field } from '../../launcher/frames.ts';

/** Implemented in native/launcher/macos/checks.c. */
type MacCheck = 'environmentDenied' | 'offline' | 'profileLocked';

export interface Check {
  readonly name:
    'namespaceDiffers' | 'openDenied' | 'signalDenied' | 'readonly' | 'unprivileged' | 'filtered' | MacCheck;
  readonly path?: string;
  readonly value?: number;
  /** The message if the check fails. It follows "the launcher is not confined: ". */
  readonly failureMessage: string;
}

/** `path` is a daemon file that no sandbox may read. */
export const createCanaryCheck = (path: string): Check => ({
  name: 'openDenied',
  path,
  failureMessage: "the process can read the daemon's canary file",
});

export const createCommonChecks = (canaryPath: string | undefined): Check[] => [
  ...(canaryPath === undefined ? [] : [createCanaryCheck(canaryPath)]),
  { name: 'unprivileged', failureMessage: 'the process has capabilities, or can gain them' },
  { name: 'filtered', failureMessage: 'the seccomp filters are not loaded' },
];

export const createNamespaceChecks = (kinds: readonly string[]): Check[] =>
  kinds.map((kind) => {
    const path = `/proc/self/ns/${kind}`;
    const failureMessage = `the process shares the host's ${kind} namespace`;
    return { name: 'namespaceDiffers', path, value: statSync(path).ino, failureMessage };
  });

export const encodeChecks = (checks: readonly Check[]): Field[] => [
  checks.length,
  ...checks.flatMap(({ name, path = '', value = 0, failureMessage }) => [name, path, value, failureMessage]),
];
