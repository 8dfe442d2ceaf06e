import { LAUNCHER_PATH } from '../../../common/installation.ts';
import type { FileRules } from '../../../workspace/rules/file-rules.ts';
import { prefixWithCount, type Field } from '../../launcher/frames.ts';
import { type Check, createCanaryCheck, encodeChecks } from '../linux/checks.ts';
import { compileProfile, getProfileArguments, type ProfileInputs } from './compile.ts';

const SANDBOX_EXEC = '/usr/bin/sandbox-exec';

interface ConfinementOptions extends ProfileInputs {
  /** A daemon file that no sandbox may read. */
  readonly canaryPath: string;
  readonly isProbe: boolean;
}

const createChecks = ({ canaryPath, isProbe }: ConfinementOptions): Check[] => [
  createCanaryCheck(canaryPath),
  { name: 'signalDenied', value: process.pid, failureMessage: 'the process can signal the daemon' },
  { name: 'environmentDenied', value: process.pid, failureMessage: "the process can read the daemon's environment" },
  { name: 'offline', failureMessage: 'the process can use the network' },
  ...(isProbe ? [{ name: 'profileLocked', failureMessage: 'the process can change its profile' } as const] : []),
];

/** Compiles and caches the profile for a sandbox's next command. A running command's profile does not change. */
export class Confinement {
  readonly #rules: FileRules;
  #options: ConfinementOptions;
  #cachedSetup: { references: FileRules['references']; fields: readonly Field[] } | undefined;

  constructor(rules: FileRules, options: ConfinementOptions) {
    this.#rules = rules;
    this.#options = options;
  }

  setProxyPort(proxyPort: number): void {
    this.#options = { ...this.#options, proxyPort };
    this.#cachedSetup = undefined;
  }

  /** Returns the supervisor's setup: the sandbox-exec argv, the launcher's path, and the confinement checks. */
  getSetupFields(): readonly Field[] {
    for (const root of this.#rules.guardedRoots) this.#rules.refreshReferences(root);
    const { references } = this.#rules;
    if (this.#cachedSetup?.references === references) return this.#cachedSetup.fields;
    const command = [SANDBOX_EXEC, ...getProfileArguments(compileProfile(this.#rules, this.#options))];
    const fields = [...prefixWithCount(command), LAUNCHER_PATH, ...encodeChecks(createChecks(this.#options))];
    this.#cachedSetup = { references, fields };
    return fields;
  }
}
