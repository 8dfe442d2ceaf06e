import { join } from 'node:path';
import t from 'tap';
import { TokenStore } from '../../../src/access/tokens.ts';
import { Vault } from '../../../src/access/vault.ts';
import { PrivateRefusal, Refusal } from '../../../src/common/protocol/refusal.ts';
import { FsDependencyTracker } from '../../../src/os/fs-dependency-tracker.ts';
import { resolvePlan } from '../../../src/policy/resolve.ts';
import { resolveSecrets } from '../../../src/policy/secrets/grants.ts';
import { createRaceError } from '../../../src/sandbox/backends/linux/mounts.ts';

async function assertRefusalType(t, isPrivate, operation) {
  const error = await Promise.try(operation).then(
    () => undefined,
    (reason) => reason,
  );
  t.type(error, Refusal);
  t.equal(error instanceof PrivateRefusal, isPrivate, error.message);
}

t.test(
  'Vault and TokenStore throw PrivateRefusal for a corrupt file, and resolveSecrets for a missing secret',
  async (t) => {
    const directory = t.testdir({ 'vault.json': '{', '0123456789ab.json': '', empty: {} });
    using tokenStore = new TokenStore(directory);
    const emptyVault = new Vault(join(directory, 'empty'), {}, {});
    await assertRefusalType(t, true, () => new Vault(directory, {}, {}).get('KEY'));
    await assertRefusalType(t, true, () => resolveSecrets({ KEY: { hosts: [] } }, emptyVault, {}));
    await assertRefusalType(t, true, () => tokenStore.revoke('0123456789ab'));
    await assertRefusalType(t, false, () => tokenStore.authenticate('unknown'));
  },
);

t.test('resolvePlan throws PrivateRefusal for a policy file, and Refusal for a missing workspace', async (t) => {
  const policyDirectory = t.testdir({
    'relative.yaml': 'filesystem: { read: [src] }',
    'large.yaml': '#'.repeat(2 ** 21),
  });
  const host = { account: { home: '/home/user' }, policyDirectory, reserved: [] };
  const resolvePolicy = (policy, workspace) =>
    resolvePlan({ policy, workspace, searchPath: '' }, host, new FsDependencyTracker());
  await assertRefusalType(t, true, () => resolvePolicy('relative'));
  await assertRefusalType(t, true, () => resolvePolicy('large'));
  await assertRefusalType(t, false, () => resolvePolicy('workspace', join(policyDirectory, 'absent')));
});

t.test('createRaceError omits the path from publicMessage', async (t) => {
  const error = createRaceError('/state/staged/a: No such file or directory');
  t.type(error, PrivateRefusal);
  t.match(error, { message: /\/state\/staged/, publicMessage: /^[^/]*Send the request again\.$/ });
});
