import { Refusal } from '../common/protocol/refusal.ts';
import { quoteText } from '../common/protocol/validation.ts';
import type { Arguments } from './argv-template.ts';
import type { ToolConfig } from './schema.ts';

export const OPERATION_ARGUMENTS = ['operation', 'method', 'action'] as const;

/** Programs often ignore case and surrounding whitespace, so the deny list must too. */
const normalizeOperation = (operation: string): string => operation.normalize('NFKC').trim().toUpperCase();

/** Checks each of OPERATION_ARGUMENTS in `args`, so that an allowed operation cannot mask a denied one. */
export function checkOperations(tool: string, rules: ToolConfig['operations'], args: Arguments): void {
  if (!rules) return;
  const { allow, deny } = rules;
  const hint = allow ? ` Allowed: ${allow.join(', ') || 'none'}.` : '';
  const presentNames = OPERATION_ARGUMENTS.filter((name) => args[name] !== undefined);
  if (allow && presentNames.length === 0)
    throw new Refusal('FORBIDDEN', `The tool "${tool}" needs an operation.${hint}`);
  for (const name of presentNames) {
    const operation = args[name];
    if (typeof operation !== 'string') throw new Refusal('INVALID_REQUEST', `The argument "${name}" must be a string.`);
    const isListed = (list: string[]): boolean => list.map(normalizeOperation).includes(normalizeOperation(operation));
    if (!isListed(deny) && (!allow || isListed(allow))) continue;
    throw new Refusal('FORBIDDEN', `The tool "${tool}" may not perform the operation ${quoteText(operation)}.${hint}`);
  }
}
