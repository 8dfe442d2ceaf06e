import { basename } from 'node:path';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Json } from '../common/protocol/wire.ts';

export type Template = readonly (string | readonly string[])[];
export type Arguments = Readonly<Record<string, Json | undefined>>;

const PLACEHOLDER_REGEX = /\{\{\s*([A-Za-z_][\w-]*)\s*\}\}/g;
/** Compilers read options from `@file`; editors and pagers run `+command`. */
const OPTION_REGEX = /^[-+@]/;
const INTERPRETER_REGEX = /^(?:(?:ba|da|a|z|k|c|tc|fi)?sh|python[\d.]*|node|perl|ruby|php|[gm]?awk|env)$/;
const ASSIGNMENT_INTERPRETER_REGEX = /^(?:[gm]?awk|env)$/;
const EVAL_FLAG_REGEX = /^(?:-[a-zA-Z]{0,3}[ceE][lux]{0,3}|-[prS]|--eval|--print|--command)$/;

export const getPlaceholderNames = (word: string): string[] =>
  [...word.matchAll(PLACEHOLDER_REGEX)].map(([, name = '']) => name);

const hasPlaceholder = (word: string): boolean => getPlaceholderNames(word).length > 0;

/** Returns the words that name the program, or that a well-known interpreter would execute. */
function findCodeWords(words: readonly string[]): string[] {
  const codeIndexes = new Set([0]);
  for (const [index, word] of words.entries()) {
    const program = basename(word);
    if (!INTERPRETER_REGEX.test(program)) continue;
    const markCodeWords = (startIndex: number): void => {
      for (const [wordIndex, nextWord] of [...words.entries()].slice(startIndex)) {
        if (ASSIGNMENT_INTERPRETER_REGEX.test(program) && /^\w+=/.test(nextWord)) continue;
        codeIndexes.add(wordIndex);
        if (!nextWord.startsWith('-')) return;
      }
    };
    if (codeIndexes.has(index)) markCodeWords(index + 1);
    const optionIndex = words.findIndex((nextWord, wordIndex) => wordIndex > index && EVAL_FLAG_REGEX.test(nextWord));
    if (optionIndex !== -1 && program !== 'env') markCodeWords(optionIndex + 1);
  }
  return words.filter((_, wordIndex) => codeIndexes.has(wordIndex));
}

/** Yields a message for each way in which `template` would treat an argument as code or an option. */
export function* validateTemplate(template: Template, isAlwaysPresent: (name: string) => boolean): Generator<string> {
  const words = template.flat();
  const ungroupedWords = template.filter((entry) => typeof entry === 'string');
  if (typeof template[0] !== 'string') yield 'the program cannot be in a nested list';
  // Also checks `ungroupedWords`: an omitted group shifts the following words to lower indexes.
  for (const word of new Set([words, ungroupedWords].flatMap(findCodeWords).filter(hasPlaceholder))) {
    yield `${JSON.stringify(word)} would run an argument as code. Pass it after a fixed script, which reads it as "$1"`;
  }
  for (const word of words.filter(hasPlaceholder)) {
    if (!word.startsWith('-') || word.slice(0, word.search(PLACEHOLDER_REGEX)).includes('=')) continue;
    yield `${JSON.stringify(word)} would let an argument choose the option. Use --name={{value}}, or two words`;
  }
  for (const name of ungroupedWords.flatMap(getPlaceholderNames)) {
    if (isAlwaysPresent(name)) continue;
    yield `"${name}" may be absent. Make it required, give it a default, or put its words in a nested list`;
  }
}

const createInvalidArgumentError = (name: string, reason: string): Refusal =>
  new Refusal('INVALID_REQUEST', `The argument "${name}" ${reason}.`, { argument: name });

function formatArgument(name: string, value: Json | undefined): string {
  if (typeof value === 'object' || value === undefined)
    throw createInvalidArgumentError(name, 'must be a string, a number or a boolean');
  const text = String(value);
  if (text.includes('\0')) throw createInvalidArgumentError(name, 'must not contain a NUL character');
  return text;
}

function fillWord(word: string, args: Arguments, optionLikeNames: readonly string[]): string[] {
  const placeholderNames = getPlaceholderNames(word);
  const [firstName] = placeholderNames;
  if (firstName === undefined) return [word];
  const value = args[firstName];
  const isList = Array.isArray(value) && placeholderNames.length === 1;
  if (isList && value.length === 0) throw createInvalidArgumentError(firstName, 'must not be empty');
  // A single pass over the template: a value that resembles a placeholder is not expanded.
  const filledWords = (isList ? value : [value]).map((item) =>
    word.replace(PLACEHOLDER_REGEX, (_, key: string) => formatArgument(key, key === firstName ? item : args[key])),
  );
  const canBeOption = placeholderNames.every((name) => optionLikeNames.includes(name));
  if (word.search(PLACEHOLDER_REGEX) === 0 && !canBeOption && filledWords.some((text) => OPTION_REGEX.test(text))) {
    throw createInvalidArgumentError(firstName, 'must not start with "-", "+" or "@", which can begin an option');
  }
  return filledWords;
}

/** Substitutes `input` into `template`: one word per scalar or list item. No value is split or expanded. */
export function fillTemplate(template: Template, input: Arguments, optionLikeNames: readonly string[]): string[] {
  const args = Object.assign(Object.create(null) as Arguments, input);
  const isPresent = (name: string): boolean => {
    const value = args[name] ?? null;
    return value !== null && !(Array.isArray(value) && value.length === 0);
  };
  return template
    .flatMap((entry) => (typeof entry === 'string' || entry.flatMap(getPlaceholderNames).every(isPresent) ? entry : []))
    .flatMap((word) => fillWord(word, args, optionLikeNames));
}
