import { readFileSync, statSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { TokenStore } from '../../../src/access/tokens.ts';
import { listFiles, createTempDirectory } from '../../support/audit-fixtures.js';
import { waitUntil } from '../../support/daemon.js';

const INVALID_TOKEN_ERROR = { code: 'FORBIDDEN', message: 'The token is not valid.' };

function openStore(t, directory, now) {
  const store = new TokenStore(directory, now);
  t.teardown(() => store[Symbol.dispose]());
  return store;
}

t.test("authenticate returns the token's principal, and only its hash is stored", async (t) => {
  const directory = `${createTempDirectory(t)}/tokens`;
  const store = openStore(t, directory);
  t.strictSame(await store.list(), []);
  const { token, ...tokenMetadata } = store.create('agent');
  t.has(await openStore(t, directory).authenticate(token), tokenMetadata);
  t.strictSame(await store.list(), [tokenMetadata]);
  const [file] = listFiles(directory);
  t.notOk(readFileSync(file, 'utf8').includes(token.slice(-43)));
  t.equal(statSync(file).mode & 0o777, 0o600);
  const { sha256 } = JSON.parse(readFileSync(file, 'utf8'));
  for (const invalidToken of ['', sha256, `${token} `, `cordon_${tokenMetadata.id}_${'A'.repeat(43)}`, '../x']) {
    await t.rejects(store.authenticate(invalidToken), INVALID_TOKEN_ERROR);
  }
});

t.test('revoke aborts only the revoked token, from any process', async (t) => {
  const directory = createTempDirectory(t);
  const [daemonStore, cliStore] = [openStore(t, directory), openStore(t, directory)];
  const createdTokens = [cliStore.create('a'), daemonStore.create('a'), cliStore.create('a')];
  const [firstToken, secondToken, thirdToken] = await Promise.all(
    createdTokens.map(({ token }) => daemonStore.authenticate(token)),
  );
  await daemonStore.revoke(firstToken.id);
  t.match(firstToken.signal.reason, { code: 'FORBIDDEN', message: /revoked/ });
  await cliStore.revoke(secondToken.id);
  await t.rejects(daemonStore.authenticate(createdTokens[1].token), INVALID_TOKEN_ERROR);
  await waitUntil(() => secondToken.signal.aborted);
  t.notOk(thirdToken.signal.aborted);
  for (const id of [firstToken.id, '../x']) await t.rejects(cliStore.revoke(id), { code: 'NOT_FOUND' });
});

t.test("authenticate rejects an expired token, and the token's signal aborts", async (t) => {
  let nowMs = 0;
  const store = openStore(t, createTempDirectory(t), () => nowMs);
  const { token } = store.create('a', 1000);
  const { signal } = await store.authenticate(token);
  nowMs = 1000;
  await t.rejects(store.authenticate(token), { code: 'FORBIDDEN', message: /expired/ });
  await waitUntil(() => signal.aborted);
});

t.test('authenticate rejects a corrupt or newer token file, and reports its path', async (t) => {
  const directory = createTempDirectory(t);
  const store = openStore(t, directory);
  const { token } = store.create('a');
  const [file] = listFiles(directory);
  for (const text of [readFileSync(file, 'utf8').replace('"format":1', '"format":2'), '{']) {
    writeFileSync(file, text);
    await t.rejects(store.authenticate(token), { code: 'FORBIDDEN', message: file });
  }
});

t.test('authenticate rejects a token whose creation time is in the future', async (t) => {
  let nowMs = Date.UTC(2031, 0, 1);
  using store = new TokenStore(t.testdir(), () => nowMs);
  const { token } = store.create('a', 60_000);
  nowMs = Date.UTC(2030, 0, 1);
  await t.rejects(store.authenticate(token), { code: 'FORBIDDEN', message: /in the future/ });
});

t.test('list passes a corrupt token file to onError, and returns the other tokens', async (t) => {
  using store = new TokenStore(t.testdir({ '0123456789ab.json': '' }));
  const { id } = store.create('a');
  const errors = [];
  t.match(await store.list((error) => void errors.push(error)), [{ id }]);
  t.match(errors, [{ message: /0123456789ab.json.*Remove it/ }]);
});
