import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { pathToBytes } from '../../../src/common/path-encoding.ts';
import { writeRecords } from '../../../src/workspace/staging/records.ts';
import { StageStore } from '../../../src/workspace/staging/stages.ts';
import { RuleStore } from '../../../src/workspace/rules/rule-store.ts';

async function createStages(t) {
  const root = t.testdir({ workspace: {} });
  const directory = join(root, 'staged');
  const stages = await StageStore.open(directory);
  for (const id of ['corrupt', 'intact']) await stages.create(id, { workspace: join(root, 'workspace'), meta: null });
  return directory;
}

for (const name of ['stage.jsonl', 'baseline.jsonl', 'journal.jsonl']) {
  for (const content of ['', '{"version":1}\n', '{"version":1}\n{"wor', '{"version":1}\n{}\n']) {
    t.test(`StageStore reports and preserves a ${name} that contains ${JSON.stringify(content)}`, async (t) => {
      const directory = await createStages(t);
      const file = join(directory, 'corrupt', name);
      writeFileSync(file, content);
      const stages = await StageStore.open(directory);
      const message = stages.loadErrors[0]?.cause ?? (await stages.get('corrupt').listChanges().catch(String));
      t.match(message, new RegExp(`corrupt/${name} cannot be read .*corrupt/upper`));
      t.equal(readFileSync(file, 'utf8'), content);
      t.same(await stages.get('intact').listChanges(), []);
    });
  }
}

t.test('StageStore.open calls onRecoveredApply once, and only for a committed apply', async (t) => {
  const directory = await createStages(t);
  for (const id of ['corrupt', 'intact']) {
    await writeRecords(join(directory, id, 'journal.jsonl'), [
      { token: 'abc', prepared: true },
      { path: 'a', spare: '.cordon-abc-0' },
      { side: 'incoming', key: '', entry: { type: 'file', inode: 1 } },
    ]);
  }
  await writeRecords(join(directory, 'intact/baseline.jsonl'), [{ apply: 'abc' }]);
  const calls = [];
  const options = { onRecoveredApply: ({ id }, changes) => calls.push([id, changes]) };
  await StageStore.open(directory, options);
  await StageStore.open(directory, options);
  t.same(calls, [['intact', [{ path: 'a', kind: 'added' }]]]);
});

t.test('Quarantine lists and restores a format 1 entry when another entry is corrupt', async (t) => {
  const stateDir = t.testdir({ quarantine: { aaaaaaaaaaaa: 'a', 'aaaaaaaaaaaa.json': '{"for', bbbbbbbbbbbb: 'b' } });
  const directory = join(stateDir, 'quarantine');
  const path = `${directory}/\udcc3\udca9\udcff`;
  const record = { format: 1, path, rule: 'r', runId: 'i', time: 't', cleaned: false };
  writeFileSync(join(directory, 'bbbbbbbbbbbb.json'), JSON.stringify(record));
  const { quarantine } = new RuleStore(stateDir);
  const message = /aaaaaaaaaaaa\.json cannot be read.*move it back/;
  t.match(quarantine.list(), { entries: [{ entry: 'bbbbbbbbbbbb' }], damaged: [{ message }] });
  t.throws(() => quarantine.restore('aaaaaaaaaaaa'), message);
  quarantine.restore('bbbbbbbbbbbb');
  t.equal(readFileSync(pathToBytes(`${directory}/é\udcff`), 'utf8'), 'b');
});
