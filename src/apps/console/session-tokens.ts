import { hash, randomBytes } from 'node:crypto';

const TOKEN_LIFETIME_MS = 15 * 60_000;

const generateToken = (): string => randomBytes(32).toString('base64url');
/** Tokens are compared by digest, so the comparison time does not leak them. */
const hashToken = (text: string): string => hash('sha256', text);

/** A single-use login token is exchanged for a session token, which is valid until this process exits. */
export class SessionTokens {
  readonly #sessionDigests = new Set<string>();
  #loginToken: { digest: string; expiryTime: number } | undefined;

  /** Returns a new login token, and invalidates the previous one. */
  issueLoginToken(now = Date.now()): string {
    const token = generateToken();
    this.#loginToken = { digest: hashToken(token), expiryTime: now + TOKEN_LIFETIME_MS };
    return token;
  }

  /** Returns a new session token if `token` is the current login token and has not expired. */
  redeemLoginToken(token: string, now = Date.now()): string | undefined {
    if (this.#loginToken?.digest !== hashToken(token) || now >= this.#loginToken.expiryTime) return undefined;
    this.#loginToken = undefined;
    const session = generateToken();
    this.#sessionDigests.add(hashToken(session));
    return session;
  }

  hasSession(session: string): boolean {
    return this.#sessionDigests.has(hashToken(session));
  }
}
