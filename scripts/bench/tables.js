import { auditRows } from './features/audit.js';
import { callRows } from './features/calls.js';
import { measureContention, contentionRows } from './features/contention.js';
import { dataRows } from './features/data.js';
import { historyOverheadRows, historyRows } from './features/history.js';
import { measureCandidates, formatRatio, formatTime } from './measure.js';
import { gatewayRows } from './targets/gateway.js';
import { jobRows } from './targets/jobs.js';
import { memoryRows } from './targets/memory.js';
import { toolRows } from './targets/tools.js';

const INTERFACE_NAMES = ['client', 'cli', 'mcp'];
const COMPARISON_COLUMNS = ['Workload', 'Cordon p50', 'p99', 'Reference', 'p50', 'p99', 'Ratio of p50', 'Target'];

/** `setUp` returns Cordon's candidate and its references. A reference's `target` is the highest acceptable ratio. */
async function measureComparison(setUp, bench) {
  const { cordon, references, ...options } = await setUp(bench);
  const [cordonTimes, ...referenceTimes] = await measureCandidates([cordon, ...references], options);
  const formatPercentiles = ({ p50, p99 }) => [formatTime(p50), formatTime(p99)];
  return references.map(({ name, target }, index) => {
    const ratio = cordonTimes.p50 / referenceTimes[index].p50;
    const targetCell = target === undefined ? '' : formatRatio(target);
    return [
      ...(index === 0 ? formatPercentiles(cordonTimes) : ['', '']),
      name,
      ...formatPercentiles(referenceTimes[index]),
      formatRatio(ratio),
      targetCell,
    ];
  });
}

/** `setUp` returns a candidate for each interface that has the feature. Measures `baseSize` and ten times that size. */
async function measureScaling({ baseSize, unit, setUp, rounds = 5 }, bench) {
  const lines = [];
  for (const workloadSize of [baseSize, 10 * baseSize]) {
    const candidates = await setUp(bench, workloadSize);
    const interfaceNames = INTERFACE_NAMES.filter((name) => candidates[name]);
    const timesMs = await measureCandidates(
      interfaceNames.map((name) => (candidates[name].run ? candidates[name] : { run: candidates[name] })),
      { rounds },
    );
    const cells = INTERFACE_NAMES.map((name) =>
      candidates[name] ? formatTime(timesMs[interfaceNames.indexOf(name)].p50) : '',
    );
    lines.push([`${workloadSize.toLocaleString('en')} ${unit}`, ...cells]);
  }
  return lines;
}

/** `setUp` returns candidates that each have a `name`, and may have a `targetMs`: the highest acceptable p50. */
async function measureOperations(setUp, bench) {
  const operations = await setUp(bench);
  const timesMs = await measureCandidates(operations, { rounds: 10 });
  return operations.map(({ name, targetMs }, index) => [
    name,
    formatTime(timesMs[index].p50),
    formatTime(timesMs[index].p99),
    targetMs === undefined ? '' : formatTime(targetMs),
  ]);
}

export const tables = [
  {
    title: 'Targets',
    columns: COMPARISON_COLUMNS,
    rows: { ...jobRows, ...gatewayRows, ...toolRows },
    measureRow: measureComparison,
  },
  {
    title: 'Memory',
    columns: ['Processes', 'Memory', 'Target'],
    rows: memoryRows,
    measureRow: (row, bench) => row(bench),
  },
  {
    title: 'Features',
    columns: ['Workload', 'Size', 'Client', 'CLI', 'MCP'],
    rows: { ...dataRows, ...callRows, ...auditRows },
    measureRow: measureScaling,
  },
  {
    title: 'History operations',
    columns: ['Workload', 'Operation', 'p50', 'p99', 'Target'],
    rows: historyRows,
    measureRow: measureOperations,
  },
  { title: 'History overhead', columns: COMPARISON_COLUMNS, rows: historyOverheadRows, measureRow: measureComparison },
  {
    title: 'Contention',
    columns: ['While another client', '`true` p50', 'p99', 'Idle p50', 'p99', 'Ratio of p99'],
    rows: contentionRows,
    measureRow: measureContention,
  },
];
