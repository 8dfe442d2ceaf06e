/** Read-only access to the audit log's files. Needs no daemon and loads no library. */
export { getAuditDirectory } from './segments.ts';
export type { ChainProblem } from './chain.ts';
export { formatRecord } from './format.ts';
export { type AuditFilter, followRecords, queryRecords, replayRecords, tailRecords } from './query.ts';
export type { ChainHead, AuditRecord } from './record.ts';
export { parseHead, formatHead, type VerificationResult, verifyAuditLog } from './verify.ts';
export { escapeControlCharacters, toEscapedJson } from '../common/escape.ts';
