const ALTERNATE_SCREENS = ['47', '1047', '1049'];
/** Private modes that a shell expects to be off: cursor keys, mouse and focus reports, bracketed paste. */
const INPUT_MODES = ['1', '1000', '1002', '1003', '1004', '1005', '1006', '1015', '1016', '2004'];
/** Private modes that are off by default. The last four: reverse video, origin, side margins, synchronized output. */
const DEFAULT_OFF_MODES = [...ALTERNATE_SCREENS, ...INPUT_MODES, '5', '6', '69', '2026'];
/** Private modes that are on by default: line wrap and cursor visibility. */
const DEFAULT_ON_MODES = ['7', '25'];
/** Resets the text attributes, the keypad mode and the scroll region, and preserves the cursor position. */
const RESET_SEQUENCE = '\x1b[m\x1b>\x1b7\x1b[r\x1b8';
const MAX_SEQUENCE_LENGTH = 64;

/**
 * Tracks the terminal modes that a job's output changes. Only the modes that differ from their default at exit are
 * reset, because leaving an alternate screen that was never entered moves the cursor.
 */
export class ScreenModes {
  readonly #changedModes = new Set<string>();
  #tail = '';

  scanOutput(chunk: Buffer): void {
    const text = this.#tail + chunk.toString('latin1');
    // eslint-disable-next-line no-control-regex
    for (const [, modes = '', state] of text.matchAll(/\x1b\[\?([\d;]+)([hl])/g)) {
      for (const mode of modes.split(';')) {
        if ((state === 'h' ? DEFAULT_OFF_MODES : DEFAULT_ON_MODES).includes(mode)) this.#changedModes.add(mode);
        else this.#changedModes.delete(mode);
      }
    }
    // A sequence may span two chunks. Rescanning a complete sequence is idempotent.
    this.#tail = text.slice(-MAX_SEQUENCE_LENGTH);
  }

  /** Returns the escape sequences that restore the default modes. */
  getResetSequence(): string {
    const resets = [...this.#changedModes].map((mode) => `\x1b[?${mode}${DEFAULT_ON_MODES.includes(mode) ? 'h' : 'l'}`);
    return resets.length > 0 ? RESET_SEQUENCE + resets.join('') : '';
  }
}
