import { getVisibleBudgetScopes } from '../../access/budgets/scopes.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText, formatSuggestion } from '../../common/protocol/validation.ts';
import { createAuditContext, type MethodGroup } from '../request-context.ts';

export const accessMethods: MethodGroup<'approvals' | 'budgets'> = {
  'approvals.list': ({ services, principal }) => ({ approvals: services.approvals.listPending(principal) }),
  'approvals.decide': (context, decision) => context.services.approvals.submitDecision(context, decision),

  'budgets.list': ({ services, settings, principal }) => ({
    budgets: services.budgets.getReport(getVisibleBudgetScopes(settings.config, principal)),
  }),
  'budgets.reset'(context, { account }) {
    const budgetScopes = getVisibleBudgetScopes(context.settings.config, context.principal);
    const budgetScope = budgetScopes.find((candidate) => candidate.account === account);
    if (!budgetScope) {
      const accounts = budgetScopes.map((scope) => scope.account);
      throw new Refusal('NOT_FOUND', `No budget is named ${quoteText(account)}.${formatSuggestion(account, accounts)}`);
    }
    context.services.budgets.reset(budgetScope, createAuditContext(context));
  },
};
