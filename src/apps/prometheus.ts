import { AggregatorRegistry, prometheusContentType } from 'prom-client';
import type { MetricFamily } from '../common/protocol/monitoring.ts';

export const CONTENT_TYPE = prometheusContentType;

/** Returns Prometheus's text format. `aggregate` is prom-client's only API for another process's values. */
export const formatMetrics = (families: MetricFamily[]): Promise<string> =>
  AggregatorRegistry.aggregate([families.map((family) => ({ ...family, aggregator: 'first' }))]).metrics();
