import { renameSync } from 'node:fs';
import { join } from 'node:path';
import { type Logger, pino } from 'pino';
import { AuditLog } from '../audit/audit-log.ts';
import { RecordRedaction } from '../audit/record-redaction.ts';
import { getAuditDirectory } from '../audit/segments.ts';
import type { Trace } from '../common/protocol/trace-context.ts';
import { tryLstat } from '../os/paths.ts';
import type { Config } from './config/schema.ts';
import { LoadedSecrets } from './loaded-secrets.ts';

/** The daemon log, the audit log, and the redaction that both use. */
export interface Loggers {
  readonly log: Logger;
  readonly auditLog: AuditLog;
  readonly redaction: RecordRedaction;
  readonly secrets: LoadedSecrets;
}

const MAX_LOG_BYTES = 16 * 2 ** 20;

/** A request with a trace id is logged at `info`, so that its caller can find it; any other at `debug`. */
export const getLogLevel = ({ traceId }: Trace): 'info' | 'debug' => (traceId ? 'info' : 'debug');

/** The daemon log is a file in `stateDir` if `shouldLogToFile` (set for an autostarted daemon), otherwise stderr. */
export async function openLoggers(stateDir: string, config: Config, shouldLogToFile: boolean): Promise<Loggers> {
  const redaction = new RecordRedaction(config.redact);
  const secrets = new LoadedSecrets();
  const file = shouldLogToFile ? join(stateDir, 'daemon.log') : undefined;
  if (file && (tryLstat(file)?.size ?? 0) > MAX_LOG_BYTES) renameSync(file, `${file}.1`);
  const destination = pino.destination({
    dest: file ?? process.stderr.fd,
    sync: true,
    mode: 0o600,
    retryEAGAIN: () => false,
    maxLength: 2 ** 20,
  });
  // A full disk or a closed pipe must not stop the daemon.
  destination.on('error', () => undefined);
  const redactLine = (line: string): string => `${JSON.stringify(redaction.redactJson(JSON.parse(line)))}\n`;
  const options = { level: config.logLevel, base: { pid: process.pid }, hooks: { streamWrite: redactLine } };
  const log = pino(options, destination);
  const auditLog = await AuditLog.open(getAuditDirectory(stateDir), {
    ...config.audit,
    redact: (text) => redaction.redactText(text, secrets.redaction),
    onError: (error) => log.error({ err: error }, 'cannot write the audit log'),
  });
  return { log, auditLog, redaction, secrets };
}
