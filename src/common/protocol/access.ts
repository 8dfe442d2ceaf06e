/** The protocol's types for principals, declared tools, approvals and budgets. */

export interface Identity {
  principal: string;
  roles: ('owner' | 'approver' | 'agent')[];
}

/** A tool's interface, without its implementation. */
export interface ToolInfo {
  name: string;
  description: string;
  /** JSON Schema. */
  arguments: Record<string, unknown>;
  sideEffects: 'none' | 'write' | 'destructive';
  cost: number;
  operations?: { allow?: string[] | undefined; deny: string[] } | undefined;
}

export interface PendingApproval {
  readonly approval: string;
  readonly principal: string;
  readonly fingerprint: string;
  readonly reasons: readonly string[];
  /** The complete request, with control characters escaped. */
  readonly text: string;
  /** ISO 8601. */
  readonly expires: string;
}

type BudgetMetric = 'runs' | 'wallTime' | 'cpuTime' | 'networkRequests' | 'cost';

/** Times are in milliseconds. */
export interface BudgetInfo {
  /** `principal:NAME` or `task:NAME`. */
  account: string;
  budget: Partial<Record<BudgetMetric | 'repeats', number>> & { per?: 'hour' | 'day' | 'month' | undefined };
  spent: Record<BudgetMetric, number>;
  /** Reserved for running jobs. */
  held: { wallTime: number; cpuTime: number };
}
