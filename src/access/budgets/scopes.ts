import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { isOwner, canUseResource, type Principal } from '../authorize.ts';
import type { AdmissionConfig, Budget } from '../schema.ts';

/** A budget and its identifier. `account` is the protocol field: `principal:NAME` or `task:NAME`. */
export interface BudgetScope {
  readonly account: string;
  readonly budget: Budget;
}

const getPrincipalScopes = (name: string, budget: Budget | undefined): BudgetScope[] =>
  budget ? [{ account: `principal:${name}`, budget }] : [];

/** Returns the budgets that a job is charged to. A task's budget applies in addition to the principal's. */
export function getBudgetScopes(config: AdmissionConfig, principal: Principal, task?: string): BudgetScope[] {
  const scopes = getPrincipalScopes(principal.name, principal.budget);
  if (task === undefined) return scopes;
  const budget = config.budgets.get(task);
  if (budget && canUseResource(principal, 'tasks', task)) return [...scopes, { account: `task:${task}`, budget }];
  throw new Refusal('NOT_FOUND', `Unknown task ${quoteText(task)}: it is not under "budgets".`);
}

/** Returns every budget for an owner, otherwise those that `viewer` can be charged to. */
export function getVisibleBudgetScopes(config: AdmissionConfig, viewer: Principal): BudgetScope[] {
  const principals = [...(config.principals ?? [])].filter(([name]) => isOwner(viewer) || name === viewer.name);
  const tasks = [...config.budgets].filter(([name]) => canUseResource(viewer, 'tasks', name));
  return [
    ...principals.flatMap(([name, { budget }]) => getPrincipalScopes(name, budget)),
    ...tasks.map(([name, budget]) => ({ account: `task:${name}`, budget })),
  ];
}
