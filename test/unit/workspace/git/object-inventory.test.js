import t from 'tap';
import { ObjectInventory } from '../../../../src/workspace/git/object-inventory.ts';
import { createRepository } from './fixtures.js';

const { root, runShell } = createRepository(t);
// The first commit has 50,000 blobs, and the second has none, so that a checkout is fast.
const COMMIT_HEADER = 'commit refs/heads/main\ncommitter test <test@example.com> 1 +0000\ndata 0\n';
const fileCommands = Array.from({ length: 50_000 }, (_, n) => `M 644 inline ${n % 200}/${n}\ndata <<E\n${n}\nE\n`);
runShell('git config --global pack.window 0; git config --global core.compression 0');
runShell('git fast-import --quiet', `${COMMIT_HEADER}${fileCommands.join('')}${COMMIT_HEADER}deleteall\n`);
const secretId = runShell('echo canary | git hash-object --stdin');
const STAGE_SCRIPT = 'echo canary >.env; git add .env; git repack -adnq';

async function listRecords(name) {
  const inventory = new ObjectInventory(`${root}/${name}.json`);
  await inventory.classifyNewObjects(`${root}/${name}/.git`, () => false);
  return [...inventory.records].map(([id, { paths }]) => [id, paths]);
}

t.test('classifyNewObjects finds a staged blob in a large pack that git repack -n wrote in a clone', async (t) => {
  runShell(`git clone -q file://$PWD ../repacked; cd ../repacked; ${STAGE_SCRIPT}`);
  t.strictSame(await listRecords('repacked'), [[secretId, ['.env']]]);
});

t.test("classifyNewObjects searches a large pack that was cloned from a path, and not a URL's", async (t) => {
  runShell('git clone -q ../repacked ../local; git clone -q file://$PWD ../remote');
  t.strictSame(await listRecords('local'), [[secretId, []]]);
  // A search would record every object, since none is reachable.
  runShell('cd ../remote; rm .git/packed-refs .git/refs/heads/main');
  t.strictSame(await listRecords('remote'), []);
});
