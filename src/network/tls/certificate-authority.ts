// This module is slow to load, so it is imported only when a policy first injects a secret.
import 'reflect-metadata';
import { KeyObject, randomUUID, webcrypto } from 'node:crypto';
import { isIP } from 'node:net';
import tls from 'node:tls';
import * as x509 from '@peculiar/x509';

const SIGNING_ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const DAY_MS = 86_400_000;
const MAX_CACHED_CONTEXTS = 256;

const getRelativeDate = (offsetDays: number): Date => new Date(Date.now() + offsetDays * DAY_MS);
const generateKeys = (isExtractable: boolean): Promise<webcrypto.CryptoKeyPair> =>
  webcrypto.subtle.generateKey(SIGNING_ALGORITHM, isExtractable, ['sign', 'verify']);

/** The CA for TLS interception at secrets' hosts. Its private key is non-extractable and exists only in memory. */
export class CertificateAuthority {
  readonly #keys: webcrypto.CryptoKeyPair;
  readonly #rootCertificate: x509.X509Certificate;
  readonly #contexts = new Map<string, { issuedAt: number; contextPromise: Promise<tls.SecureContext> }>();

  private constructor(keys: webcrypto.CryptoKeyPair, root: x509.X509Certificate) {
    this.#keys = keys;
    this.#rootCertificate = root;
  }

  static async create(): Promise<CertificateAuthority> {
    const keys = await generateKeys(false);
    const root = await x509.X509CertificateGenerator.createSelfSigned({
      name: `CN=Cordon gateway ${randomUUID()}`,
      keys,
      signingAlgorithm: SIGNING_ALGORITHM,
      // Fixed dates: the root is never reissued, so an incorrect clock at startup must not invalidate it.
      notBefore: new Date('2000-01-01'),
      notAfter: new Date('2099-12-31'),
      extensions: [
        new x509.BasicConstraintsExtension(true, 0, true),
        new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
        await x509.SubjectKeyIdentifierExtension.create(keys.publicKey),
      ],
    });
    return new CertificateAuthority(keys, root);
  }

  /** The root certificate in PEM format. */
  get certificate(): string {
    return `${this.#rootCertificate.toString('pem')}\n`;
  }

  getSecureContext(host: string): Promise<tls.SecureContext> {
    const entry = this.#contexts.get(host);
    if (entry && Math.abs(Date.now() - entry.issuedAt) < DAY_MS) return entry.contextPromise;
    if (this.#contexts.size >= MAX_CACHED_CONTEXTS) this.#contexts.clear();
    const contextPromise = this.issueCertificate([host]).then((identity) => tls.createSecureContext(identity));
    this.#contexts.set(host, { issuedAt: Date.now(), contextPromise });
    return contextPromise;
  }

  /** Returns a server key and a certificate for `hosts`, in PEM format. */
  async issueCertificate(hosts: readonly string[]): Promise<{ key: string; cert: string }> {
    const keys = await generateKeys(true);
    const certificate = await x509.X509CertificateGenerator.create({
      subject: 'O=Cordon gateway',
      issuer: this.#rootCertificate.subject,
      publicKey: keys.publicKey,
      signingKey: this.#keys.privateKey,
      signingAlgorithm: SIGNING_ALGORITHM,
      notBefore: getRelativeDate(-1),
      notAfter: getRelativeDate(30),
      // Python's strict verification requires all of these extensions.
      extensions: [
        new x509.BasicConstraintsExtension(false, undefined, true),
        new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
        new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
        new x509.SubjectAlternativeNameExtension(hosts.map((value) => ({ type: isIP(value) ? 'ip' : 'dns', value }))),
        await x509.AuthorityKeyIdentifierExtension.create(this.#keys.publicKey),
        await x509.SubjectKeyIdentifierExtension.create(keys.publicKey),
      ],
    });
    const key = KeyObject.from(keys.privateKey).export({ type: 'pkcs8', format: 'pem' });
    return { key, cert: certificate.toString('pem') };
  }
}
