/** Pure: names the session of a command line, so that each program has its own home directory. */
import { basename } from 'node:path';

/** Programs that run another program, which one of their arguments names. */
const RUNNER_PATTERN =
  /^(?:node|nodejs|tsx|ts-node|npm|npx|pnpm|pnpx|yarn|bun|bunx|deno|python[\d.]*|uv|uvx|pipx|poetry|java|ruby|bundle|perl|php|go|cargo|dotnet|env|nice|nohup|sh|bash|dash|zsh)$/;
const SUBCOMMANDS = new Set(['run', 'exec', 'dlx', 'x', 'tool']);
/** The argument after any other option may be its value, so it does not end the name. */
const PROGRAM_OPTIONS = new Set(['-y', '--yes', '-q', '--quiet', '-u', '-A', '-m', '-c', '-e', '-jar', '--']);

const removePackageVersion = (word: string): string => word.replace(/(?<=^(?:@[\w.-]+\/)?[\w.-]+)@[\w.^~-]+$/, '');

/**
 * Returns the program as written. For a runner such as `npx` or `python`, adds the arguments up to the program that it
 * runs, without option names, assignments and package versions.
 */
export function getSessionName(argv: readonly string[]): string {
  const words: string[] = [];
  let isOptionValue = false;
  for (const word of argv) {
    const wasOptionValue = isOptionValue;
    isOptionValue = word.startsWith('-') && !word.includes('=') && !PROGRAM_OPTIONS.has(word);
    if (/^-[^=]*$|^\w+=\S*$/.test(word)) continue;
    words.push(removePackageVersion(word));
    const isRunner = RUNNER_PATTERN.test(basename(word)) || (words.length > 1 && SUBCOMMANDS.has(word));
    if (!isRunner && !wasOptionValue && !word.startsWith('-')) break;
  }
  return words.join(' ');
}
