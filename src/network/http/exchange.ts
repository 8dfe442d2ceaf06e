import { Transform } from 'node:stream';
import zlib from 'node:zlib';
import type { Redaction } from '../../common/redaction/redactor.ts';
import { isLoopback } from '../../policy/network/address-classes.ts';
import { formatTarget, type Target } from '../../policy/network/destination.ts';
import type { ConnectionTracker } from '../connection-tracker.ts';
import { getHeadersSize, getHeaderTokens, getHeaderValues, type HeaderList, omitHeaders } from './headers.ts';
import { checkRequest } from './request-checker.ts';
import type { SecretBindings, SecretInjector } from './secret-injector.ts';

/** The destination and shared state of the requests on one intercepted connection. */
export interface RelayContext {
  readonly target: Target;
  /** Whether the server is reached over verified TLS. */
  readonly isSecure: boolean;
  readonly tracker: ConnectionTracker;
  readonly secretBindings: SecretBindings;
  readonly countRequest: () => void;
}

/** Limits the window to 8 MB (RFC 9659). By default a frame could make each decoder allocate 128 MB. */
const ZSTD_OPTIONS = { params: { [zlib.constants.ZSTD_d_windowLogMax]: 23 } };

const DECODER_FACTORIES = new Map<string, () => Transform>([
  ['gzip', () => zlib.createGunzip()],
  ['x-gzip', () => zlib.createGunzip()],
  ['deflate', () => zlib.createInflate()],
  ['br', () => zlib.createBrotliDecompress()],
  ['zstd', () => zlib.createZstdDecompress(ZSTD_OPTIONS)],
]);

const HOP_BY_HOP_HEADERS = [
  'connection',
  'keep-alive',
  'proxy-connection',
  'proxy-authorization',
  'transfer-encoding',
  'upgrade',
  'http2-settings',
  'expect', // handled by Node's HTTP server
];
/** These request headers would allow the server to use an encoding that cannot be redacted. */
const UNSUPPORTED_ENCODING_HEADERS = ['sec-websocket-extensions', 'grpc-accept-encoding', 'available-dictionary'];

/** Returns the headers to send to the server. Pseudo-headers contain the URL, so no secret is injected into them. */
function prepareRequestHeaders(headers: HeaderList, injector: SecretInjector): HeaderList {
  if (!injector.isActive) return omitHeaders(headers, HOP_BY_HOP_HEADERS);
  const filterEncodings = (acceptEncoding: string): string =>
    acceptEncoding
      .split(',')
      .filter((coding) => DECODER_FACTORIES.has(coding.replace(/;.*/, '').trim().toLowerCase()))
      .join(',')
      .trim() || 'identity';
  return omitHeaders(headers, [...HOP_BY_HOP_HEADERS, ...UNSUPPORTED_ENCODING_HEADERS]).map(([name, value]) => {
    if (name.toLowerCase() === 'accept-encoding') return [name, filterEncodings(value)];
    return [name, name.startsWith(':') ? value : injector.injectSecrets(value)];
  });
}

/** Creates a pass-through stream that counts its bytes against the limit of `tracker`. */
export const createByteMeter = (tracker: ConnectionTracker): Transform =>
  new Transform({
    transform(chunk: Buffer, _encoding, done) {
      try {
        tracker.countBytes(chunk.length);
      } catch (error) {
        done(error as Error);
        return;
      }
      done(null, chunk);
    },
  });

function createRedactor(redaction: Redaction): Transform {
  const redactor = redaction.createStream();
  return new Transform({
    transform: (chunk: Buffer, _encoding, done) => done(null, redactor.push(chunk)),
    flush: (done) => done(null, redactor.end()),
  });
}

/** One request of any HTTP version, and its response. */
export class Exchange {
  /** The headers to send to the server. */
  readonly requestHeaders: HeaderList;
  readonly injector: SecretInjector;
  readonly #tracker: ConnectionTracker;

  /** Checks and counts the request. Throws DeniedError. */
  constructor(context: RelayContext, method: string, path: string, headers: HeaderList) {
    const { target, isSecure, tracker, secretBindings } = context;
    const hosts = new Set([...getHeaderValues(headers, ':authority'), ...getHeaderValues(headers, 'host')]);
    checkRequest(target, method, path, [...hosts]);
    context.countRequest();
    tracker.countBytes(path.length + getHeadersSize(headers));
    const canInject = isSecure || isLoopback(target.host);
    this.#tracker = tracker;
    this.injector = secretBindings.createInjector(target, canInject);
    this.requestHeaders = prepareRequestHeaders(headers, this.injector);
    for (const name of this.injector.injectedNames)
      tracker.emitEvent({ type: 'secret', target: formatTarget(target), name });
    if (canInject) return;
    const dryRunInjector = secretBindings.createInjector(target, true);
    prepareRequestHeaders(headers, dryRunInjector);
    for (const name of dryRunInjector.injectedNames) {
      const hint = `${name} was not injected into a plain HTTP request, so the server received its placeholder. Use https.`;
      tracker.reportDenial(formatTarget(target), { rule: 'secrets: verified TLS only', hint });
    }
  }

  redactHeaders(headers: HeaderList): HeaderList {
    return headers.map(([name, value]) =>
      name === ':status' ? [name, value] : [this.injector.redactText(name), this.injector.redactText(value)],
    );
  }

  /** Returns the response headers to send to the job, and the body's transforms. Throws for an unsupported encoding. */
  prepareResponse(method: string, status: number, headers: HeaderList, isEndStream = false) {
    const { isActive, redaction } = this.injector;
    const isEmpty = isEndStream || getHeaderValues(headers, 'content-length')[0] === '0';
    const hasBody = !isEmpty && method !== 'HEAD' && status !== 204 && status !== 304;
    const codings = [...(isActive ? ['content-encoding'] : []), 'transfer-encoding']
      .flatMap((name) => getHeaderTokens(headers, name))
      .filter((coding) => hasBody && coding !== 'identity' && coding !== 'chunked');
    const decoders = codings.reverse().flatMap((coding) => DECODER_FACTORIES.get(coding) ?? []);
    const isGrpcCompressed = getHeaderTokens(headers, 'grpc-encoding').some((coding) => coding !== 'identity');
    if ((isActive && hasBody && isGrpcCompressed) || decoders.length < codings.length || codings.length > 3) {
      throw new Error('the response body has an unsupported encoding, so secrets cannot be redacted');
    }
    const staleHeaders = isActive && codings.length > 0 ? ['content-encoding', 'content-length'] : [];
    this.#tracker.countBytes(getHeadersSize(headers));
    return {
      headers: this.redactHeaders(omitHeaders(headers, [...HOP_BY_HOP_HEADERS, ...staleHeaders])),
      transforms: [...decoders.map((factory) => factory()), createByteMeter(this.#tracker), createRedactor(redaction)],
    };
  }
}
