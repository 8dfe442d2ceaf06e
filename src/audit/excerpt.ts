import { createHmac } from 'node:crypto';
import { MAX_SECRET_BYTES } from '../common/protocol/wire.ts';
import type { AuditEvent } from './events.ts';
import { MAX_RECORD_BYTES } from './record.ts';
import { redactArguments, redactProperty } from './record-redaction.ts';

export type Redact = (text: string) => string;

interface CaptureOptions {
  readonly redact: Redact;
  /** True stores all content, false none, and undefined only commands. */
  readonly captureContent: boolean | undefined;
  readonly hashKey: Buffer;
}

/** Content that is stored as redacted text by default. Any other key is stored as a digest. */
const COMMAND_KEYS: ReadonlySet<string> = new Set(['argv', 'shell', 'code', 'params', 'request', 'changes', 'line']);
/** The request parameters that carry data rather than a command. */
const DATA_PARAMETERS = ['stdin', 'input', 'arguments', 'error'];

const MAX_FIELD_LENGTH = 4096;
const MAX_DEPTH = 32;
/** Bytes reserved for the fields that `chainRecord` adds. */
const ENVELOPE_BYTES = 512;
/**
 * How far redaction reads past the truncation point, so that an excerpt never ends with a secret's prefix. A secret's
 * longest encoding is JSON's, at six characters per byte.
 */
const LOOKAHEAD_CHARACTERS = 6 * MAX_SECRET_BYTES;

/** Fields exempt from redaction: the daemon generates them, and their values resemble credentials. */
const IDENTIFIER_FIELDS: ReadonlySet<string> = new Set([
  ...['type', 'runId', 'sandbox', 'approval', 'tokenId', 'outcome', 'backend', 'occurred', 'day', 'traceId', 'spanId'],
  ...['policyHash', 'manifestHash', 'configHash', 'fingerprint', 'before', 'after', 'keptHash'],
]);

/** Makes a redacted copy of a value, truncated to `maxLength`. */
export class Excerpt {
  isTruncated = false;
  #remainingCharacters: number;
  readonly #redact: Redact;
  /** Needed because a job can convert a numeric secret to a number. */
  readonly #shouldRedactNumbers: boolean;

  constructor(maxLength: number, redact: Redact, shouldRedactNumbers = false) {
    this.#shouldRedactNumbers = shouldRedactNumbers;
    this.#remainingCharacters = maxLength;
    this.#redact = redact;
  }

  copyValue(value: unknown, depth = 0): unknown {
    this.#remainingCharacters -= 4;
    if (typeof value === 'string') return this.#copyText(value);
    if (typeof value === 'number' && this.#shouldRedactNumbers) {
      const redactedText = this.#redact(String(value));
      return redactedText === String(value) ? value : redactedText;
    }
    if (typeof value !== 'object' || value === null) return value;
    if (Array.isArray(value)) {
      const items: unknown[] = [];
      for (const item of value) {
        if (this.#isFull(depth)) break;
        items.push(this.copyValue(item, depth + 1));
      }
      return items.length > 1 && items.every((item) => typeof item === 'string') ? redactArguments(items) : items;
    }
    const entries: [string, unknown][] = [];
    for (const key of Object.keys(value)) {
      if (this.#isFull(depth)) break;
      const name = this.#copyText(key);
      entries.push([name, redactProperty(name, this.copyValue((value as Record<string, unknown>)[key], depth + 1))]);
    }
    return Object.fromEntries(entries);
  }

  #isFull(depth: number): boolean {
    const isFull = this.#remainingCharacters <= 0 || depth >= MAX_DEPTH;
    this.isTruncated ||= isFull;
    return isFull;
  }

  #copyText(text: string): string {
    if (text === '') return text;
    const maxLength = Math.max(this.#remainingCharacters, 0);
    const isComplete = text.length <= maxLength + LOOKAHEAD_CHARACTERS;
    const redactedText = isComplete
      ? this.#redact(text)
      : this.#redact(text.slice(0, maxLength + LOOKAHEAD_CHARACTERS)).slice(0, -LOOKAHEAD_CHARACTERS);
    this.#remainingCharacters -= redactedText.length;
    if (isComplete && redactedText.length <= maxLength) return redactedText;
    this.isTruncated = true;
    return `${redactedText.slice(0, maxLength).toWellFormed()}…`;
  }
}

/** Uses an HMAC, so that a copy of the log does not permit a brute-force search for `value`. */
function computeDigest(value: unknown, hashKey: Buffer): { bytes: number; hmac: string } {
  const text = typeof value === 'string' ? value : JSON.stringify(value);
  return { bytes: Buffer.byteLength(text), hmac: createHmac('sha256', hashKey).update(text).digest('hex') };
}

const isMapping = (value: unknown): value is Record<string, unknown> =>
  typeof value === 'object' && value !== null && !Array.isArray(value);

const getVariableNames = (variables: unknown): string[] | undefined =>
  isMapping(variables) ? Object.keys(variables) : undefined;

/** An inline policy may be invalid, so only the variable names of its `env` are kept. */
function omitEnvValues(policy: unknown): unknown {
  if (!isMapping(policy)) return policy;
  const { env } = policy;
  return { ...policy, env: isMapping(env) ? { pass: env.pass, set: getVariableNames(env.set) } : undefined };
}

/** Returns `params` without the parameters that can carry credentials in an undetectable format. */
function omitCredentials(params: unknown, { captureContent, hashKey }: CaptureOptions): unknown {
  if (!isMapping(params)) return params;
  const [env, policy] = [getVariableNames(params.env), omitEnvValues(params.policy)];
  const storedFields: Record<string, unknown> = { ...params, env, policy };
  for (const key of DATA_PARAMETERS)
    if (!captureContent && params[key]) storedFields[key] = computeDigest(params[key], hashKey);
  return { ...storedFields, caller: undefined, token: undefined, value: undefined, data: undefined };
}

function captureEntries(content: object, maxLength: number, options: CaptureOptions): object {
  const { redact, captureContent, hashKey } = options;
  const storedFields: Record<string, unknown> = {};
  for (const [key, input] of Object.entries(content) as [string, unknown][]) {
    const value = key === 'params' || key === 'request' ? omitCredentials(input, options) : input;
    if (value === undefined || value === null || value === '') continue;
    if (!(captureContent ?? COMMAND_KEYS.has(key))) {
      storedFields[key] = computeDigest(value, hashKey);
      continue;
    }
    const excerpt = new Excerpt(maxLength, redact, true);
    const copiedValue = excerpt.copyValue(value);
    storedFields[key] = excerpt.isTruncated ? { start: copiedValue, ...computeDigest(value, hashKey) } : copiedValue;
  }
  return storedFields;
}

/** Returns the JSON to store for `event`: redacted, and truncated to fit in MAX_RECORD_BYTES. */
export function serializeEvent(event: AuditEvent, options: CaptureOptions, maxLength = MAX_FIELD_LENGTH): string {
  const storedFields: Record<string, unknown> = { type: event.type };
  for (const [key, value] of Object.entries(event) as [string, unknown][]) {
    if (value === undefined) continue;
    if (key === 'content') storedFields[key] = captureEntries(value as object, maxLength, options);
    else if (IDENTIFIER_FIELDS.has(key) && typeof value === 'string') storedFields[key] = value.slice(0, 128);
    else storedFields[key] = new Excerpt(maxLength, options.redact).copyValue(value);
  }
  const json = JSON.stringify(storedFields);
  const isWithinLimit = Buffer.byteLength(json) + ENVELOPE_BYTES <= MAX_RECORD_BYTES;
  return isWithinLimit ? json : serializeEvent(event, options, maxLength >> 2);
}
