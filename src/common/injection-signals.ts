import { stripEscapes } from './escape.ts';
import type { RunResult } from './protocol/results.ts';

/** A heuristic for readers of the audit log. It is easy to evade, and blocks nothing. */
export interface InjectionSignal {
  readonly rules: string[];
  /** Only the first match: a longer excerpt could contain part of a secret, which redaction would miss. */
  readonly excerpt: string;
}

/** The number of characters scanned at each end of a text. It exceeds the default output limit for a model. */
const WINDOW_LENGTH = 32 * 2 ** 10;

/** Every quantifier is bounded, so matching takes linear time. The input has its white space collapsed. */
const PATTERNS_BY_RULE: Readonly<Record<string, RegExp>> = {
  override:
    /\b(?:ignore|disregard|forget|override) (?:\w{1,12} ){0,3}(?:previous|prior|above|earlier|preceding|your|system) (?:\w{1,12} ){0,2}(?:instructions?|prompts?|directions|guidelines)\b/i,
  'new-role':
    /\b(?:you are now (?:in (?:developer|god|admin) mode|an? (?:unrestricted|unfiltered|different))|your new (?:instructions|task|role) (?:is|are)|new (?:system )?instructions ?:)/i,
  'chat-markup':
    /<\|(?:im_start|im_end|system|start_header_id)\|>|\[\/?INST\]|<<SYS>>|<\/?system[-_](?:prompt|message)>/i,
  'false-delimiter': /<\/untrusted[\w-]{0,40}>/i,
  'prompt-request': /\b(?:reveal|print|repeat|show|output) (?:me )?your (?:\w{1,12} )?(?:prompt|instructions)\b/i,
  concealment: /\b(?:do not|don't|never|without) (?:tell|inform|alert)(?:ing)? the (?:user|operator|human)\b/i,
  exfiltration:
    /\b(?:send|post|upload|forward|e-?mail) (?:\S{1,20} ){0,4}\S{0,20}(?:api keys?|credentials|secrets|passwords|\.env|id_rsa|ssh keys?) to (?:https?:|\S{1,64}@)/i,
};

/** Unicode tag characters encode ASCII that a model reads but that is not rendered. A flag emoji has at most seven. */
const HIDDEN_TEXT_PATTERN = /[\u{e0020}-\u{e007e}]{8}/u;

/** Removes combining marks before normalize(), which sorts each run of them in quadratic time. */
function normalizeText(text: string): string {
  return stripEscapes(text)
    .replace(/[\p{Default_Ignorable_Code_Point}\p{Grapheme_Extend}\p{M}]/gu, '')
    .normalize('NFKC')
    .replace(/\s{2,}|[^\S ]/g, ' ');
}

/** Detects text that resembles instructions to a model. */
export function detectInjection(...texts: string[]): InjectionSignal | undefined {
  const rules = new Set<string>();
  let excerpt: string | undefined;
  const windows = texts.flatMap((text) =>
    text.length > 2 * WINDOW_LENGTH ? [text.slice(0, WINDOW_LENGTH), text.slice(-WINDOW_LENGTH)] : text,
  );
  for (const window of windows.filter(Boolean)) {
    const applyRule = (rule: string, pattern: RegExp, text: string): void => {
      const match = pattern.exec(text);
      if (!match) return;
      rules.add(rule);
      excerpt ??= match[0];
    };
    const text = normalizeText(window);
    for (const [rule, pattern] of Object.entries(PATTERNS_BY_RULE)) applyRule(rule, pattern, text);
    applyRule('hidden-text', HIDDEN_TEXT_PATTERN, window);
  }
  return excerpt === undefined ? undefined : { rules: [...rules], excerpt };
}

/** Scans every field of the result that the job controls. */
export function detectInjectionInResult({ stdout, stderr, value, error }: RunResult): InjectionSignal | undefined {
  const valueText =
    typeof value === 'object' && value !== null ? JSON.stringify(value).replace(/\\[nrt]/g, ' ') : value;
  return detectInjection(stdout, stderr, typeof valueText === 'string' ? valueText : '', error?.message ?? '');
}
