import { getAuditDirectory } from '../../audit/readers.ts';
import type { Cordon } from '../../client/cordon.ts';
import { resolveDaemonPaths } from '../../common/daemon-paths.ts';
import { getErrorCode, Refusal } from '../../common/protocol/refusal.ts';

/** Authorizes access to the audit log and policies, which the console reads from disk. Only an owner has access. */
export class DaemonFiles {
  readonly #cordon: Cordon;
  /** The start time of the daemon that last authorized this console as an owner. */
  #daemonStartTime: number | undefined;

  constructor(cordon: Cordon) {
    this.#cordon = cordon;
  }

  /** Throws FORBIDDEN unless the principal is an owner. While no daemon is running, the previous result applies. */
  async authorize(): Promise<void> {
    try {
      // `metrics` requires the owner role and, unlike `status`, appends no audit record.
      const { metrics } = await this.#cordon.call('metrics', {});
      const startTime = metrics.find(({ name }) => name === 'process_start_time_seconds')?.values[0]?.value;
      if (startTime !== this.#daemonStartTime) await this.#adoptDaemonPaths();
      this.#daemonStartTime = startTime;
    } catch (error) {
      if (error instanceof Refusal) this.#daemonStartTime = undefined;
      if (getErrorCode(error) === 'FORBIDDEN')
        throw new Refusal('FORBIDDEN', 'Reading the audit log or the policies requires the role "owner".');
      if (this.#daemonStartTime === undefined) throw error;
    }
  }

  async getAuditLogDirectory(): Promise<string> {
    await this.authorize();
    return getAuditDirectory(resolveDaemonPaths().stateDir);
  }

  /** Adopts the daemon's paths, which may differ from this process's defaults. */
  async #adoptDaemonPaths(): Promise<void> {
    const { stateDir, configFile, socket } = await this.#cordon.status();
    Object.assign(process.env, { CORDON_STATE_DIR: stateDir, CORDON_CONFIG: configFile, CORDON_SOCKET: socket });
  }
}
