/**
 * The identifier of the scope object in compiled code. It has the same length as the `import` of `import.meta`, which
 * it replaces.
 */
export const SCOPE_IDENTIFIER = '$cordn';

/** Source edits that preserve all line numbers and most column numbers. */
export class SourceEditor {
  readonly text: string;
  /** Statements that run before the code, on a separate line. */
  readonly prologue: string[] = [];
  readonly #edits: { start: number; end: number; text: string; order: number }[] = [];

  constructor(text: string) {
    this.text = text;
  }

  /** Overwrites a range with `text`, padded with spaces. Line terminators in the range are preserved. */
  replaceRange(start: number, end: number, text = ''): void {
    const blankText = this.text.slice(start, end).replace(/./g, ' ');
    const padding = blankText.replace(/^ */, (spaces) => spaces.slice(text.length));
    this.#edits.push({ start, end, text: text + padding, order: Infinity });
  }

  /** Of several wraps at the same offset, the earliest is outermost. */
  wrapRange(start: number, end: number, prefix: string, suffix: string): void {
    const order = this.#edits.length + 1;
    this.#edits.push({ start, end: start, text: prefix, order }, { start: end, end, text: suffix, order: -order });
  }

  toString(): string {
    let editedText = '';
    let offset = 0;
    for (const { start, end, text } of this.#edits.toSorted((a, b) => a.start - b.start || a.order - b.order)) {
      editedText += this.text.slice(offset, start) + text;
      offset = end;
    }
    return editedText + this.text.slice(offset);
  }
}
