import { createHash } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import tls from 'node:tls';
import { getErrorMessage, Refusal } from '../../common/protocol/refusal.ts';
import { SANDBOX_RUNTIME_DIRECTORY } from '../../policy/generated-files.ts';
import type { NetworkSetup } from '../../policy/network/network-setup.ts';

/** The CA bundle paths of Debian, Fedora, SUSE, and Alpine or macOS. */
const SYSTEM_BUNDLE_PATHS = [
  '/etc/ssl/certs/ca-certificates.crt',
  '/etc/pki/tls/certs/ca-bundle.crt',
  '/etc/ssl/ca-bundle.pem',
  '/etc/ssl/cert.pem',
];

const BUNDLE_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/ca-bundle.pem`;
const ADDED_CAS_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/ca-added.pem`;
const JAVA_STORE_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/ca-bundle.jks`;
const WGETRC_PATH = `${SANDBOX_RUNTIME_DIRECTORY}/wgetrc`;

/** Each variable replaces a tool's entire trust store. */
const BUNDLE_VARIABLES = [
  'SSL_CERT_FILE', // OpenSSL, and therefore Python and Ruby; also Go and uv
  'CURL_CA_BUNDLE',
  'GIT_SSL_CAINFO',
  'REQUESTS_CA_BUNDLE',
  'PIP_CERT',
  'npm_config_cafile', // npm ignores NODE_EXTRA_CA_CERTS if an npmrc sets cafile
  'CARGO_HTTP_CAINFO',
  'AWS_CA_BUNDLE',
  'DENO_CERT',
  'GRPC_DEFAULT_SSL_ROOTS_FILE_PATH',
];

/** Returns the base64 body of each certificate in `pem`. Ignores other content, such as a private key. */
const parseCertificates = (pem: string): string[] =>
  [...pem.matchAll(/-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----/g)].map(([, body = '']) =>
    body.replace(/\s/g, ''),
  );

const formatPem = (certificate: string): string =>
  `-----BEGIN CERTIFICATE-----\n${certificate.replace(/.{1,64}/g, '$&\n')}-----END CERTIFICATE-----\n`;

/** Encodes a JKS keystore, the Java format whose certificates can be read without a password. */
function encodeJavaKeyStore(certificates: readonly string[]): Buffer {
  const encodeInteger = (value: number, byteCount: number): Buffer =>
    Buffer.from(value.toString(16).padStart(byteCount * 2, '0'), 'hex');
  const encodePrefixedBytes = (bytes: Buffer, prefixBytes: number): Buffer[] => [
    encodeInteger(bytes.length, prefixBytes),
    bytes,
  ];
  const [JKS_MAGIC, JKS_VERSION, TRUSTED_CERT_TAG] = [0xfeedfeed, 2, 2];
  const entries = certificates.flatMap((certificate, index) => [
    encodeInteger(TRUSTED_CERT_TAG, 4),
    ...encodePrefixedBytes(Buffer.from(`ca${index}`), 2),
    encodeInteger(0, 8),
    ...encodePrefixedBytes(Buffer.from('X.509'), 2),
    ...encodePrefixedBytes(Buffer.from(certificate, 'base64'), 4),
  ]);
  const header = [JKS_MAGIC, JKS_VERSION, certificates.length].map((value) => encodeInteger(value, 4));
  const body = Buffer.concat([...header, ...entries]);
  // The JKS checksum, with Java's default password.
  const checksum = createHash('sha1').update(Buffer.from('changeit', 'utf16le').swap16()).update('Mighty Aphrodite');
  return Buffer.concat([body, checksum.update(body).digest()]);
}

async function readCaFile(path: string): Promise<string[]> {
  try {
    const certificates = parseCertificates(await readFile(path, 'latin1'));
    if (certificates.length === 0) throw new Error('the file contains no PEM certificate');
    return certificates;
  } catch (error) {
    throw new Refusal('INVALID_REQUEST', `network.caFiles: cannot use ${path}: ${getErrorMessage(error)}`);
  }
}

/** Returns no certificates if `path` is unreadable. Node and OpenSSL also ignore such a file. */
const readOptionalCaFile = (path: string | undefined): Promise<string[]> =>
  readFile(path ?? '', 'latin1').then(parseCertificates, () => []);

type CaLists = Record<'systemCas' | 'addedCas', string[]>;

/** `addedCas` are `configuredCas`, and those from the CA variables in `env` that the system does not already trust. */
async function readCaLists(configuredCas: readonly string[], env: NodeJS.ProcessEnv): Promise<CaLists> {
  const bundles = await Promise.all(SYSTEM_BUNDLE_PATHS.map(readOptionalCaFile));
  const systemCas = bundles.find((bundle) => bundle.length > 0) ?? tls.rootCertificates.flatMap(parseCertificates);
  const envBundles = await Promise.all([env.NODE_EXTRA_CA_CERTS, env.SSL_CERT_FILE].map(readOptionalCaFile));
  const envCas = new Set(envBundles.flat()).difference(new Set(systemCas));
  return { systemCas, addedCas: [...new Set([...configuredCas, ...envCas])] };
}

/** The CAs that the daemon trusts: the system's, and those that the operator configured. */
export class TrustStore {
  readonly #getCaLists: () => Promise<CaLists>;
  #contextPromise: Promise<tls.SecureContext> | undefined;

  private constructor(configuredCas: readonly string[], env: NodeJS.ProcessEnv) {
    let caListsPromise: Promise<CaLists> | undefined;
    this.#getCaLists = () => (caListsPromise ??= readCaLists(configuredCas, env));
  }

  static async load(caFiles: readonly string[], env: NodeJS.ProcessEnv): Promise<TrustStore> {
    return new TrustStore((await Promise.all(caFiles.map(readCaFile))).flat(), env);
  }

  getSecureContext(): Promise<tls.SecureContext> {
    return (this.#contextPromise ??= this.#getCaLists().then(({ systemCas, addedCas }) =>
      tls.createSecureContext({ ca: [...addedCas, ...systemCas].map(formatPem) }),
    ));
  }

  /** Returns the variables and files that add these CAs and `extraCaPem` to a sandbox. Empty if no CA is added. */
  async createNetworkSetup(extraCaPem = ''): Promise<NetworkSetup> {
    const caLists = await this.#getCaLists();
    const addedCas = [...parseCertificates(extraCaPem), ...caLists.addedCas];
    if (addedCas.length === 0) return { env: {}, files: [] };
    const allCas = [...addedCas, ...caLists.systemCas];
    return {
      env: {
        ...Object.fromEntries(BUNDLE_VARIABLES.map((name) => [name, BUNDLE_PATH])),
        NODE_EXTRA_CA_CERTS: ADDED_CAS_PATH,
        SYSTEM_WGETRC: WGETRC_PATH,
        JAVA_TOOL_OPTIONS: `-Djavax.net.ssl.trustStore=${JAVA_STORE_PATH}`,
      },
      files: [
        { path: BUNDLE_PATH, content: Buffer.from(allCas.map(formatPem).join('')) },
        { path: ADDED_CAS_PATH, content: Buffer.from(addedCas.map(formatPem).join('')) },
        { path: JAVA_STORE_PATH, content: encodeJavaKeyStore(allCas) },
        { path: WGETRC_PATH, content: Buffer.from(`ca_certificate = ${BUNDLE_PATH}\n`) },
      ],
    };
  }
}
