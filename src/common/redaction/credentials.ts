/** Finds credentials in text by their format or context. Pure, and linear in the length of the text. */
import { rules } from '@secretlint/secretlint-rule-preset-recommend';

/** `format`: a private key or a vendor's token. `context`: any value where a credential is expected. */
type DetectionMethod = 'format' | 'context';

/** UTF-16 offsets. `end` is exclusive. */
export interface CredentialSpan {
  readonly start: number;
  readonly end: number;
  readonly detectionMethod: DetectionMethod;
}

const NAME_PATTERN = String.raw`(?:pass(?:word|wd|phrase)|(?<![a-z])(?:pass|auth)|[_;-]pwd|secret|token|credentials?|(?:api|access|secret|private|account|signing|encryption|master|license|client)[_-]?key(?:[_-]?(?:base|data))?)`;
/** A closing quote is optional, so that no match fails after a long scan. */
const VALUE_PATTERN = String.raw`(?:\\"([^\\\n]+)|"((?:[^"\\\n]|\\.){1,65536})|'([^'\n]+)|([^\s"'\\[{][^\s"'&]*))`;
const SEPARATOR_PATTERN = String.raw`\\?["']?\]?[ \t]{0,32}(?::=|=>|[:=](?![:=]))[ \t]{0,32}`;
/** The arguments between a program's name and one of its options. */
const ARGUMENTS_PATTERN = String.raw`\b[^\n|;]{0,256}?[ \t]`;

/** In these and in OPTION_PATTERNS, the credential is the capture group that matched. */
const CONTEXT_PATTERNS = [
  String.raw`authorization${SEPARATOR_PATTERN}\\?["']?(?:(?:bearer|basic|token|digest|negotiate|apikey) {1,4})?([^\s"'\\]+)`,
  String.raw`\bbearer {1,4}([\w.~+/=-]{16,})`,
  String.raw`\bcookie${SEPARATOR_PATTERN}["']?([^\n"']+)`,
  `${NAME_PATTERN}${SEPARATOR_PATTERN}${VALUE_PATTERN}`,
  String.raw`(?:(?<![\w-])--?[\w-]{0,32}|\bset[ \t][\w.:/@-]{0,128})${NAME_PATTERN}(?:["'], ?|[ \t]{1,8})(?!-)${VALUE_PATTERN}`,
  String.raw`\b(?:identified by|password)[ \t]{1,8}'([^'\n]+)`,
  String.raw`\b(?:login|user)\s{1,8}\S{1,128}\s{1,8}password[ \t]{1,8}(\S+)`,
  String.raw`<\w{0,32}${NAME_PATTERN}>([^<\n]+)`,
  String.raw`://[^\s/:@]{0,256}:([^\s/"']{1,1024})@`,
  String.raw`(?:https?|wss?)://([^\s/:@"']{1,1024})(?::|:x-oauth-basic)?@`,
  String.raw`[?&](?:key|sig|signature|x-amz-signature)=([^\s&"']+)`,
].map((source) => new RegExp(source, 'dgi'));

const OPTION_PATTERNS = [
  String.raw`(?<!\S)(?:-[a-zA-Z]{0,4}[uU] ?|--(?:proxy-)?user[ =])(?!\d+:\d+(?!\S))(?:"[^\s:"]{0,128}:([^"\n]+)|'[^\s:']{0,128}:([^'\n]+)|[^\s:"']{0,128}:(?!//)([^\s"']+))`,
  String.raw`\bcurl${ARGUMENTS_PATTERN}(?:-u|--user) ["']?([^\s:"']{1,256}):(?![^\s"'])`,
  String.raw`\b(?:mysql\w{0,8}|mariadb)${ARGUMENTS_PATTERN}-p${VALUE_PATTERN}`,
  String.raw`\b(?:sshpass|login|mongosh)${ARGUMENTS_PATTERN}-p ?${VALUE_PATTERN}`,
  String.raw`\bredis-cli${ARGUMENTS_PATTERN}-a ${VALUE_PATTERN}`,
].map((source) => new RegExp(source, 'dg'));

/** Formats that secretlint lacks, or matches only when complete. */
const FORMAT_PATTERNS = [
  /cordon_[0-9a-f]{12}_[\w-]{43}/dg,
  /-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----[^]*?(?:-----END [A-Z ]{0,50}-----|$)/dg,
  /\b(?:AKIA|ASIA)[A-Z0-9]{16}\b/dg,
  /\b(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|pypi-|xox[abeprs]-|[sr]k_(?:live|test)_|AIza)[\w-]{20,}/dg,
  /(?<![\w-])sk-[\w-]{20,}/dg,
  /(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*/dg,
];

/** Most fields of a record are one short word. The shortest format has 20 characters, and a context has a separator. */
const CREDENTIAL_FREE_PATTERN = /^(?:\w{0,19}|[^]{0,5})$/;
const PLACEHOLDER_PATTERN = /^(?:\$\{?[A-Za-z_]\w*\}?$|\$\(|\$\{\{|\[redacted[^\]]*\]$)/;
const CREDENTIAL_NAME_PATTERN = new RegExp(`(?:${NAME_PATTERN}|authorization|cookie)$`, 'i');

/** These rules read files, obey comments in the text, or duplicate the patterns above. */
const EXCLUDED_RULES = /-(?:aws|gcp|privatekey|basicauth|database-connection-string|filter-comments)$/;
/** secretlint guarantees no complexity bound, so it receives only long words, in batches of a bounded length. */
const CANDIDATE_PATTERN = /[\w.:/+=~-]{24,1024}/g;
const ALPHANUMERIC_RUN = /[A-Za-z0-9]{12}/;
const BATCH_LENGTH = 1024;

const reportedOffsets: number[] = [];
const scannerContext = {
  createTranslator: () => () => undefined,
  report: ({ range }: { range: [number, number] }) => reportedOffsets.push(range[0]),
};
/** The part of secretlint's rule interface that is used here. The preset does not ship its types. */
interface SecretlintRule {
  readonly meta: { readonly id: string };
  create(context: typeof scannerContext, options: object): { file(source: { content: string }): void };
}
/** Called directly, because secretlint's own runner is asynchronous. */
const scanners = (rules as SecretlintRule[])
  .filter(({ meta }) => !EXCLUDED_RULES.test(meta.id))
  .map((rule) => rule.create(scannerContext, {}));

/** Each span extends to the end of its word. */
function* findVendorTokens(text: string): Generator<CredentialSpan> {
  const words = [...text.matchAll(CANDIDATE_PATTERN)].filter(([word]) => ALPHANUMERIC_RUN.test(word));
  let totalLength = 0;
  const batches = Map.groupBy(words, ([word]) => Math.floor((totalLength += word.length) / BATCH_LENGTH));
  for (const batch of batches.values()) {
    const content = batch.map(([word]) => word).join('\n');
    for (const scanner of scanners) scanner.file({ content });
    const offsets = reportedOffsets.splice(0);
    let wordOffset = 0;
    for (const { 0: word, index } of batch) {
      const offset = Math.min(...offsets.filter((reportedOffset) => reportedOffset >= wordOffset)) - wordOffset;
      if (offset < word.length) yield { start: index + offset, end: index + word.length, detectionMethod: 'format' };
      wordOffset += word.length + 1;
    }
  }
}

function* findMatches(text: string, patterns: RegExp[], detectionMethod: DetectionMethod): Generator<CredentialSpan> {
  for (const pattern of patterns) {
    // Avoids `matchAll`, which copies the pattern on each call.
    pattern.lastIndex = 0;
    for (let match = pattern.exec(text); match; match = pattern.exec(text)) {
      const [start, end] = match.indices?.findLast(Boolean) ?? [0, 0];
      if (!PLACEHOLDER_PATTERN.test(text.slice(start, end))) yield { start, end, detectionMethod };
    }
  }
}

/** Returns sorted, disjoint spans. */
export function findCredentials(text: string): CredentialSpan[] {
  if (CREDENTIAL_FREE_PATTERN.test(text)) return [];
  const spans = [
    ...findMatches(text, FORMAT_PATTERNS, 'format'),
    ...findMatches(text, CONTEXT_PATTERNS, 'context'),
    ...findMatches(text, OPTION_PATTERNS, 'context'),
    ...findVendorTokens(text),
  ];
  const mergedSpans: CredentialSpan[] = [];
  for (const span of spans.sort((a, b) => a.start - b.start)) {
    const lastSpan = mergedSpans.at(-1);
    if (!lastSpan || span.start > lastSpan.end) mergedSpans.push(span);
    else {
      const detectionMethod = lastSpan.detectionMethod === 'format' ? 'format' : span.detectionMethod;
      mergedSpans[mergedSpans.length - 1] = {
        start: lastSpan.start,
        end: Math.max(lastSpan.end, span.end),
        detectionMethod,
      };
    }
  }
  return mergedSpans;
}

/** Whether the value of a key or option called `name` is usually a credential. */
export const isCredentialName = (name: string): boolean => CREDENTIAL_NAME_PATTERN.test(name);

/** `scheme://user:password@`, and for HTTP a token in place of the user. */
const URL_CREDENTIALS = /(?<=:\/\/)(?:(?<=https?:\/\/)[^\s/@]*|[^\s/:@]*:[^\s/]*)@/gi;

export const removeUrlCredentials = (text: string): string => text.replace(URL_CREDENTIALS, '');
