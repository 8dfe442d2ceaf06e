import { type CredentialSpan, findCredentials, isCredentialName } from '../common/redaction/credentials.ts';
import { mapText, Redaction } from '../common/redaction/redactor.ts';

const REPLACEMENT = '[redacted]';
const LABEL_PATTERN = /^(?:\w+ )?\[redacted[^\]]*\]$/;

function replaceSpans(text: string, spans: readonly CredentialSpan[]): string {
  let [redactedText, offset] = ['', 0];
  for (const { start, end } of spans) {
    redactedText += text.slice(offset, start) + REPLACEMENT;
    offset = end;
  }
  return redactedText + text.slice(offset);
}

/** Redacts credentials that only a preceding argument identifies, as in `['curl', '-u', 'name:password']`. */
export function redactArguments(argv: readonly string[]): string[] {
  const spans = findCredentials(argv.join(' '));
  let offset = 0;
  return argv.map((argument) => {
    const start = offset;
    offset += argument.length + 1;
    // The value of an option is the rest of its argument, including spaces.
    const firstSpan = spans.find((span) => span.start >= start && span.start < offset - 1);
    return firstSpan ? argument.slice(0, firstSpan.start - start) + REPLACEMENT : argument;
  });
}

/** Redacts a value that only its key identifies, as in `{ password: 'text' }`. */
export function redactProperty(key: string, value: unknown): unknown {
  const isRedactable = typeof value === 'number' || (typeof value === 'string' && !LABEL_PATTERN.test(value));
  return isRedactable && isCredentialName(key) ? REPLACEMENT : value;
}

/** Redaction for the daemon log and the audit log, which outlive the job and have more readers than its result. */
export class RecordRedaction {
  readonly #patterns: readonly RegExp[];

  /** `patterns` are from the configuration's `redact` key. */
  constructor(patterns: readonly RegExp[] = []) {
    this.#patterns = patterns;
  }

  /** `secretRedaction` redacts the secrets of the job that the record describes. */
  redactText(text: string, secretRedaction = Redaction.createWithLabels([])): string {
    const labelledText = secretRedaction.redactText(text);
    const redactedText = replaceSpans(labelledText, findCredentials(labelledText));
    const replaceMatch = (match: string): string => match && REPLACEMENT;
    return this.#patterns.reduce((result, pattern) => result.replace(pattern, replaceMatch), redactedText);
  }

  redactJson<T>(value: T, secretRedaction = Redaction.createWithLabels([])): T {
    return mapText(value, (text) => this.redactText(text, secretRedaction));
  }
}
