/** The files that are generated for git, such as a script that runs in place of a program that needs a grant. */
import type { Denial } from '../../common/protocol/results.ts';
import { createFailureCommand, SANDBOX_RUNTIME_DIRECTORY } from '../generated-files.ts';
import type { GeneratedFile } from '../plan.ts';
import { computeSha256 } from '../policy.ts';

export const GIT_RUNTIME_DIRECTORY = `${SANDBOX_RUNTIME_DIRECTORY}/git`;

/** Collects the generated files for git, and the denials that their scripts can report. */
export class GitFileSet {
  readonly files: GeneratedFile[] = [];
  /** Keyed by the path of the marker file. */
  readonly denialsByMarker = new Map<string, Denial>();
  readonly #names = new Set<string>();

  /** Returns an unused name that depends on `key`, not on the other files: a session's edited config keeps referring to it. */
  createName(prefix: string, key: string): string {
    let name = `${prefix}-${computeSha256(key).slice(0, 8)}`;
    while (this.#names.has(name)) name += '_';
    this.#names.add(name);
    return name;
  }

  /** Returns the file's path in the sandbox. */
  addFile(name: string, content: string | Buffer, isExecutable = false): string {
    const path = `${GIT_RUNTIME_DIRECTORY}/${name}`;
    this.files.push({ path, content, ...(isExecutable && { isExecutable }) });
    return path;
  }

  addScript(name: string, lines: readonly string[]): string {
    return this.addFile(name, ['#!/bin/sh', ...lines, ''].join('\n'), true);
  }

  createFailureCommand(denial: Denial): string {
    return createFailureCommand(denial, this.denialsByMarker);
  }
}
