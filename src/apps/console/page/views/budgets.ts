import type { BudgetInfo } from '../../../../common/protocol/access.ts';
import { createEmptyState, createHeading, createLoader, type Tone, type View, createRefresher } from '../components.ts';
import { type Child, h, setProperties } from '../dom.ts';
import { formatDuration } from '../format.ts';
import { sendQuery } from '../requests.ts';
import type { Store } from '../store.ts';

const METER_LABELS: Record<keyof BudgetInfo['spent'], string> = {
  runs: 'Jobs',
  wallTime: 'Time',
  cpuTime: 'CPU time',
  networkRequests: 'Network requests',
  cost: 'Cost',
};

/** Uses the same thresholds as the budget warnings in the audit log. */
function getUsageTone(usedAmount: number, maxAmount: number): Tone {
  if (usedAmount >= 0.95 * maxAmount) return 'error';
  return usedAmount >= 0.75 * maxAmount ? 'warn' : 'success';
}

function renderMeter(meter: keyof typeof METER_LABELS, { budget, spent }: BudgetInfo): Child {
  const [usedAmount, maxAmount] = [spent[meter], budget[meter]];
  if (maxAmount === undefined) return undefined;
  const formatAmount = (amount: number): string =>
    meter.endsWith('Time') ? formatDuration(amount) : amount.toLocaleString();
  const tone = getUsageTone(usedAmount, maxAmount);
  return h(
    'label.meter',
    h('span', METER_LABELS[meter]),
    h('span.end', formatAmount(usedAmount), h('span.muted', ` of ${formatAmount(maxAmount)}`)),
    setProperties(h(`progress.${tone}` as 'progress'), { max: 1, value: maxAmount > 0 ? usedAmount / maxAmount : 1 }),
  );
}

function renderBudget(info: BudgetInfo): HTMLElement {
  const { account, budget } = info;
  const [, kind, name] = /^(\w+):(.*)$/s.exec(account) ?? [];
  const renewal = h('small.end', budget.per ? `renews each ${budget.per}` : 'never renews');
  return h(
    'article.card',
    h('div.title-row', h('h2', name, ' ', h('small', kind)), renewal),
    (Object.keys(METER_LABELS) as (keyof typeof METER_LABELS)[]).map((meter) => renderMeter(meter, info)),
    budget.repeats !== undefined && h('small', `Runs of one identical call: at most ${budget.repeats}`),
  );
}

async function renderBudgets(): Promise<HTMLElement> {
  const budgets = await sendQuery('budgets', {});
  if (budgets.length > 0) return h('div.cards', budgets.map(renderBudget));
  const explanation = 'A budget in the configuration bounds a principal or a named task:';
  const example = 'budgets:\n  nightly: { runs: 500, wallTime: 30m, per: day }';
  return createEmptyState('No budgets are set', explanation, example);
}

export function createBudgetsView(store: Store): View {
  const body = h('div.page');
  const loadContent = createLoader(body);
  const updateView = createRefresher(store, () => loadContent(renderBudgets));
  return { element: h('section.view', createHeading('Budgets'), body), updateView };
}
