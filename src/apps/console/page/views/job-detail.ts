import { flattenChangeSummary } from '../../../../common/change-summary.ts';
import type { WatchedJob, WatchedOutput } from '../../../../common/protocol/monitoring.ts';
import type { ChangeSummary } from '../../../../common/protocol/results.ts';
import { getViewUrl, createBadge } from '../components.ts';
import { reconcileChildren, type Child, setChildren, h, setProperties } from '../dom.ts';
import { formatDuration, formatTimestamp, formatSize } from '../format.ts';
import type { JobEntry } from '../store.ts';
import { getJobState } from './job-state.ts';

/** The output scrolls automatically while it is within this distance of the end. */
const AUTO_SCROLL_THRESHOLD_PX = 24;

function renderChunk({ stream, skipped, data }: WatchedOutput): HTMLElement {
  const omission = skipped > 0 && h('span.omission', `${formatSize(skipped)} of ${stream} not shown`);
  // A pseudo-terminal ends each line with CRLF.
  return h(`span.${stream}` as 'span', omission, data.replaceAll('\r\n', '\n'));
}

function describeEmptyOutput({ started, ending }: WatchedJob): string {
  if (!started) return ending ? 'The job never started.' : 'The job is queued or waiting for approval.';
  return ending ? 'No output.' : 'No new output yet.';
}

function renderChanges(changes: ChangeSummary): Child {
  const rows = flattenChangeSummary(changes).map(({ kind, path }) =>
    h('div', h('strong', `${kind} `), h('code', path)),
  );
  return rows.length > 0 && h('div.note', rows, changes.omitted > 0 && h('p', `and ${changes.omitted} more`));
}

function renderSummary(job: WatchedJob): Child[] {
  const { usage, value, message, changes, denials = [] } = job.ending ?? {};
  const runIdElement = h('code', job.runId.slice(0, 8));
  const fields: [string, Child][] = [
    ['Principal', job.principal],
    ['Policy', job.policy ?? 'inline'],
    ['Runtime', job.runtime],
    ['Started', job.started && formatTimestamp(job.started)],
    ['Time', job.started && usage && formatDuration(usage.wallTime)],
    ['CPU', job.started && usage && formatDuration(usage.cpuTime)],
    ['Memory', usage && usage.peakMemory > 0 && formatSize(usage.peakMemory)],
    ['Workspace', job.workspace && h('code', job.workspace)],
    ['Sandbox', job.sandbox && h('code', job.sandbox)],
    ['Trace', job.traceId && h('code', job.traceId)],
    ['In the ledger', setProperties(h('a', runIdElement), { href: getViewUrl('ledger', job.runId) })],
  ];
  const definitions = fields.map(([name, content]) => content && h('div', h('dt', name), h('dd', content)));
  return [
    h('dl.definitions', definitions),
    ...denials.map(({ kind, target, hint }) =>
      h('div.note.warn', h('strong', `${kind} denied `), h('code', target), h('p', hint)),
    ),
    message && h('pre.note.error', message),
    value && h('div.note', h('strong', 'value '), h('code', value)),
    changes && renderChanges(changes),
  ];
}

export class JobDetail {
  readonly #summary = h('div.summary');
  readonly #outputPane = setProperties(h('pre.output'), { tabIndex: 0, role: 'region', ariaLabel: 'Output' });
  readonly #chunkElements = new WeakMap<WatchedOutput, HTMLElement>();
  readonly #notes = { truncated: h('span.omission', 'earlier output not shown'), footer: h('span.muted') };
  readonly element = h('article.detail.job', this.#summary, this.#outputPane);
  #renderedState: { job: WatchedJob; label: string } | undefined;

  renderJob({ job, output, isTruncated, isPartial }: JobEntry, isOffline: boolean): void {
    const { tone, label } = getJobState(job, isOffline);
    const pane = this.#outputPane;
    const isDifferentJob = this.#renderedState?.job.runId !== job.runId;
    const shouldScroll =
      isDifferentJob || pane.scrollHeight - pane.scrollTop - pane.clientHeight < AUTO_SCROLL_THRESHOLD_PX;
    if (this.#renderedState?.job !== job || this.#renderedState.label !== label) {
      const title = h('div.title-row', h('pre.command', job.command), createBadge(tone, label));
      setChildren(this.#summary, title, renderSummary(job));
      this.#renderedState = { job, label };
    }
    const chunkElements = output.map((chunk) => {
      const element = this.#chunkElements.get(chunk) ?? renderChunk(chunk);
      this.#chunkElements.set(chunk, element);
      return element;
    });
    const note = isPartial
      ? 'This page was disconnected for part of the job.'
      : output.length === 0 && describeEmptyOutput(job);
    if (isTruncated) chunkElements.unshift(this.#notes.truncated);
    reconcileChildren(pane, [...chunkElements, setChildren(this.#notes.footer, note)]);
    if (shouldScroll) pane.scrollTop = pane.scrollHeight;
  }
}
