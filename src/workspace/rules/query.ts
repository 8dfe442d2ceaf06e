/** The broker's queries and the daemon's verdicts (docs/launcher.md). */
import { constants } from 'node:os';
import { getErrorCode } from '../../common/protocol/refusal.ts';
import type { Denial } from '../../common/protocol/results.ts';

/** An intercepted system call whose path matches a trigger. */
export interface Query {
  readonly operation: string;
  /** Absolute, with no symlink among its directories. */
  readonly path: string;
  /** The destination of a rename or a link, the target of a symlink, or the operation that an `inspect` is for. */
  readonly argument: string;
  readonly flags: number;
  readonly mode: number;
  readonly processId: number;
  /** A job controls its process names, so this must never grant access. */
  readonly isGit: boolean;
  /** The file that the broker has open. The handler does not close it. */
  readonly fd: number | undefined;
}

export interface Verdict {
  readonly code: number;
  /** The transport closes it. */
  readonly fd?: number;
  readonly fields?: readonly (string | number | boolean)[];
}

/** Adds to a job's result. */
export interface Reporter {
  reportDenial(denial: Denial): void;
  addNotice(text: string): void;
}

export const VERDICT_ALLOW: Verdict = { code: 0 };
/** The broker performs the rename or link as a copy, and sends a query for each step. */
export const VERDICT_COPY: Verdict = { code: 2 };
export const VERDICT_DONE: Verdict = { code: 3 };

export const createFileVerdict = (fd: number): Verdict => ({ code: 1, fd });

export const createErrorVerdict = (name: keyof typeof constants.errno): Verdict => ({ code: -constants.errno[name] });

/** Fails the call with the errno of `error`, or with EIO if it has none. */
export function convertErrorToVerdict(error: unknown): Verdict {
  const name = getErrorCode(error) ?? '';
  return createErrorVerdict(name in constants.errno ? (name as keyof typeof constants.errno) : 'EIO');
}
