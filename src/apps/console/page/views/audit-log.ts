import { formatFields } from '../../../../audit/format.ts';
import type { AuditRecord } from '../../../../audit/record.ts';
import * as ui from '../components.ts';
import { type Child, h, setProperties } from '../dom.ts';
import { formatCount, formatTimestamp } from '../format.ts';
import { sendQuery } from '../requests.ts';

const PAGE_SIZE = 100;
const MAX_RECORDS = 1000;

/** A row shows the fields that match LEADING_FIELD first, and omits those that match OMITTED_FIELD. */
const LEADING_FIELD = /^(?:argv|shell|code|tool|method|outcome|target)=/;
const OMITTED_FIELD = /^(?:principal|runId|spanId|uid|cwd|usage)=|^params=\{\}$/;

const RECORD_CATEGORIES = {
  '': 'All records',
  run: 'Jobs',
  denial: 'Denials',
  refusal: 'Refusals',
  approval: 'Approvals',
  network: 'Connections',
  secret: 'Secrets',
  injection: 'Suspected injections',
  sandbox: 'Sandboxes',
  file: 'Files',
  budget: 'Budgets',
  token: 'Tokens',
  config: 'Configuration',
};

function getTone(type: string): ui.Tone {
  if (/^(?:refusal|injection|config\.rejected|ledger\.disturbed)/.test(type)) return 'error';
  if (/^(?:denial|approval|budget|quarantine)/.test(type)) return 'warn';
  return type.startsWith('run.') ? 'info' : 'plain';
}

function renderRecord(record: AuditRecord): HTMLElement {
  const { time, type, principal } = record;
  const fields = formatFields(record, 80).filter((text) => !OMITTED_FIELD.test(text));
  const sortedFields = fields.toSorted((a, b) => Number(LEADING_FIELD.test(b)) - Number(LEADING_FIELD.test(a)));
  const badge = h('span', ui.createBadge(getTone(type), type));
  const cells = [h('small', formatTimestamp(time)), badge, h('span.title', principal)];
  const details = h('details', h('summary.row', cells, h('code.title', sortedFields.join('  '))));
  const renderDetails = (): void => details.append(h('pre', JSON.stringify(record, null, 2)));
  details.addEventListener('toggle', renderDetails, { once: true });
  return details;
}

async function renderVerification(): Promise<Child[]> {
  const { records: recordCount, problems } = await sendQuery('verify', {});
  if (problems.length > 0) return problems.map((message) => h('p.note.error', message));
  return [h('p.note.success', `The hash chain is intact: ${formatCount(recordCount, 'record')}.`)];
}

export function createAuditLogView(): ui.View {
  const [results, verification] = [h('div.records'), setProperties(h('div.verification'), { role: 'status' })];
  const [loadResults, loadVerification] = [ui.createLoader(results), ui.createLoader(verification)];
  const searchInput = ui.createInput('Text, run id or trace id', { type: 'search' });
  const categorySelect = setProperties(h('select'), { ariaLabel: 'Record type', onchange: () => searchRecords() });
  for (const [type, label] of Object.entries(RECORD_CATEGORIES)) categorySelect.add(new Option(label, type));

  function searchRecords(recordCount = PAGE_SIZE): void {
    loadResults(async () => {
      const filter = { text: searchInput.value.trim(), type: categorySelect.value || undefined };
      const records = await sendQuery('auditLog', { ...filter, count: recordCount });
      if (records.length === 0)
        return ui.createEmptyState('No record matches', 'The search is case-insensitive and covers the whole record.');
      const footer =
        recordCount < MAX_RECORDS
          ? ui.createButton('Show older records', () => searchRecords(recordCount + PAGE_SIZE))
          : h('span.muted', 'For more, narrow the search or use “cordon audit query”.');
      return [...records.map(renderRecord), records.length === recordCount && h('div.pagination', footer)];
    });
  }

  const verifyButton = ui.createButton('Verify chain', () => loadVerification(renderVerification));
  const toolbar = ui.createForm(searchRecords, searchInput, categorySelect, h('button.plain', 'Search'), verifyButton);
  let renderedId: string | undefined;
  function updateView(itemId = ''): void {
    if (itemId === renderedId) return;
    searchInput.value = renderedId = itemId;
    searchRecords();
  }
  return { element: h('section.view', ui.createHeading('Ledger', toolbar), verification, results), updateView };
}
