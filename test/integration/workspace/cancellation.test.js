import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { StageStore } from '../../../src/workspace/staging/stages.ts';

t.test('StageStore.create leaves no stage directory if its signal is aborted', async (t) => {
  const root = t.testdir({ workspace: { a: '' } });
  const stages = await StageStore.open(join(root, 'staged'));
  const description = { workspace: join(root, 'workspace'), meta: null };
  await t.rejects(stages.create('id', description, AbortSignal.abort()), { name: 'AbortError' });
  t.same(readdirSync(join(root, 'staged')), []);
});
