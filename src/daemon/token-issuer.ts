import { getTokenDirectory, TokenStore } from '../access/tokens.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import { quoteText, formatSuggestion } from '../common/protocol/validation.ts';
import { loadConfig } from './config/schema.ts';

/** Implements `cordon token` on the token files, because the first owner has no token with which to call the daemon. */
export class TokenIssuer {
  readonly store: TokenStore;

  constructor(stateDir: string) {
    this.store = new TokenStore(getTokenDirectory(stateDir));
  }

  create(configFile: string, principal: string, lifetimeMs: number | undefined): ReturnType<TokenStore['create']> {
    const names = [...(loadConfig(configFile, false).value.principals?.keys() ?? [])];
    if (names.includes(principal)) return this.store.create(principal, lifetimeMs);
    const hint = formatSuggestion(principal, names) || ' Add it under "principals".';
    throw new Refusal('NOT_FOUND', `${configFile} has no principal ${quoteText(principal)}.${hint}`);
  }
}
