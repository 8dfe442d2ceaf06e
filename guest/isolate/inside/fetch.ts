import type { FetchRequest, FetchResponse } from '../bridge.ts';
import type { AbortSignal } from './abort.ts';
import { TextDecoder, TextEncoder, toBytes, toText } from './encoding.ts';
import { callHost, awaitTaskWithStack } from './host.ts';
import { PairList, toPairs } from './pairs.ts';
import { URLSearchParams } from './url.ts';

function normalizeName(name: unknown): string {
  const text = toText(name);
  if (!/^[\w!#$%&'*+.^`|~-]+$/.test(text)) throw new TypeError(`${JSON.stringify(text)} is an invalid header name.`);
  return text.toLowerCase();
}

function normalizeValue(value: unknown): string {
  const text = toText(value).replace(/^[\t\n\r ]+|(?<![\t\n\r ])[\t\n\r ]+$/g, '');
  if (/[\0\n\r\u0100-\uffff]/.test(text)) throw new TypeError(`${JSON.stringify(text)} is an invalid header value.`);
  return text;
}

export class Headers extends PairList {
  readonly #values = new Map<string, string[]>();

  constructor(init: object = {}) {
    super();
    for (const [name, value] of toPairs(init)) this.append(name, value);
  }

  append(name: unknown, value: unknown): void {
    this.#values.set(normalizeName(name), [...(this.#values.get(normalizeName(name)) ?? []), normalizeValue(value)]);
  }

  set(name: unknown, value: unknown): void {
    this.#values.set(normalizeName(name), [normalizeValue(value)]);
  }

  delete(name: unknown): void {
    this.#values.delete(normalizeName(name));
  }

  has(name: unknown): boolean {
    return this.#values.has(normalizeName(name));
  }

  get(name: unknown): string | null {
    return this.#values.get(normalizeName(name))?.join(normalizeName(name) === 'cookie' ? '; ' : ', ') ?? null;
  }

  getSetCookie(): string[] {
    return [...(this.#values.get('set-cookie') ?? [])];
  }

  *entries(): IterableIterator<[string, string]> {
    for (const name of [...this.#values.keys()].sort()) {
      for (const value of name === 'set-cookie' ? this.getSetCookie() : [this.get(name) ?? '']) yield [name, value];
    }
  }
}

/** Returns `body` as bytes, and sets its default Content-Type unless `headers` has one. */
function encodeBody(body: unknown, headers: Headers): Uint8Array | undefined {
  if (body === undefined || body === null) return undefined;
  if (body instanceof ArrayBuffer || ArrayBuffer.isView(body)) return toBytes(body);
  const mediaType = body instanceof URLSearchParams ? 'application/x-www-form-urlencoded' : 'text/plain';
  if (!headers.has('content-type')) headers.set('content-type', `${mediaType};charset=UTF-8`);
  return new TextEncoder().encode(body);
}

interface ResponseInit {
  status?: number;
  statusText?: string;
  headers?: object;
}

const bodyReaders = new WeakMap<Response, () => Promise<Uint8Array>>();

export class Response {
  readonly status: number;
  readonly statusText: string;
  readonly ok: boolean;
  readonly headers: Headers;
  readonly url: string = '';
  readonly redirected: boolean = false;

  constructor(body?: unknown, { status = 200, statusText = '', headers }: ResponseInit = {}) {
    // Web IDL converts `status` to an unsigned short.
    this.status = status & 0xffff;
    this.statusText = toText(statusText);
    if (this.status < 200 || this.status > 599) throw new RangeError(`status must be from 200 to 599, not ${status}.`);
    if (/[^\t\x20-\x7e\x80-\xff]/.test(this.statusText))
      throw new TypeError(`statusText ${JSON.stringify(this.statusText)} has an invalid character.`);
    if (body !== undefined && body !== null && [204, 205, 304].includes(this.status)) {
      throw new TypeError(`A response with status ${this.status} cannot have a body.`);
    }
    this.ok = this.status < 300;
    this.headers = new Headers(headers);
    const bytes = encodeBody(body, this.headers) ?? new Uint8Array();
    bodyReaders.set(this, () => Promise.resolve(bytes));
  }

  static json(value: unknown, init: ResponseInit = {}): Response {
    const headers = new Headers(init.headers);
    if (!headers.has('content-type')) headers.set('content-type', 'application/json');
    const text = JSON.stringify(value) as string | undefined;
    if (text === undefined) throw new TypeError(`A value of type ${typeof value} is not JSON serializable.`);
    return new Response(text, { ...init, headers });
  }

  get bodyUsed(): boolean {
    return !bodyReaders.has(this);
  }

  #takeBodyReader(): () => Promise<Uint8Array> {
    const readBody = bodyReaders.get(this);
    if (!readBody) throw new TypeError('The body has already been read.');
    bodyReaders.delete(this);
    return readBody;
  }

  clone(): Response {
    const readBody = this.#takeBodyReader();
    let bytesPromise: Promise<Uint8Array> | undefined;
    const copy = createResponse(this);
    for (const response of [this, copy])
      bodyReaders.set(response, async () => (await (bytesPromise ??= readBody())).slice());
    return copy;
  }

  async bytes(): Promise<Uint8Array> {
    return this.#takeBodyReader()();
  }

  async arrayBuffer(): Promise<ArrayBufferLike> {
    return (await this.bytes()).buffer;
  }

  async text(): Promise<string> {
    return new TextDecoder().decode(await this.bytes());
  }

  async json(): Promise<unknown> {
    return JSON.parse(await this.text());
  }
}

/** Bypasses the constructor's validation: a server may send a status above 599. */
function createResponse({ status, statusText, headers, url, redirected }: Response | FetchResponse): Response {
  const isOk = status >= 200 && status < 300;
  return Object.assign(new Response(null, { headers }), { status, statusText, ok: isOk, url, redirected });
}

interface RequestInit extends Partial<Pick<FetchRequest, 'method' | 'redirect'>> {
  headers?: object;
  body?: unknown;
  signal?: AbortSignal | null;
}

export async function fetch(url: unknown, init: RequestInit = {}): Promise<Response> {
  const { method = 'GET', redirect = 'follow', signal } = init;
  signal?.throwIfAborted();
  const headers = new Headers(init.headers);
  const body = encodeBody(init.body, headers);
  const request = { url: toText(url), method, redirect, headers: [...headers] };
  const taskId = body ? callHost('startFetch', request, body) : callHost('startFetch', request);
  signal?.addEventListener('abort', () => callHost('abortFetch', taskId));
  const rethrowAbortReason = (error: unknown): never => {
    signal?.throwIfAborted();
    throw error;
  };

  const responseHead = await awaitTaskWithStack<FetchResponse>(taskId).catch(rethrowAbortReason);
  const response = createResponse(responseHead);
  bodyReaders.set(response, () =>
    awaitTaskWithStack<Uint8Array>(callHost('readBody', taskId)).catch(rethrowAbortReason),
  );
  return response;
}
