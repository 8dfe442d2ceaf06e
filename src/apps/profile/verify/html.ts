/** Renders a report as one page with no script and no external resource. */
import { escapeControlCharacters } from '../../../common/escape.ts';
import { type ProbeResult, PROBE_LAYERS, type ProbeStatus } from './probe.ts';
import type { VerifyReport, RuleResult } from './report.ts';

interface Markup {
  readonly markup: string;
}

type TemplateValue = string | number | Markup | Markup[];

function renderValue(value: TemplateValue): string {
  if (Array.isArray(value)) return value.map(renderValue).join('');
  if (typeof value === 'object') return value.markup;
  return escapeControlCharacters(String(value)).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** A template tag that escapes every interpolated value, except its own results. */
const toMarkup = (strings: TemplateStringsArray, ...values: TemplateValue[]): Markup => ({
  markup: String.raw({ raw: strings }, ...values.map(renderValue)),
});

const REPORT_CSS = toMarkup`
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 62rem; margin: 2.5rem auto; padding: 0 1.25rem }
h1 { font-size: 1.6rem; margin: 0 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; padding-bottom: .25rem; border-bottom: 2px solid #1c2127 }
h2::first-letter { text-transform: uppercase }
code, td { overflow-wrap: anywhere } code { font: .9em ui-monospace, monospace }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1.5rem } dd { margin: 0 }
dt, small, th { color: #58616c }
.result { padding: .8rem 1rem; border-radius: 6px; font-size: 1.1rem }
.held { background: #e2f4e6; color: #14602c } .broken { background: #fde4e2; color: #9d1a10 }
.not-probed { background: #f3eedb; color: #66530b }
.badge { flex: none; width: 5.6rem; text-align: center; border-radius: 4px; font-size: .8rem; font-weight: 600 }
details { border-bottom: 1px solid #e2e6ea; break-inside: avoid }
summary { display: flex; gap: .75rem; align-items: baseline; padding: .3rem 0; cursor: pointer }
summary small { margin-left: auto; text-align: right }
summary::after { content: "+"; color: #58616c } details[open] summary::after { content: "−" }
table { width: 100%; border-collapse: collapse; table-layout: fixed; font-size: .85rem; margin: .2rem 0 .8rem }
th, td { text-align: left; vertical-align: top; padding: .2rem .5rem; border-top: 1px solid #eef0f3 }
th { font-weight: 500 } th:first-child { width: 46% } th:nth-child(2) { width: 10% }
@media print { ::details-content { content-visibility: visible } body { margin: 0 } * { print-color-adjust: exact } }
`;

const getClassName = (status: ProbeStatus): string => status.replace(' ', '-');

function renderRow({ what: description, status, expected = '', seen: actual, control = '' }: ProbeResult): Markup {
  const cells = description
    ? toMarkup`<td>${description}<td>${expected}<td>${actual}<td>${control}`
    : toMarkup`<td colspan="4">Not probed: ${actual}.`;
  return toMarkup`<tr class="${status === 'held' ? '' : getClassName(status)}">${cells}</tr>\n`;
}

function renderRule({ rule, origin, status, probes }: RuleResult): Markup {
  const probeCount = probes.filter(({ what }) => what).length;
  const notes = origin ? [origin] : [];
  if (probeCount > 0) notes.push(`${probeCount} ${probeCount === 1 ? 'probe' : 'probes'}`);
  const heading = probeCount > 0 ? toMarkup`<tr><th>Probe<th>Expected<th>In the sandbox<th>Outside it</tr>` : '';
  return toMarkup`<details${status === 'held' ? '' : ' open'}>
<summary><span class="badge ${getClassName(status)}">${status}</span><code>${rule}</code><small>${notes.join(' · ')}</small></summary>
<table>${heading}${probes.map(renderRow)}</table></details>\n`;
}

export function renderHtml(report: VerifyReport): string {
  const { policy, policyHash, workspace, backend, host, time, counts, warnings, rules } = report;
  const renderGroup = (heading: string, isInGroup: (rule: RuleResult) => boolean): Markup[] =>
    rules.some(isInGroup) ? [toMarkup`<h2>${heading}</h2>\n${rules.filter(isInGroup).map(renderRule)}`] : [];
  const isBroken = ({ status }: RuleResult): boolean => status === 'broken';
  return toMarkup`<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sandbox verification: ${policy}</title><style>${REPORT_CSS}</style>
<h1>Sandbox verification: ${policy}</h1>
<p class="result ${counts.broken > 0 ? 'broken' : 'held'}"><strong>${counts.broken > 0 ? 'At least one rule is broken.' : 'No rule is broken.'}</strong>
${counts.held} held, ${counts.broken} broken, ${counts['not probed']} not probed.</p>
<dl><dt>Policy hash<dd><code>${policyHash}</code><dt>Workspace<dd><code>${workspace ?? 'none'}</code>
<dt>Backend<dd>${backend} ${host.backendVersion}<dt>Host<dd>${host.name}, ${host.system}<dt>User<dd>${host.user}
<dt>Cordon<dd>${host.cordon}<dt>Time<dd>${time}</dl>
<p>Each probe ran in a real sandbox on this host. Canaries were in a temporary replica of the host's layout, under the
same policy, and the host's own files were only opened. Where possible, each operation was repeated outside the sandbox, and
a refusal counts only if the operation succeeded there. This shows that the rules were enforced at that time. It does not show that
the policy is appropriate, or that the kernel has no vulnerability.</p>
${warnings.length > 0 ? toMarkup`<h2>Warnings</h2><ul>${warnings.map((warning) => toMarkup`<li>${warning}`)}</ul>` : ''}
${renderGroup('broken rules', isBroken)}
${PROBE_LAYERS.flatMap((layer) => renderGroup(layer, (rule) => rule.layer === layer && !isBroken(rule)))}
</html>
`.markup;
}
