import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { Vault } from '../../../src/access/vault.ts';
import { checkSecretHosts, resolveSecrets } from '../../../src/policy/secrets/grants.ts';
import { secretGrantSchema } from '../../../src/policy/secrets/schema.ts';
import { createTempDirectory } from '../../support/network.js';

t.test('Vault persists secrets, and its file contains no plaintext name or value', async (t) => {
  const directory = createTempDirectory(t);
  const vault = new Vault(directory, {}, {});
  t.strictSame([await vault.list(), readdirSync(directory)], [[], []], 'list creates no file');
  await Promise.all(['KEY_B', 'KEY_A', 'KEY_C'].map((name) => vault.set(name, `canary é\n${name}`)));
  await vault.remove('KEY_C');
  const reopenedVault = new Vault(directory, {}, {});
  t.strictSame(
    (await reopenedVault.list()).map(({ name }) => name),
    ['KEY_A', 'KEY_B'],
  );
  t.equal(await reopenedVault.get('KEY_B'), 'canary é\nKEY_B');
  t.strictSame(readdirSync(directory), ['vault.json', 'vault.key']);
  for (const path of [vault.file, vault.keyFile]) t.equal(statSync(path).mode & 0o777, 0o600);
  const envelope = JSON.parse(readFileSync(vault.file, 'utf8'));
  t.equal(envelope.format, 1);
  t.notMatch(atob(envelope.data), /canary|KEY_/);
  rmSync(vault.keyFile);
  await t.rejects(new Vault(directory, {}, {}).set('KEY_A', 'x'), /vault.key is missing/);
  t.strictSame(readdirSync(directory), ['vault.json'], 'set creates no new key file');
});

t.test('set rejects an incorrect passphrase or a modified file, and does not overwrite the file', async (t) => {
  const directory = createTempDirectory(t);
  const openVault = (passphrase) => new Vault(directory, {}, { CORDON_VAULT_PASSPHRASE: passphrase });
  const vault = openVault('correct');
  await vault.set('KEY', 'canary');
  t.strictSame(readdirSync(directory), ['vault.json']);
  const text = readFileSync(vault.file, 'utf8');
  await t.rejects(openVault('incorrect').set('KEY', 'x'), /the key from CORDON_VAULT_PASSPHRASE is incorrect/);
  t.equal(await openVault('correct').get('KEY'), 'canary');
  const envelope = JSON.parse(text);
  const corruptions = [
    [JSON.stringify({ ...envelope, tag: btoa(atob(envelope.tag).slice(0, 4)) }), /has been modified/],
    [JSON.stringify({ format: 2 }), /format version is 2/],
    [text.slice(0, 40), /the file is corrupt/],
  ];
  for (const [content, cause] of corruptions) {
    writeFileSync(vault.file, content);
    await t.rejects(openVault('correct').set('KEY', 'x'), cause);
    t.equal(readFileSync(vault.file, 'utf8'), content);
  }
});

t.test('set rejects a configured key file that is missing or shorter than 16 bytes', async (t) => {
  const directory = createTempDirectory(t);
  const keyFile = join(directory, 'custom.key');
  const vault = new Vault(directory, { keyFile }, {});
  await t.rejects(vault.set('KEY', 'canary'), /custom.key is missing/);
  writeFileSync(keyFile, 'short');
  await t.rejects(vault.set('KEY', 'canary'), /fewer than 16 bytes/);
  t.equal(await vault.get('KEY'), undefined);
  writeFileSync(keyFile, 'long enough to be a key');
  await vault.set('KEY', 'canary');
  t.equal(await vault.get('KEY'), 'canary');
});

t.test('set rejects an invalid name or value', async (t) => {
  const vault = new Vault(createTempDirectory(t), {}, {});
  for (const [name, value] of [
    ['a-b', 'x'],
    ['__proto__', 'x'],
    ['A', ''],
    ['A', 'a\0b'],
  ]) {
    await t.rejects(vault.set(name, value), { code: 'INVALID_REQUEST' });
  }
  await t.rejects(vault.set('A', 'x'.repeat(65537)), { code: 'TOO_LARGE' });
  await t.rejects(vault.remove('A'), { code: 'NOT_FOUND' });
});

t.test('secretGrantSchema requires hosts or reveal, and checkSecretHosts requires allowed hosts', async (t) => {
  for (const grant of [{}, { hosts: ['*'] }, { hosts: ['10.0.0.0/8'] }, { hosts: ['a.example.com'], reveal: true }]) {
    t.notOk(secretGrantSchema.safeParse(grant).success, JSON.stringify(grant));
  }
  const plan = { allow: ['api.example.com:8443', '*.example.org', 'localhost:81'], deny: ['no.example.org'] };
  const createHostCheck = (host) => () => checkSecretHosts(plan, { KEY: secretGrantSchema.parse({ hosts: [host] }) });
  for (const host of ['API.example.com', '*.example.com', 'a.example.org:443', '127.0.0.1:81'])
    t.doesNotThrow(createHostCheck(host));
  for (const host of ['api.example.com:443', 'example.net', 'no.example.org', '127.0.0.1:82']) {
    t.throws(createHostCheck(host), { code: 'INVALID_POLICY', message: `allow: ["${host}"]` });
  }
});

t.test(
  "resolveSecrets reads the vault or the daemon's environment, and rejects a missing or invalid secret",
  async (t) => {
    const vault = { get: async (name) => ({ A: 'canary-a', LINES: 'a\nb' })[name] };
    const hosts = ['api.example.com'];
    const resolveGrants = (grants) => resolveSecrets(grants, vault, { SOURCE: 'canary-b' });
    const secrets = await resolveGrants({
      A: { hosts },
      B: { hosts, fromEnv: 'SOURCE' },
      LINES: { hosts: [], reveal: true },
    });
    t.strictSame(
      secrets.map(({ value }) => value),
      ['canary-a', 'canary-b', 'a\nb'],
    );
    await t.rejects(resolveGrants({ B: { hosts } }), /cordon secret set B/);
    await t.rejects(resolveGrants({ A: { hosts, fromEnv: 'UNSET' } }), /UNSET is not set/);
    await t.rejects(resolveGrants({ LINES: { hosts } }), /has a line break/);
  },
);
