import { readFileSync } from 'node:fs';
import type { z } from 'zod';
import { getErrorCode } from '../common/protocol/refusal.ts';
import { validateInput } from '../common/protocol/validation.ts';
import { writeFileAtomicSync } from './atomic-file.ts';

/** Reads and validates a JSON state file. Returns undefined if `file` does not exist. */
export function readStateFile<T>(schema: z.ZodType<T>, file: string): T | undefined {
  try {
    return validateInput(schema, JSON.parse(readFileSync(file, 'utf8')), ({ message }) => new Error(message));
  } catch (error) {
    if (getErrorCode(error) === 'ENOENT') return undefined;
    throw new Error(`${file} cannot be read: ${String(error)}`, { cause: error });
  }
}

/** Replaces `file` atomically. */
export function writeStateFile(file: string, value: { format: number }): void {
  writeFileAtomicSync(file, JSON.stringify(value));
}
