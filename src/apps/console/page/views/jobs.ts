import * as ui from '../components.ts';
import { reconcileChildren, h } from '../dom.ts';
import { formatTimestamp } from '../format.ts';
import type { JobEntry, Store } from '../store.ts';
import { JobDetail } from './job-detail.ts';
import { getJobState } from './job-state.ts';

const MAX_ROWS = 300;

function createRow({ job }: JobEntry, isOffline: boolean): ui.Row {
  const { tone, label, time } = getJobState(job, isOffline);
  const denialCount = job.ending?.denials.length ?? 0;
  const runtime = job.runtime === 'process' ? undefined : job.runtime;
  const details = [formatTimestamp(job.asked), job.principal, job.policy, runtime];
  return {
    id: job.runId,
    key: `${label} ${time ?? ''}`,
    renderCells: () => [
      h('code.title', job.command.slice(0, 200).replace(/\s*\n\s*/g, ' ')),
      h('span.badges', denialCount > 0 && ui.createBadge('warn', `${denialCount} denied`), ui.createBadge(tone, label)),
      h('small', details.filter(Boolean).join(' · ')),
      h('small.end', time),
    ],
  };
}

/** Orders unfinished jobs first, then by request time, newest first. */
const compareJobs = ({ job: a }: JobEntry, { job: b }: JobEntry): number =>
  Number(Boolean(a.ending)) - Number(Boolean(b.ending)) || (a.asked < b.asked ? 1 : -1);

export function createJobsView(store: Store): ui.View {
  const list = new ui.ItemList('jobs', 'Jobs');
  const detail = new JobDetail();
  const filterInput = ui.createInput('Filter jobs', { type: 'search', oninput: () => updateView(store.selectedRunId) });
  const splitPane = h('div.split', list.element, detail.element);
  const emptyState = ui.createEmptyState(
    'No jobs yet',
    'A job appears here as soon as it is requested. Try one:',
    'cordon run -- echo hello',
  );
  const noMatchState = ui.createEmptyState(
    'No job matches',
    'The filter covers only the jobs on this page. The audit log has every job.',
  );
  const filterForm = ui.createForm(() => undefined, filterInput);
  const heading = ui.createHeading('Jobs', filterForm);
  const element = h('section.view');

  function updateView(itemId: string | undefined): void {
    const isOffline = Boolean(store.offlineReason);
    const filterText = filterInput.value.toLowerCase();
    const matchesFilter = ({ job }: JobEntry): boolean =>
      [job.command, job.principal, job.policy, job.workspace, job.runId, job.traceId, getJobState(job, isOffline).label]
        .join('\n')
        .toLowerCase()
        .includes(filterText);
    const entries = [...store.jobs.values()].filter(matchesFilter).sort(compareJobs).slice(0, MAX_ROWS);
    const currentEntry = store.jobs.get(itemId ?? '') ?? entries[0];
    store.selectedRunId = itemId;
    const placeholder = filterText ? noMatchState : emptyState;
    reconcileChildren(element, [heading, entries.length > 0 ? splitPane : placeholder]);
    const rows = entries.map((entry) => createRow(entry, isOffline));
    list.renderRows(rows, currentEntry?.job.runId);
    if (currentEntry) detail.renderJob(currentEntry, isOffline);
  }
  return { element, updateView };
}
