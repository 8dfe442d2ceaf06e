// The format of a stage's files: JSON Lines, with the format version in the first line.
import { createReadStream } from 'node:fs';
import { dirname } from 'node:path';
import { createInterface } from 'node:readline';
import { getErrorMessage } from '../../common/protocol/refusal.ts';
import { writeFileAtomic } from '../../os/atomic-file.ts';

const WRITE_CHUNK_BYTES = 2 ** 18;

function* serializeRecords(records: Iterable<unknown>, version: number): Generator<string> {
  let text = `${JSON.stringify({ version })}\n`;
  for (const record of records) {
    text += `${JSON.stringify(record)}\n`;
    if (text.length < WRITE_CHUNK_BYTES) continue;
    yield text;
    text = '';
  }
  yield text;
}

export const writeRecords = (file: string, records: Iterable<unknown>, version = 1): Promise<void> =>
  writeFileAtomic(file, serializeRecords(records, version));

/** Returns an error with the path of the corrupt `file` and the recovery steps. */
export function createCorruptionError(file: string, cause: unknown): Error {
  const directory = dirname(file);
  return new Error(
    `${file} cannot be read (${getErrorMessage(cause)}). The staged files are in ${directory}/upper. Restore the file, ` +
      `or copy the staged files and delete ${directory}; then restart the daemon.`,
    { cause },
  );
}

/** `onRecord` throws for an invalid record. Every file has at least one record. `versions` are the supported formats. */
export async function readRecords(
  file: string,
  onRecord: (record: unknown) => void,
  versions: unknown[] = [1],
): Promise<void> {
  const input = createReadStream(file);
  let lineCount = 0;
  try {
    for await (const line of createInterface({ input })) {
      lineCount++;
      const record = JSON.parse(line) as { version?: unknown };
      if (lineCount > 1) onRecord(record);
      else if (!versions.includes(record.version))
        throw new Error(`unsupported format version ${String(record.version)}, expected ${versions.join(' or ')}`);
    }
    if (lineCount < 2) throw new Error(`the file is truncated: ${lineCount} of at least 2 lines`);
  } catch (error) {
    const cause = lineCount > 0 ? new Error(`line ${lineCount}: ${getErrorMessage(error)}`) : error;
    throw createCorruptionError(file, cause);
  } finally {
    input.destroy();
  }
}
