import { describe, test } from 'node:test';
import { runFixtureTest, writeReport } from './body.js';

describe('concurrent fixtures', { concurrency: true }, () => {
  for (const name of ['a', 'b']) test(name, (t) => runFixtureTest(t, name));
});
test('reports whether the workspaces still exist', writeReport);
