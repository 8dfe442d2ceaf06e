import { createCipheriv, createDecipheriv, randomBytes, scrypt } from 'node:crypto';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { createEnoentHandler } from '../audit/segments.ts';
import { Mutex } from '../common/mutex.ts';
import { ignoreError, PrivateRefusal, Refusal } from '../common/protocol/refusal.ts';
import { MAX_SECRET_BYTES } from '../common/protocol/wire.ts';
import { writeStateFile } from '../os/state-file.ts';
import { secretNameSchema, type VaultConfig } from '../policy/secrets/schema.ts';

const MIN_KEY_FILE_BYTES = 16;

/** These parameters are fixed by format 1. They are never read from the file, where they could be weakened. */
const FORMAT_VERSION = 1;
const KDF_PARAMS = { N: 2 ** 16, r: 8, p: 1, maxmem: 2 ** 27 };
const CIPHER_ALGORITHM = 'aes-256-gcm';
const ASSOCIATED_DATA = Buffer.from(`cordon vault ${FORMAT_VERSION}`);

const bytesSchema = z.base64().transform((text) => Buffer.from(text, 'base64'));
const bytesShape = { salt: bytesSchema, nonce: bytesSchema, tag: bytesSchema, data: bytesSchema };
const envelopeSchema = z.object({ format: z.literal(FORMAT_VERSION), ...bytesShape });

interface SecretEntry {
  readonly value: string;
  /** ISO 8601. */
  readonly updated: string;
}

interface DerivedKey {
  readonly salt: Buffer;
  readonly bytes: Buffer;
}

interface VaultContents {
  readonly entries: ReadonlyMap<string, SecretEntry>;
  /** Undefined until the first secret is stored. */
  readonly key: DerivedKey | undefined;
}

const readOptionalFile = (path: string): Promise<Buffer | undefined> =>
  readFile(path).catch(createEnoentHandler(undefined));

/** An encrypted file of secret names and values. Only the daemon that owns the state directory writes it. */
export class Vault {
  readonly file: string;
  /** Must be hidden from every sandbox. Undefined if a passphrase is used. */
  readonly keyFile: string | undefined;
  readonly #passphrase: string;
  readonly #canCreateKeyFile: boolean;
  #contents: VaultContents | undefined;
  readonly #mutex = new Mutex();

  /** Performs no I/O: the file is loaded on first use. */
  constructor(stateDir: string, config: VaultConfig, env: NodeJS.ProcessEnv) {
    this.file = join(stateDir, 'vault.json');
    this.#passphrase = env.CORDON_VAULT_PASSPHRASE ?? '';
    this.keyFile = config.keyFile ?? (this.#passphrase ? undefined : join(stateDir, 'vault.key'));
    this.#canCreateKeyFile = config.keyFile === undefined;
  }

  get(name: string): Promise<string | undefined> {
    return this.#withContents(({ entries }) => entries.get(name)?.value);
  }

  list(): Promise<{ name: string; updated: string }[]> {
    return this.#withContents(({ entries }) =>
      [...entries].map(([name, { updated }]) => ({ name, updated })).sort((a, b) => (a.name < b.name ? -1 : 1)),
    );
  }

  async set(name: string, value: string): Promise<void> {
    const nameError = secretNameSchema.safeParse(name).error?.issues[0]?.message;
    if (nameError)
      throw new Refusal('INVALID_REQUEST', `${JSON.stringify(name)} is not a valid secret name: ${nameError}`);
    if (value === '' || value.includes('\0') || !value.isWellFormed()) {
      throw new Refusal('INVALID_REQUEST', `The value of ${name} must be a non-empty, well-formed string without NUL.`);
    }
    if (Buffer.byteLength(value) > MAX_SECRET_BYTES) {
      throw new Refusal('TOO_LARGE', `The value of ${name} exceeds the limit of ${MAX_SECRET_BYTES / 1024}KB.`);
    }
    await this.#withContents(({ entries, key }) =>
      this.#saveContents(new Map(entries).set(name, { value, updated: new Date().toISOString() }), key),
    );
  }

  remove(name: string): Promise<void> {
    return this.#withContents(({ entries, key }) => {
      const remainingEntries = new Map(entries);
      if (!remainingEntries.delete(name))
        throw new PrivateRefusal('NOT_FOUND', `The vault has no secret ${JSON.stringify(name)}.`);
      return this.#saveContents(remainingEntries, key);
    });
  }

  #withContents<T>(operation: (contents: VaultContents) => T | Promise<T>): Promise<T> {
    return this.#mutex.withLock(async () => operation((this.#contents ??= await this.#loadContents())));
  }

  async #loadContents(): Promise<VaultContents> {
    const fileBytes = await readOptionalFile(this.file);
    if (!fileBytes) return { entries: new Map(), key: undefined };
    const { salt, nonce, tag, data } = this.#parseEnvelope(fileBytes.toString());
    const key = await this.#deriveKey(salt);
    try {
      const decipher = createDecipheriv(CIPHER_ALGORITHM, key.bytes, nonce, { authTagLength: 16 });
      decipher.setAAD(ASSOCIATED_DATA).setAuthTag(tag);
      const text = Buffer.concat([decipher.update(data), decipher.final()]).toString();
      return { entries: new Map(JSON.parse(text) as [string, SecretEntry][]), key };
    } catch {
      const source = this.keyFile ?? 'CORDON_VAULT_PASSPHRASE';
      throw this.#createUnreadableError(`the key from ${source} is incorrect, or the file has been modified`);
    }
  }

  #parseEnvelope(text: string): z.output<typeof envelopeSchema> {
    const parsedJson = ignoreError(() => JSON.parse(text) as { format?: unknown } | null);
    const envelope = envelopeSchema.safeParse(parsedJson).data;
    if (envelope) return envelope;
    if (typeof parsedJson?.format === 'number' && parsedJson.format !== FORMAT_VERSION)
      throw this.#createUnreadableError(`the format version is ${parsedJson.format}, expected ${FORMAT_VERSION}`);
    const remedy = 'Restore it from a backup, or remove it and set each secret again';
    throw this.#createUnreadableError(`the file is corrupt. ${remedy}`);
  }

  async #saveContents(entries: ReadonlyMap<string, SecretEntry>, existingKey: DerivedKey | undefined): Promise<void> {
    const key = existingKey ?? (await this.#createKey());
    const nonce = randomBytes(12);
    const cipher = createCipheriv(CIPHER_ALGORITHM, key.bytes, nonce).setAAD(ASSOCIATED_DATA);
    const data = Buffer.concat([cipher.update(JSON.stringify([...entries])), cipher.final()]);
    const fields = Object.entries({ salt: key.salt, nonce, tag: cipher.getAuthTag(), data });
    const encodedFields = Object.fromEntries(fields.map(([name, field]) => [name, field.toString('base64')]));
    writeStateFile(this.file, { format: FORMAT_VERSION, ...encodedFields });
    this.#contents = { entries, key };
  }

  async #createKey(): Promise<DerivedKey> {
    // An empty key file is from an interrupted write and has encrypted nothing, so it is replaced.
    if (this.keyFile && this.#canCreateKeyFile && !(await readOptionalFile(this.keyFile))?.length) {
      await mkdir(dirname(this.keyFile), { recursive: true, mode: 0o700 });
      await writeFile(this.keyFile, `${randomBytes(32).toString('hex')}\n`, { mode: 0o600, flush: true });
    }
    return this.#deriveKey(randomBytes(16));
  }

  async #deriveKey(salt: Buffer): Promise<DerivedKey> {
    const keyMaterial = this.keyFile ? await this.#readKeyFile(this.keyFile) : this.#passphrase.normalize();
    return new Promise((resolve, reject) => {
      scrypt(keyMaterial, salt, 32, KDF_PARAMS, (error, bytes) => (error ? reject(error) : resolve({ salt, bytes })));
    });
  }

  async #readKeyFile(path: string): Promise<Buffer> {
    const keyMaterial = await readOptionalFile(path);
    if (!keyMaterial) {
      const hint = this.#canCreateKeyFile ? '. To use a passphrase, start the daemon with CORDON_VAULT_PASSPHRASE' : '';
      throw this.#createUnreadableError(`the key file ${path} is missing${hint}`);
    }
    if (keyMaterial.length < MIN_KEY_FILE_BYTES) {
      throw this.#createUnreadableError(`the key file ${path} has fewer than ${MIN_KEY_FILE_BYTES} bytes`);
    }
    return keyMaterial;
  }

  #createUnreadableError(cause: string): Refusal {
    return new PrivateRefusal('FORBIDDEN', `Cannot open the vault ${this.file}: ${cause}.`);
  }
}
