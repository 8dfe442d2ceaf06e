import { hash } from 'node:crypto';
import { toCanonicalJson } from '../common/canonical-json.ts';

/** The SHA-256 of JSON data, independent of key order. */
export const computeFingerprint = (value: unknown): string => hash('sha256', toCanonicalJson(value, 'lexical'));
