import { test } from 'vitest';
import { runFixtureTest, writeReport } from './body.js';

for (const name of ['a', 'b']) test.concurrent(name, { timeout: 120_000 }, (context) => runFixtureTest(context, name));
test('reports whether the workspaces still exist', writeReport);
