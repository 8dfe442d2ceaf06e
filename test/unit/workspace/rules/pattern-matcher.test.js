// Tests the triggers of a directory, without which the broker would not query a guarded path.
import t from 'tap';
import { PatternList } from '../../../../src/policy/patterns.ts';
import { getPatternTriggers, PatternMatcher } from '../../../../src/workspace/rules/pattern-matcher.ts';

const createList = (values) =>
  new PatternList(
    values.map((value) => ({ key: 'filesystem.hide', value })),
    { home: '/home/user', roots: ['/app'], matchesHostPath: () => false },
    { resolvePath: (path) => ({ path }) },
  );
const matcher = new PatternMatcher(
  {
    hide: createList(['**/vendor/**/key']),
    hideUncommitted: createList(['**/.env', '!**/node_modules/**']),
    protect: createList(['**/.vscode/tasks.json', '!**/node_modules/**', '**/vendor/tasks.json']),
  },
  (text) => text,
);
const NAMES = ['node_modules', 'vendor', '.vscode', 'other', '.env', 'key', 'tasks.json'];
const isTrigger = (name, zone) =>
  getPatternTriggers(matcher.match(zone, true)).some((trigger) => trigger.slice(1) === name);

t.test('getPatternTriggers covers every name that changes the guards, at any depth of a zone', async (t) => {
  const missedPaths = [];
  let guardedCount = 0;
  function visitChildren(directory, zone, depth) {
    for (const name of NAMES) {
      const path = `${directory}/${name}`;
      const [guards, zoneGuards] = [path, zone].map((entry) => JSON.stringify(matcher.match(entry, true).guards));
      if (guards !== zoneGuards) guardedCount++;
      if (guards !== zoneGuards && !isTrigger(name, zone)) missedPaths.push(path);
      if (depth > 1) visitChildren(path, isTrigger(name, zone) ? path : zone, depth - 1);
    }
  }
  visitChildren('/app', '/app', 5);
  t.strictSame(missedPaths, []);
  t.ok(guardedCount > 1000, `${guardedCount} paths have other guards than their zone`);
});

t.test('getPatternTriggers omits node_modules inside node_modules', async (t) => {
  t.ok(isTrigger('node_modules', '/app'));
  t.notOk(isTrigger('node_modules', '/app/node_modules'));
});
