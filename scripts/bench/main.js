// Times Cordon and its references, interleaved in one run. See docs/performance.md.
// Usage: npm run bench [-- FILTER] runs the rows whose name or table title contains FILTER.
import { availableParallelism, cpus, loadavg, release } from 'node:os';
import { withBench } from './bench.js';
import { tables } from './tables.js';

const nameFilter = process.argv[2] ?? '';
const printRow = (cells) => console.log(`| ${cells.join(' | ')} |`);

const selectedTables = tables
  .map((table) => ({
    ...table,
    rows: Object.entries(table.rows).filter(([name]) => table.title.includes(nameFilter) || name.includes(nameFilter)),
  }))
  .filter(({ rows }) => rows.length > 0);
if (selectedTables.length === 0) {
  console.error(
    `No row or table name contains the filter "${nameFilter}". Table names: ${tables.map(({ title }) => title).join(', ')}.`,
  );
  process.exitCode = 2;
} else {
  const host = `${availableParallelism()} cores of ${cpus()[0].model}, kernel ${release()}, Node ${process.version}`;
  console.log(`${host}, uid ${process.getuid()}. Load average at the start: ${loadavg()[0].toFixed(1)}.`);
}
for (const { title, columns, rows, measureRow } of selectedTables) {
  console.log(`\n## ${title}\n`);
  printRow(columns);
  printRow(columns.map(() => '---'));
  for (const [name, row] of rows) {
    const lines = await withBench((bench) => measureRow(row, bench));
    for (const [index, cells] of lines.entries()) printRow([index === 0 ? name : '', ...cells]);
  }
}
