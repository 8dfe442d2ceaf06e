import { type Credentials, identifyPrincipal, type Principal } from '../../access/authorize.ts';
import type { AuthenticatedToken, TokenStore } from '../../access/tokens.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Trace } from '../../common/protocol/trace-context.ts';
import { type UserAccount, getClientAccount } from '../../os/user-account.ts';
import type { Settings } from '../config/settings.ts';

/** A connection's client: its uid from the kernel, and the token that it has presented. */
export class Peer implements Credentials {
  readonly uid: number;
  token: AuthenticatedToken | undefined;
  /** Pending while a token is being verified. Requests pipelined after `hello` wait for it. */
  pendingAuthentication: Promise<void> | undefined;
  /** The default for requests without a `traceparent`. */
  trace: Trace | undefined;
  isWatching = false;
  readonly #gid: number;
  readonly #daemonUid = process.getuid?.() ?? -1;
  #account: UserAccount | undefined;
  /** Once a token has failed, the connection never falls back to its uid. */
  #rejection: Refusal | undefined;
  #isIdentityFixed = false;

  constructor({ uid, gid }: { uid: number; gid: number }) {
    this.uid = uid;
    this.#gid = gid;
  }

  get isDaemonUser(): boolean {
    return this.uid === this.#daemonUid;
  }

  /** The user account that the peer's jobs run as. Undefined unless the daemon is root and `uid` is another user. */
  get account(): UserAccount | undefined {
    if (this.isDaemonUser || this.#daemonUid !== 0) return undefined;
    return (this.#account ??= getClientAccount(this.uid, this.#gid));
  }

  get revocationSignal(): AbortSignal | undefined {
    return this.token?.signal;
  }

  async authenticateToken(tokens: TokenStore, token: string | undefined): Promise<void> {
    if (token === undefined) return;
    if (this.#isIdentityFixed) {
      throw new Refusal('INVALID_REQUEST', 'hello: "token" is accepted once, before any request except "version".');
    }
    this.#isIdentityFixed = true;
    this.#rejection = new Refusal('FORBIDDEN', 'The "token" sent in "hello" on this connection is invalid.');
    const verificationPromise = tokens.authenticate(token).then((authenticatedToken) => {
      this.token = authenticatedToken;
      this.#rejection = undefined;
    });
    this.pendingAuthentication = verificationPromise
      .catch(() => undefined)
      .then(() => (this.pendingAuthentication = undefined));
    await verificationPromise;
  }

  /** Returns the peer's principal under `config`. Throws FORBIDDEN if there is none. */
  resolvePrincipal({ config }: Settings): Principal {
    this.#isIdentityFixed = true;
    if (this.#rejection) throw this.#rejection;
    this.revocationSignal?.throwIfAborted();
    return identifyPrincipal(config, this.#daemonUid, this);
  }
}
