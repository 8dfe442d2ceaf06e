import { escapeControlCharacters, toEscapedJson } from '../common/escape.ts';
import type { AuditRecord } from './record.ts';

const OMITTED_FIELDS: ReadonlySet<string> = new Set([
  ...['v', 'seq', 'time', 'type', 'running', 'prev', 'hash', 'content'],
  ...['policyHash', 'manifestHash', 'fingerprint', 'before', 'after', 'keptHash'],
]);

function formatValue(value: unknown, maxWidth: number): string {
  const text = typeof value === 'string' && /^[\w./:@-]+$/.test(value) ? value : toEscapedJson(value);
  return text.length > maxWidth ? `${text.slice(0, maxWidth).toWellFormed()}…` : text;
}

/** Formats fields as `name=value`, escaped for a terminal. Each value is truncated to `maxWidth` characters. */
export function formatFields(record: AuditRecord, maxWidth: number): string[] {
  const content = ('content' in record ? record.content : undefined) ?? {};
  return [...Object.entries(record).filter(([key]) => !OMITTED_FIELDS.has(key)), ...Object.entries(content)]
    .filter(([, value]) => value !== null)
    .map(([key, value]) => `${escapeControlCharacters(key)}=${formatValue(value, maxWidth)}`);
}

export function formatRecord(record: AuditRecord, maxWidth = 120): string {
  const prefix = escapeControlCharacters(`${record.time} #${record.seq} ${record.type}`);
  return [prefix, ...formatFields(record, maxWidth)].join(' ');
}
