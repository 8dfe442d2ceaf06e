import type { Vault } from '../access/vault.ts';
import { type KnownSecret, Redaction } from '../common/redaction/redactor.ts';
import { resolveSecrets } from '../policy/secrets/grants.ts';
import type { SecretGrants } from '../policy/secrets/schema.ts';

/** A shorter value would match ordinary text in every record. It is still redacted in the records of its own jobs. */
const MIN_SECRET_LENGTH = 6;
/** Every record is searched for every secret, so the oldest are dropped. */
const MAX_SECRETS = 256;

/** The secret values that this daemon has handled. They are redacted in every record, whichever job it describes. */
export class LoadedSecrets {
  redaction = Redaction.createWithLabels([]);
  #secrets: readonly KnownSecret[] = [];

  addSecret({ name, value }: KnownSecret): void {
    if (value.length < MIN_SECRET_LENGTH || this.#secrets.some((secret) => secret.value === value)) return;
    this.#secrets = [...this.#secrets, { name, value }].slice(-MAX_SECRETS);
    this.redaction = Redaction.createWithLabels(this.#secrets);
  }

  /** Call before the request is recorded. An unavailable secret is refused later, when the sandbox is created. */
  async loadGrants(grants: SecretGrants, vault: Vault): Promise<void> {
    for (const [name, grant] of Object.entries(grants)) {
      const [secret] = await resolveSecrets({ [name]: grant }, vault, process.env).catch(() => []);
      if (secret) this.addSecret(secret);
    }
  }
}
