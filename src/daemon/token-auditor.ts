import { type FSWatcher, mkdirSync, watch } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { getTokenDirectory, TokenStore } from '../access/tokens.ts';
import type { Recorder } from '../audit/events.ts';
import { Mutex } from '../common/mutex.ts';
import { readStateFile, writeStateFile } from '../os/state-file.ts';

/** Maps the id of each token that is already in the audit log to its principal. */
const recordedTokensSchema = z.object({ format: z.literal(1), holders: z.record(z.string(), z.string()) });

/** `cordon token` edits the token files directly. This detects the changes and records them in the audit log. */
export class TokenAuditor implements AsyncDisposable {
  readonly store: TokenStore;
  readonly #statePath: string;
  readonly #recorder: Recorder;
  readonly #onError: (error: unknown) => void;
  #watcher: FSWatcher | undefined;
  readonly #mutex = new Mutex();

  constructor(stateDir: string, recorder: Recorder, onError: (error: unknown) => void) {
    this.store = new TokenStore(getTokenDirectory(stateDir));
    this.#statePath = join(stateDir, 'tokens-recorded.json');
    this.#recorder = recorder;
    this.#onError = onError;
    mkdirSync(getTokenDirectory(stateDir), { recursive: true, mode: 0o700 });
    try {
      this.#watcher = watch(getTokenDirectory(stateDir), { persistent: false }, () => void this.auditTokens());
      this.#watcher.on('error', onError);
    } catch (error) {
      // Without an inotify watch, changes are still recorded when the daemon starts and stops.
      onError(error);
    }
  }

  auditTokens(): Promise<void> {
    return this.#mutex.withLock(() => this.#recordChanges().catch(this.#onError));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#watcher?.close();
    this.store[Symbol.dispose]();
    await this.auditTokens();
  }

  async #recordChanges(): Promise<void> {
    const tokens = await this.store.list(this.#onError);
    const recordedHolders = readStateFile(recordedTokensSchema, this.#statePath)?.holders ?? {};
    const holders = Object.fromEntries(tokens.map(({ id, principal }) => [id, principal]));
    const createdTokens = tokens.filter(({ id }) => !(id in recordedHolders));
    const revokedTokens = Object.entries(recordedHolders).filter(([id]) => !(id in holders));
    for (const { id, principal, expires } of createdTokens) {
      this.#recorder.append({ type: 'token.create', tokenId: id, holder: principal, expires: expires ?? undefined });
    }
    for (const [tokenId, holder] of revokedTokens) this.#recorder.append({ type: 'token.revoke', tokenId, holder });
    const state = { format: 1, holders };
    if (createdTokens.length + revokedTokens.length > 0) writeStateFile(this.#statePath, state);
  }
}
