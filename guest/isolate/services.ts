/** Host operations behind the isolate's globals. Each session has its own instance, and every argument is untrusted. */
import { Console } from 'node:console';
import { randomBytes, randomUUID } from 'node:crypto';
import { Writable } from 'node:stream';
import { inspect, TextDecoder } from 'node:util';
import { writeFully } from '../javascript/channel.ts';
import { INSPECT_OPTIONS } from '../javascript/values.ts';
import { type ValuePreview, type Pairs, URL_PARTS, type UrlParts } from './bridge.ts';
import { createReplica } from './value-replica.ts';

const MAX_DECODERS = 1000;
const MAX_RANDOM_BYTES = 65_536;
const CONSOLE_METHODS = ['log', 'error', 'dir', 'table'] as const;

const getUrlParts = (url: URL): UrlParts => Object.fromEntries(URL_PARTS.map((part) => [part, url[part]])) as UrlParts;

function printToConsole(method: (typeof CONSOLE_METHODS)[number], args: ValuePreview[], indentWidth: number): void {
  if (!CONSOLE_METHODS.includes(method)) throw new TypeError(`Unknown console method "${method}".`);
  let text = '';
  const sink = new Writable({
    decodeStrings: false,
    write(chunk: string, _encoding, callback) {
      text += chunk;
      callback();
    },
  });
  const formatter = new Console({ stdout: sink, ignoreErrors: false, colorMode: false });
  formatter[method](...(args.map(createReplica) as [unknown]));
  const indentation = ' '.repeat(Math.min(indentWidth, 200));
  writeFully(
    method === 'error' ? 2 : 1,
    indentation ? indentation + text.replace(/\n(?!$)/g, `\n${indentation}`) : text,
  );
}

export interface DecodeOptions {
  id: number;
  encoding: string;
  fatal: boolean;
  ignoreBOM: boolean;
  stream: boolean;
}

export function createServices() {
  /** Decoders with an unfinished stream, by id. */
  const decoders = new Map<number, TextDecoder>();
  return {
    printToConsole,
    writeOutput: (fd: number, text: string) => writeFully(fd === 2 ? 2 : 1, text),
    inspectPreview: (preview: ValuePreview) => inspect(createReplica(preview), INSPECT_OPTIONS),
    atob: (text: string) => atob(text),
    btoa: (text: string) => btoa(text),
    createUuid: () => randomUUID(),
    getRandomBytes(length: number): Uint8Array {
      if (length <= MAX_RANDOM_BYTES) return new Uint8Array(randomBytes(length));
      throw new DOMException(
        `Requested ${length} random bytes; the limit is ${MAX_RANDOM_BYTES}.`,
        'QuotaExceededError',
      );
    },
    encodeText: (text: string) => new TextEncoder().encode(text),
    resolveEncoding: (label: string) => new TextDecoder(label).encoding,
    decodeText({ id, encoding, fatal, ignoreBOM, stream }: DecodeOptions, bytes: Uint8Array): string {
      const decoder = decoders.get(id) ?? new TextDecoder(encoding, { fatal, ignoreBOM });
      decoders.delete(id);
      if (stream && decoders.size >= MAX_DECODERS)
        throw new RangeError(`Reached the limit of ${MAX_DECODERS} unfinished TextDecoder streams.`);
      if (stream) decoders.set(id, decoder);
      return decoder.decode(bytes, { stream });
    },
    parseUrl: (text: string, base: string | null) => getUrlParts(new URL(text, base ?? undefined)),
    setUrlPart(href: string, part: keyof UrlParts, value: string): UrlParts {
      if (!URL_PARTS.includes(part)) throw new TypeError(`Unknown URL part "${part}".`);
      return getUrlParts(Object.assign(new URL(href), { [part]: value }));
    },
    parseQuery: (text: string): Pairs => [...new URLSearchParams(text)],
    formatQuery: (pairs: Pairs) => new URLSearchParams(pairs).toString(),
  };
}

export type Services = ReturnType<typeof createServices>;
