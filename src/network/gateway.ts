import type { NetworkLimits } from '../policy/network/rules.ts';

/** The network gateway of one sandbox. */
export interface Gateway {
  /** The proxy environment variables. Undefined for a transparent gateway. */
  readonly env: Readonly<Record<string, string>> | undefined;
  /** The usage counted against the network limits. */
  readonly usage: NetworkLimits;
  /** Reports a denial if the plan forbids a connect() to `address` and `port`. The kernel blocks the call itself. */
  observeConnect(address: string, port: number): void;
  /** Resets denial deduplication. Call at the start of each run in a persistent sandbox. */
  resetReportedDenials(): void;
  /** Stops accepting connections, then flushes pending data for up to `drainTimeoutMs`. */
  close(drainTimeoutMs?: number): void;
}
