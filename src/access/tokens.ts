import { hash, randomBytes, timingSafeEqual } from 'node:crypto';
import { setMaxListeners } from 'node:events';
import { readdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { createEnoentHandler } from '../audit/segments.ts';
import { PrivateRefusal, Refusal } from '../common/protocol/refusal.ts';
import { syncDirectory } from '../os/atomic-file.ts';
import { writeStateFile } from '../os/state-file.ts';

/** `cordon_`, the token's public id, and 256 random bits. */
const TOKEN_PATTERN = /cordon_([0-9a-f]{12})_[\w-]{43}/;

const FORMAT_VERSION = 1;
const ID_PATTERN = /^[0-9a-f]{12}$/;
const RECHECK_INTERVAL_MS = 250;
const CLOCK_TOLERANCE_MS = 36e5;

export const getTokenDirectory = (stateDir: string): string => join(stateDir, 'tokens');

export interface TokenInfo {
  readonly id: string;
  readonly principal: string;
  /** ISO 8601. */
  readonly created: string;
  readonly expires: string | null;
}

export interface AuthenticatedToken extends TokenInfo {
  /** Aborts, with a refusal, when the token is revoked or expires. */
  readonly signal: AbortSignal;
}

interface StoredToken {
  readonly format: number;
  readonly sha256: string;
  readonly token: TokenInfo;
}

function parseTokenFile(text: string, path: string): StoredToken {
  try {
    const storedToken = JSON.parse(text) as StoredToken;
    const { format, sha256, token } = storedToken;
    if (format === FORMAT_VERSION && /^[0-9a-f]{64}$/.test(sha256) && ID_PATTERN.test(token.id)) return storedToken;
  } catch {
    // Falls through to the error below, which includes `path`.
  }
  const remedy = 'Remove it, and create a new token.';
  throw new PrivateRefusal('FORBIDDEN', `${path} is not a token file of format version ${FORMAT_VERSION}. ${remedy}`);
}

/**
 * Stores one file per token, so the CLI and the daemon can both modify the store without a lock. A token has 256 random
 * bits, so a single SHA-256 prevents its recovery from the file.
 */
export class TokenStore implements Disposable {
  readonly #directory: string;
  readonly #getTimeMs: () => number;
  readonly #activeTokens = new Map<string, AbortController>();
  #timer: NodeJS.Timeout | undefined;

  constructor(directory: string, getTimeMs = Date.now) {
    this.#directory = directory;
    this.#getTimeMs = getTimeMs;
  }

  /** `lifetimeMs` defaults to no expiry. The plaintext token is returned only here. */
  create(principal: string, lifetimeMs?: number): TokenInfo & { token: string } {
    const id = randomBytes(6).toString('hex');
    const token = `cordon_${id}_${randomBytes(32).toString('base64url')}`;
    const nowMs = this.#getTimeMs();
    const expires = lifetimeMs === undefined ? null : new Date(nowMs + lifetimeMs).toISOString();
    const info = { id, principal, created: new Date(nowMs).toISOString(), expires };
    const storedToken: StoredToken = { format: FORMAT_VERSION, sha256: hash('sha256', token), token: info };
    writeStateFile(this.#getPath(id), storedToken);
    return { ...info, token };
  }

  /** Oldest first, including expired tokens. With `onError`, an unreadable file is reported to it and omitted. */
  async list(onError?: (error: unknown) => void): Promise<TokenInfo[]> {
    const tokens: TokenInfo[] = [];
    for (const name of await readdir(this.#directory).catch(createEnoentHandler([]))) {
      await this.#readToken(name.replace(/\.json$/, '')).then((storedToken) => {
        if (storedToken) tokens.push(storedToken.token);
      }, onError);
    }
    return tokens.sort((a, b) => a.created.localeCompare(b.created));
  }

  async revoke(id: string): Promise<TokenInfo> {
    const storedToken = await this.#readToken(id);
    // The message omits `id`, which may be a complete token passed by mistake.
    if (!storedToken) throw new Refusal('NOT_FOUND', 'No token has that id. See "cordon token list".');
    await rm(this.#getPath(id), { force: true });
    this.#abortToken(id, 'was revoked');
    await syncDirectory(this.#directory);
    return storedToken.token;
  }

  /** Throws FORBIDDEN, with the same message for an unknown, incorrect or revoked token. */
  async authenticate(token: string): Promise<AuthenticatedToken> {
    const storedToken = await this.#readToken(TOKEN_PATTERN.exec(token)?.[1] ?? '');
    if (!storedToken || !timingSafeEqual(hash('sha256', token, 'buffer'), Buffer.from(storedToken.sha256, 'hex'))) {
      throw new Refusal('FORBIDDEN', 'The token is not valid.');
    }
    const { id, created, expires } = storedToken.token;
    if (this.#hasExpired(storedToken.token)) throw new Refusal('FORBIDDEN', `The token expired at ${expires}.`);
    // A token created while the clock was ahead would otherwise exceed its lifetime by the clock's offset.
    if (expires !== null && Date.parse(created) > this.#getTimeMs() + CLOCK_TOLERANCE_MS) {
      const remedy = 'Check the clock, or create a new token.';
      throw new Refusal('FORBIDDEN', `The token's creation time, ${created}, is in the future. ${remedy}`);
    }
    const { signal } = this.#activeTokens.getOrInsertComputed(id, () => new AbortController());
    setMaxListeners(0, signal);
    this.#timer ??= setInterval(() => {
      for (const activeId of this.#activeTokens.keys()) void this.#recheckToken(activeId);
    }, RECHECK_INTERVAL_MS).unref();
    return { ...storedToken.token, signal };
  }

  [Symbol.dispose](): void {
    clearInterval(this.#timer);
    this.#timer = undefined;
  }

  /** Detects expiry, and revocation by another process. A failed read is retried at the next interval. */
  async #recheckToken(id: string): Promise<void> {
    try {
      const storedToken = await this.#readToken(id);
      if (!storedToken) this.#abortToken(id, 'was revoked');
      else if (this.#hasExpired(storedToken.token)) this.#abortToken(id, 'has expired');
    } catch (error) {
      if (error instanceof Refusal) this.#abortToken(id, 'file is corrupt');
    }
  }

  #abortToken(id: string, reason: string): void {
    this.#activeTokens.get(id)?.abort(new Refusal('FORBIDDEN', `The token ${reason}.`));
    this.#activeTokens.delete(id);
  }

  #hasExpired({ expires }: TokenInfo): boolean {
    return expires !== null && !(Date.parse(expires) > this.#getTimeMs());
  }

  #getPath(id: string): string {
    return join(this.#directory, `${id}.json`);
  }

  async #readToken(id: string): Promise<StoredToken | undefined> {
    if (!ID_PATTERN.test(id)) return undefined;
    const bytes = await readFile(this.#getPath(id)).catch(createEnoentHandler(undefined));
    return bytes && parseTokenFile(bytes.toString(), this.#getPath(id));
  }
}
