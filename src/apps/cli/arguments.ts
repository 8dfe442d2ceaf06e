import { isUtf8 } from 'node:buffer';
import { readFileSync } from 'node:fs';
import { type Command, InvalidArgumentError } from 'commander';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { Json } from '../../common/protocol/wire.ts';

export const createUsageError = (message: string): Refusal => new Refusal('INVALID_REQUEST', message);

/** Rejects arguments that are not UTF-8, which Node would silently decode with U+FFFD. */
export function assertUtf8Arguments(args: string[]): void {
  if (process.platform !== 'linux' || !args.some((arg) => arg.includes('\ufffd'))) return;
  if (isUtf8(readFileSync('/proc/self/cmdline'))) return;
  throw createUsageError(`an argument is not valid UTF-8. Use a shell escape, as in -c "cat $'\\xff'"`);
}

/** Parses the options between the sandbox id and the job's argv, which commander passes through. Returns the argv. */
export function parseOptionsAfterId(command: Command, args: string[]): string[] {
  const { operands, unknown: unknownArgs } = command.parseOptions(args);
  const [unknownOption] = unknownArgs;
  if (unknownOption === '--help' || unknownOption === '-h') command.help();
  if (unknownOption !== undefined) throw createUsageError(`unknown option '${unknownOption}'`);
  return operands;
}

/** Rejects an empty `text`, so that an unset shell variable does not silently select the default. */
export function parseNonEmpty(text: string): string {
  if (text === '') throw new InvalidArgumentError('Expected a non-empty string.');
  return text;
}

export function parseUnsignedInteger(text: string): number {
  if (!/^\d+$/.test(text)) throw new InvalidArgumentError('Expected a non-negative integer.');
  return Number(text);
}

export function parsePort(text: string): number {
  if (!/^[1-9]\d*$/.test(text) || Number(text) > 65535) throw new InvalidArgumentError('Expected a port, 1 to 65535.');
  return Number(text);
}

export function parseFileMode(text: string): number {
  if (!/^0?[0-7]{3}$/.test(text)) throw new InvalidArgumentError('Expected three octal digits, such as 644.');
  return parseInt(text, 8);
}

export function parseJsonValue(text: string): { value: Json } {
  try {
    // Wrapped, because commander turns a null into an empty string.
    return { value: JSON.parse(text) as Json };
  } catch {
    throw new InvalidArgumentError('Expected JSON.');
  }
}

export function parseEnvAssignment(text: string, previousEnv: Record<string, string> = {}): Record<string, string> {
  const separatorIndex = text.indexOf('=');
  if (separatorIndex < 1) throw new InvalidArgumentError('Expected NAME=VALUE.');
  return { ...previousEnv, [text.slice(0, separatorIndex)]: text.slice(separatorIndex + 1) };
}
