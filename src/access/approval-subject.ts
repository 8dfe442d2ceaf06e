import { escapeCodeUnit, escapeControlCharacters, toEscapedJson } from '../common/escape.ts';
import type { ApprovalRules } from './schema.ts';
import type { Tool } from './tools.ts';

/** The data that an approval is bound to. */
export interface ApprovalSubject {
  readonly method: string;
  /** The complete request; for a declared tool, also the resulting command. */
  readonly request: object;
  readonly policyHash: string;
  readonly manifestHash?: string | undefined;
}

export interface ResourceUse {
  /** The names of the policy and of every policy that it extends. */
  readonly policies: readonly string[];
  readonly secrets: readonly string[];
  readonly tool?: Pick<Tool, 'name' | 'sideEffects'> | undefined;
}

/** Returns the reasons why a job needs approval; empty if it needs none. */
export function getApprovalReasons(rules: ApprovalRules, { policies, secrets, tool }: ResourceUse): string[] {
  const reasons = [
    ...policies.filter((name) => rules.policies.includes(name)).map((name) => `the job uses the policy "${name}"`),
    ...secrets.filter((name) => rules.secrets.includes(name)).map((name) => `the job uses the secret "${name}"`),
  ];
  if (!tool || rules.allowTools.includes(tool.name)) return reasons;
  if (tool.sideEffects === 'destructive') reasons.push(`the tool "${tool.name}" is destructive`);
  if (tool.sideEffects === 'write' && !rules.allowWrites) reasons.push(`the tool "${tool.name}" has side effects`);
  return reasons;
}

/** Escapes Unicode spaces that resemble U+0020 but do not separate shell words. */
const escapeSpaces = (json: string): string => json.replace(/(?! )\p{Zs}/gu, escapeCodeUnit);

function formatField([key, value]: [string, unknown]): string[] {
  const label = `${escapeControlCharacters(key)}:`;
  // Each line is JSON-quoted, so `value` cannot forge another field or an escape sequence.
  const lines = typeof value === 'string' ? value.split(/(?<=\n)/) : [value];
  const formattedLines = lines.map((line) => escapeSpaces(toEscapedJson(line)));
  return formattedLines.length === 1
    ? [`${label} ${formattedLines.join()}`]
    : [label, ...formattedLines.map((line) => `  ${line}`)];
}

/** Formats the complete request for the approver, with control characters escaped. */
export function formatSubject(principal: string, reasons: readonly string[], subject: ApprovalSubject): string {
  const fields = Object.entries(subject.request).filter(([, value]) => value !== undefined);
  return [
    escapeControlCharacters(
      `${principal} requests ${subject.method}. Approval is required because ${reasons.join(', and ')}.`,
    ),
    ...fields.flatMap(formatField).map((line) => `  ${line}`),
    `Policy hash: ${subject.policyHash}`,
  ].join('\n');
}
