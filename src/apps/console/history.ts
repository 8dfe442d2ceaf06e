import { type AuditRecord, tailRecords } from '../../audit/readers.ts';
import type { ChangeSummary } from '../../common/protocol/results.ts';
import { formatCommandLine } from '../../daemon/monitoring/command-line.ts';
import type { PastJob } from './api.ts';

const MAX_JOBS = 100;
/** Bounds the scan: filtering by type could read the whole audit log before the page renders. */
const MAX_RECORDS = 2000;

type RecordOfType<Type> = Extract<AuditRecord, { type: Type }>;
type StartRecord = RecordOfType<'run.start'>;
type EndRecord = RecordOfType<'run.end'>;

/** Decodes a record's content field. Truncated content has a prefix and a size; uncaptured content only a size. */
function decodeContent(field: unknown): { content: unknown; byteCount?: number } {
  const isSummary =
    typeof field === 'object' && field !== null && ('hmac' in field || 'sha256' in field) && 'bytes' in field;
  return isSummary
    ? { content: 'start' in field ? field.start : undefined, byteCount: Number(field.bytes) }
    : { content: field };
}

function decodeText(field: unknown): string | undefined {
  const { content } = decodeContent(field);
  return typeof content === 'string' ? content : undefined;
}

function formatCommand({ tool, content = {} }: StartRecord): string {
  const { content: argv } = decodeContent(content.argv);
  const request = {
    shell: decodeText(content.shell),
    code: decodeText(content.code),
    arguments: decodeContent(content.arguments).content,
  };
  return formatCommandLine({ ...request, tool, argv: Array.isArray(argv) ? argv.map(String) : [] }) || '(not recorded)';
}

function getOutput({ runId, content = {} }: EndRecord): PastJob['output'] {
  return (['stdout', 'stderr'] as const).flatMap((stream) => {
    const { byteCount } = decodeContent(content[stream]);
    const data = decodeText(content[stream]) ?? '';
    const chunks = data ? [{ runId, stream, skipped: 0, data }] : [];
    if (byteCount === undefined) return chunks;
    return [...chunks, { runId, stream, skipped: Math.max(1, byteCount - Buffer.byteLength(data)), data: '' }];
  });
}

function createPastJob(startRecord: StartRecord, endRecord: EndRecord, denials: RecordOfType<'denial'>[]): PastJob {
  const { runId, principal = '', runtime = 'process', tool, policy, workspace, sandbox, traceId, time } = startRecord;
  const { outcome, exitCode, signal, usage, content } = endRecord;
  const error = decodeContent(content?.error).content as { name?: string; message?: string } | undefined;
  const { content: value } = decodeContent(content?.value);
  const changes = decodeContent(content?.changes);
  return {
    job: {
      ...{ runId, principal, policy, workspace, sandbox, traceId, asked: time, started: time },
      command: formatCommand(startRecord),
      runtime: tool === undefined ? runtime : 'tool',
      ending: {
        ...{ outcome, exitCode, signal, usage },
        value: value === undefined ? undefined : JSON.stringify(value),
        message: error ? [error.name, error.message].join(': ') : endRecord.message,
        denials: denials.map(({ kind, target, rule, hint }) => ({ kind, target, rule, hint })),
        // A truncated field is not a complete ChangeSummary.
        changes: changes.byteCount === undefined ? (changes.content as ChangeSummary | undefined) : undefined,
      },
    },
    output: getOutput(endRecord),
  };
}

/** Returns the most recently finished jobs, oldest first. */
export async function readJobHistory(directory: string): Promise<PastJob[]> {
  const records = await tailRecords(directory, MAX_RECORDS);
  const filterByType = <Type extends AuditRecord['type']>(type: Type): RecordOfType<Type>[] =>
    records.filter((record): record is RecordOfType<Type> => record.type === type);
  const denials = Map.groupBy(filterByType('denial'), ({ runId }) => runId);
  const startsByRunId = new Map(filterByType('run.start').map((startRecord) => [startRecord.runId, startRecord]));
  const endRecords = filterByType('run.end').slice(-MAX_JOBS);
  return endRecords.flatMap((endRecord) => {
    const startRecord = startsByRunId.get(endRecord.runId);
    return startRecord ? [createPastJob(startRecord, endRecord, denials.get(endRecord.runId) ?? [])] : [];
  });
}
