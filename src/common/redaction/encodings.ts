import { escapeCodeUnit } from '../escape.ts';

/** The base64 or hex encoding of a shorter value would produce false positives. */
const MIN_ENCODED_BYTES = 4;
/** A shorter value in lower case could match a common word. */
const MIN_LOWERCASED_BYTES = 12;

/** Returns the base64 characters that depend only on `bytes`, for each of the three alignments. */
function getBase64Encodings(bytes: Buffer): string[] {
  const alignedEncodings = [0, 1, 2].map((alignment) =>
    Buffer.concat([Buffer.alloc(alignment), bytes])
      .toString('base64')
      .slice(Math.ceil((alignment * 4) / 3), Math.floor(((alignment + bytes.length) * 4) / 3)),
  );
  const paddedEncoding = bytes.toString('base64');
  const standardEncodings = [paddedEncoding, paddedEncoding.replace(/=+$/, ''), ...alignedEncodings];
  return [
    ...standardEncodings,
    ...standardEncodings.map((text) => text.replaceAll('+', '-').replaceAll('/', '_')),
    // base64(1) wraps lines at 76 characters, and openssl at 64.
    ...[/.{76}(?=.)/g, /.{64}(?=.)/g].map((linePattern) => alignedEncodings[0]?.replace(linePattern, '$&\n') ?? ''),
  ];
}

/** Returns the percent-encodings of `bytes`. URL encoders differ in the punctuation that they escape. */
function getUrlEncodings(bytes: Buffer): string[] {
  const escapePatterns = [/[^\w.~-]/g, /[^\w.~/-]/g, /[^\w.~!*'()-]/g, /[^\w.*-]/g, /[^\w.~!*'();/?:@&=+$,#-]/g];
  const escapeCharacter = (char: string): string => `%${char.charCodeAt(0).toString(16).padStart(2, '0')}`;
  return escapePatterns
    .flatMap((pattern) => [
      bytes.toString('latin1').replace(pattern, escapeCharacter),
      bytes.toString('latin1').replace(pattern, (char) => escapeCharacter(char).toUpperCase()),
    ])
    .flatMap((text) => [text, text.replaceAll('%20', '+')]);
}

/** Returns `value` as the JSON encoders of JavaScript, Python, Go and PHP escape it. */
function getJsonEncodings(value: string): string[] {
  const jsonText = JSON.stringify(value).slice(1, -1);
  const asciiText = jsonText.replace(/[\u007f-\uffff]/g, escapeCodeUnit);
  return [jsonText, asciiText, jsonText.replace(/[<>&]/g, escapeCodeUnit), asciiText.replaceAll('/', '\\/')];
}

/** Returns every encoding of `value` that redaction searches for. */
export function getEncodings(value: string): Buffer[] {
  const bytes = Buffer.from(value);
  const hex = bytes.toString('hex');
  const binaryEncodings =
    bytes.length < MIN_ENCODED_BYTES ? [] : [...getBase64Encodings(bytes), hex, hex.toUpperCase()];
  // Host names and header names are reported in lower case.
  if (bytes.length >= MIN_LOWERCASED_BYTES) binaryEncodings.push(value.toLowerCase());
  const texts = [value, ...getJsonEncodings(value), ...getUrlEncodings(bytes), ...binaryEncodings];
  // A terminal translates LF to CRLF.
  const uniqueEncodings = new Set(texts.flatMap((text) => [text, text.replaceAll('\n', '\r\n')]));
  uniqueEncodings.delete('');
  // Python and Node decode header bytes as Latin-1, so a server echoes a non-ASCII value in that encoding.
  const latin1Encodings = bytes.length === value.length ? [] : getJsonEncodings(bytes.toString('latin1'));
  return [...uniqueEncodings, ...latin1Encodings].map((text) => Buffer.from(text));
}
