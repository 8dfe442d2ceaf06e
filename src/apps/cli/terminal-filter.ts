/* eslint-disable no-control-regex */
import { StringDecoder } from 'node:string_decoder';

const ESC = '\x1b';
const BEL = '\x07';
const CAN = '\x18';
const SUB = '\x1a';
/** A longer sequence is dropped. SGR with three 24-bit colours needs about 70 characters. */
const MAX_SEQUENCE_LENGTH = 256;

/** BEL, BS, HT, LF, VT, FF, CR, SO and SI. ENQ is excluded because the terminal replies with its answerback string. */
const ALLOWED_CONTROL = /[\x07-\x0f]/;
/** A run of printable characters and allowed controls. */
const TEXT_RUN = /[^\x00-\x06\x10-\x1f\x7f-\x9f]+/y;
/** The final characters of OSC, DCS, SOS, PM and APC, and of the title string of screen and tmux. */
const STRING_INTRODUCERS = ']PX^_k';

const ALLOWED_PRIVATE_MODES = new Set(
  [
    [5, 6, 7, 12, 25, 69, 2026], // reverse video, origin, wrap, cursor, margins, synchronized output
    [47, 1047, 1048, 1049], // alternate screen
    [1, 66, 1004, 2004], // cursor keys, keypad, focus events, bracketed paste
    [1000, 1002, 1003, 1005, 1006, 1007, 1015, 1016], // mouse
  ].flatMap((modes) => modes.map(String)),
);

/** Matched against a complete sequence without its ESC. No reply to these queries contains text that a job can set. */
const ALLOWED_SEQUENCES = [
  /^\[[\d;:]*m$/, // SGR
  /^\[[\d;]*[@A-MPSXZ`abdefgrsu]$/, // cursor movement, erase, insert, delete, tab stops, margins
  /^\[\d*T$/, // scroll down; with more parameters it starts highlight mouse tracking, which blocks xterm
  /^\[(?:\?\d?[JK]|\d?[ "]q|!p|(?:4|34)[hl])$/, // selective erase, cursor style, soft reset, insert mode
  /^[78=>DEHMNOcno]$/, // save and restore cursor, keypad, index, tab stop, shifts, reset
  /^(?:[()*+][0-2AB]|#[3-68])$/, // character sets, line size
  /^\[(?:>4(?:;\d?)?m|[<=>][\d;]*u)$/, // key encoding: modifyOtherKeys and the kitty protocol
  /^\[(?:>?0?c|>0?q|5n|\??6n|\?u|1[468]t)$/, // queries: device attributes, version, status, cursor, key encoding, size
  /^\]1[0-2];\?(?:\x07|\x1b\\)$/, // queries: foreground, background and cursor colour
];

/** Returns the part of a complete `sequence` (without its ESC) that the allow-list permits. */
function filterSequence(sequence: string): string {
  if (sequence.length > MAX_SEQUENCE_LENGTH) return '';
  if (ALLOWED_SEQUENCES.some((pattern) => pattern.test(sequence))) return ESC + sequence;
  const [, modes, action = ''] = /^\[\?([\d;]+)([hl]|\$p)$/.exec(sequence) ?? [];
  const allowedModes = modes?.split(';').filter((mode) => ALLOWED_PRIVATE_MODES.has(mode)) ?? [];
  return allowedModes.length > 0 ? `${ESC}[?${allowedModes.join(';')}${action}` : '';
}

/**
 * A streaming ECMA-48 parser that passes text and allow-listed sequences. Its output is valid UTF-8 without C1
 * controls, and contains only complete sequences. The terminal is therefore in its ground state after every chunk, and
 * no interleaving of two filtered streams can form another sequence.
 */
export class TerminalFilter {
  /** Replaces a raw C1 byte, which is invalid UTF-8, with U+FFFD. */
  readonly #decoder = new StringDecoder();
  #state: 'ground' | 'escape' | 'csi' | 'string' | 'stringEscape' = 'ground';
  /** The incomplete sequence without its ESC. Truncated at MAX_SEQUENCE_LENGTH + 1 characters. */
  #sequence = '';

  filterChunk(chunk: Uint8Array): string {
    // ECMA-48 defines each C1 control as equivalent to ESC and one character.
    const text = this.#decoder
      .write(chunk)
      .replace(/[\x80-\x9f]/g, (control) => ESC + String.fromCharCode(control.charCodeAt(0) - 0x40));
    let output = '';
    for (let index = 0; index < text.length;) {
      TEXT_RUN.lastIndex = index;
      const textRun = this.#state === 'ground' ? TEXT_RUN.exec(text)?.[0] : undefined;
      output += textRun ?? this.#parseCharacter(text.charAt(index));
      index += textRun?.length ?? 1;
    }
    return output;
  }

  /** Advances the state machine, and returns the output that `character` completes. */
  #parseCharacter(character: string): string {
    if (this.#state === 'stringEscape') {
      if (character === '\\') return this.#finishSequence(`${ESC}\\`);
      // Any escape other than ST aborts the string and starts a new sequence.
      this.#state = 'escape';
      this.#sequence = '';
    }
    if (character === CAN || character === SUB) {
      this.#state = 'ground';
    } else if (this.#state === 'string') {
      if (character === BEL && this.#sequence.startsWith(']')) return this.#finishSequence(BEL);
      if (character === ESC) this.#state = 'stringEscape';
      else this.#appendCharacter(character);
    } else if (character === ESC) {
      this.#state = 'escape';
      this.#sequence = '';
    } else if (character < ' ' || character === '\x7f') {
      // A control inside a sequence takes effect without ending the sequence.
      return ALLOWED_CONTROL.test(character) ? character : '';
    } else if (character > '\x7f') {
      this.#state = 'ground';
      return character;
    } else if (character >= (this.#state === 'csi' ? '@' : '0')) {
      const isFirstCharacter = this.#sequence === '';
      if (isFirstCharacter && character === '[') this.#state = 'csi';
      else if (isFirstCharacter && STRING_INTRODUCERS.includes(character)) this.#state = 'string';
      else return this.#finishSequence(character);
      this.#sequence = character;
    } else {
      this.#appendCharacter(character);
    }
    return '';
  }

  #appendCharacter(character: string): void {
    if (this.#sequence.length <= MAX_SEQUENCE_LENGTH) this.#sequence += character;
  }

  #finishSequence(terminator: string): string {
    this.#state = 'ground';
    return filterSequence(this.#sequence + terminator);
  }
}
