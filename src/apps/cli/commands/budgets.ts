import type { BudgetInfo } from '../../../common/protocol/access.ts';
import { addCommand, addJsonCommand, type CliCommand } from '../command.ts';
import { formatTable, withPlaceholder } from '../output.ts';
import { callDaemon } from '../requests.ts';

function formatBudgetRows({ account, budget, spent }: BudgetInfo): string[][] {
  return (Object.keys(spent) as (keyof typeof spent)[]).flatMap((limit) => {
    const formatAmount = (amount: number): string =>
      limit.endsWith('Time') ? `${Math.round(amount) / 1000}s` : `${amount}`;
    const maxAmount = budget[limit];
    if (maxAmount === undefined) return [];
    return [[account, limit, formatAmount(spent[limit]), formatAmount(maxAmount), budget.per ?? 'never']];
  });
}

function describeBudgets({ budgets }: { budgets: BudgetInfo[] }): string[] {
  const table = formatTable(budgets.flatMap(formatBudgetRows), ['ACCOUNT', 'LIMIT', 'SPENT', 'ALLOWED', 'RENEWS']);
  return withPlaceholder(table, 'no budgets are configured');
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'budgets', 'list and reset the budget usage of principals and tasks');
  parent.addExamples('cordon budgets', 'cordon budgets reset task:nightly');

  addJsonCommand(parent, 'list', 'show each limit and its usage')
    .addExamples('cordon budgets list')
    .setResultAction(() => callDaemon('budgets.list', {}), describeBudgets);

  addJsonCommand(parent, 'reset <account>', 'reset the usage of principal:NAME or task:NAME to zero')
    .addExamples('cordon budgets reset task:nightly')
    .setResultAction((account: string) => callDaemon('budgets.reset', { account }));
}
