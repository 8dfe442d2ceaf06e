import { addAbortListener } from 'node:events';
import { getErrorMessage } from '../common/protocol/refusal.ts';
import type { Settings } from './config/settings.ts';

/** The authorization of a running job, an open sandbox or a subscription. `onRevoke` is called when it is invalid. */
export interface ActiveAuthorization {
  /** Aborts when the caller's token is revoked or expires. */
  readonly signal: AbortSignal | undefined;
  /** Throws if `settings` no longer allow the access. */
  validateAccess(settings: Settings): void;
  onRevoke(reason: string): void;
}

export class ActiveAuthorizations {
  readonly #entries = new Set<ActiveAuthorization>();

  addEntry(authorization: ActiveAuthorization): Disposable {
    const { signal } = authorization;
    const onAbort = (): void => authorization.onRevoke(getErrorMessage(signal?.reason));
    const registration = new DisposableStack();
    this.#entries.add(authorization);
    registration.defer(() => void this.#entries.delete(authorization));
    if (signal?.aborted) onAbort();
    else if (signal) registration.use(addAbortListener(signal, onAbort));
    return registration;
  }

  /** Revokes each authorization that `settings` no longer allow. */
  revalidateAll(settings: Settings): void {
    for (const authorization of this.#entries) {
      try {
        authorization.validateAccess(settings);
      } catch (error) {
        authorization.onRevoke(`The configuration changed: ${getErrorMessage(error)}`);
      }
    }
  }
}
