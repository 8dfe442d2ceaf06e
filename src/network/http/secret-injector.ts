import { Redaction } from '../../common/redaction/redactor.ts';
import { matchesHost, type Destination, parseDestination, type Target } from '../../policy/network/destination.ts';
import { getSecretPlaceholder, type Secret } from '../../policy/secrets/grants.ts';

interface BoundSecret {
  readonly name: string;
  readonly placeholder: string;
  /** The value in latin1, since Node represents a header as one character per byte. */
  readonly headerValue: string;
  readonly hosts: readonly Destination[];
}

/** Replaces placeholders with secret values in one request's headers, and redacts the values in its response. */
export class SecretInjector {
  readonly injectedNames = new Set<string>();
  /** False if no secret is bound to the target host. Responses are redacted only if true. */
  readonly isActive: boolean;
  redaction: Redaction;
  readonly #secrets: readonly BoundSecret[];

  constructor(secrets: readonly BoundSecret[], redaction?: Redaction) {
    this.#secrets = secrets;
    this.isActive = redaction !== undefined;
    this.redaction = redaction ?? Redaction.createWithMasks([]);
  }

  injectSecrets(text: string): string {
    const [, scheme, encodedCredentials] = /^(basic +)([a-z0-9+/]+=*)$/i.exec(text) ?? [];
    if (scheme === undefined || encodedCredentials === undefined) return this.#replacePlaceholders(text);
    const credentials = Buffer.from(encodedCredentials, 'base64').toString('latin1');
    const injectedCredentials = this.#replacePlaceholders(credentials);
    if (injectedCredentials === credentials) return text;
    const injectedBase64 = Buffer.from(injectedCredentials, 'latin1').toString('base64');
    this.redaction = this.redaction.mergeWith(Redaction.createWithMasks([injectedBase64]));
    return scheme + injectedBase64;
  }

  redactText(text: string): string {
    return this.redaction.redactBytes(Buffer.from(text, 'latin1')).toString('latin1');
  }

  #replacePlaceholders(text: string): string {
    for (const { name, placeholder, headerValue } of this.#secrets) {
      if (text.includes(placeholder)) this.injectedNames.add(name);
      text = text.replaceAll(placeholder, () => headerValue);
    }
    return text;
  }
}

/** One sandbox's unrevealed secrets, with their placeholders and hosts. */
export class SecretBindings {
  readonly #secrets: readonly BoundSecret[];
  readonly #redaction: Redaction;

  constructor(secrets: readonly Secret[]) {
    const unrevealedSecrets = secrets.filter(({ reveal }) => !reveal);
    this.#redaction = Redaction.createWithMasks(unrevealedSecrets.map(({ value }) => value));
    this.#secrets = unrevealedSecrets.map(({ name, value, hosts }) => ({
      name,
      placeholder: getSecretPlaceholder(name),
      headerValue: Buffer.from(value).toString('latin1'),
      hosts: hosts.map(parseDestination),
    }));
  }

  /** Returns the entries of all secrets' `hosts` that match `target`. */
  findHostEntries(target: Target): Destination[] {
    return this.#secrets.flatMap(({ hosts }) => hosts.filter((entry) => matchesTarget(entry, target)));
  }

  /** If `canInject` is false, no secret is injected, but the response is still redacted. */
  createInjector(target: Target, canInject: boolean): SecretInjector {
    const matchingSecrets = this.#secrets.filter(({ hosts }) => hosts.some((entry) => matchesTarget(entry, target)));
    if (matchingSecrets.length === 0) return new SecretInjector([]);
    return new SecretInjector(canInject ? matchingSecrets : [], this.#redaction);
  }
}

const matchesTarget = (entry: Destination, { host, port }: Target): boolean =>
  [undefined, '*', port].includes(entry.port) && matchesHost(entry.hosts, host);
