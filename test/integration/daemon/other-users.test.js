// Only root can connect or run a job as another user. Without root, only the shared socket is tested.
import { chmodSync, chownSync, existsSync, statSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { connectClient, isRoot, startDaemon } from '../../support/daemon.js';
import { expectRefusal, writeConfig } from '../../support/daemon-fixtures.js';

const [CLIENT_UID, SECOND_CLIENT_UID, UNLISTED_UID] = [61001, 61002, 61003];
const gid = isRoot ? 61000 : process.getgid();
const daemon = await startDaemon(t);
const sharedSocket = join(daemon.directory, 'shared/cordon.sock');
chmodSync(daemon.directory, 0o755);

/** The kernel records a peer's ids at connect(), which `connectClient` calls before its first await. */
async function dialAsUser(t, path, uid, groupId = gid) {
  process.setegid(groupId);
  process.seteuid(uid);
  const connectPromise = connectClient(path);
  process.seteuid(0);
  process.setegid(0);
  const connection = await connectPromise;
  t.teardown(() => connection.socket.destroy());
  return connection;
}

if (isRoot) {
  await t.test('another uid is refused even if the file modes allow the connection', async (t) => {
    await t.rejects(dialAsUser(t, daemon.socket, CLIENT_UID), { code: 'EACCES' });
    chmodSync(dirname(daemon.socket), 0o755);
    chmodSync(daemon.socket, 0o666);
    const client = await dialAsUser(t, daemon.socket, CLIENT_UID);
    for (const method of ['version', 'status', 'stop']) {
      t.match(await expectRefusal(client.call(method)), { code: 'FORBIDDEN', message: /only its own user/ });
    }
  });
}

const [ownedWorkspace, foreignWorkspace] = [
  daemon.createWorkspace(),
  daemon.createWorkspace({ readable: 'public', unreadable: 'private' }),
];
const uids = isRoot ? [CLIENT_UID, SECOND_CLIENT_UID] : [process.getuid()];
writeConfig(daemon, {
  sharedSocket: { path: sharedSocket, gid },
  principals: {
    agents: { uids, exposePorts: true, policies: ['sealed', 'workspace'], workspaces: [dirname(ownedWorkspace)] },
  },
});

await t.test('the shared socket has the configured group, and a listed uid needs no token', async (t) => {
  await daemon.stop();
  await daemon.start();
  t.match(statSync(sharedSocket), { gid, mode: 0o140660 });
  const client = await (isRoot ? dialAsUser(t, sharedSocket, CLIENT_UID) : connectClient(sharedSocket));
  t.same(await client.call('hello'), { principal: 'agents', roles: ['agent'] });
  t.equal((await client.run({ argv: ['id', '-u'] })).stdout, `${uids[0]}\n`);
  t.match(await expectRefusal(client.call('stop')), { code: 'FORBIDDEN' });
  client.socket.destroy();
});

if (isRoot) {
  chownSync(ownedWorkspace, CLIENT_UID, gid);
  chmodSync(join(foreignWorkspace, 'unreadable'), 0o600);

  await t.test('a uid outside the group, or without a principal, is refused', async (t) => {
    await t.rejects(dialAsUser(t, sharedSocket, CLIENT_UID, gid + 9), { code: 'EACCES' });
    const unlistedClient = await dialAsUser(t, sharedSocket, UNLISTED_UID);
    t.match(await expectRefusal(unlistedClient.run({ argv: ['true'] })), {
      code: 'FORBIDDEN',
      message: /No principal has uid/,
    });
  });

  await t.test("a root daemon gives a client no file access that the client's uid lacks", async (t) => {
    const client = await dialAsUser(t, sharedSocket, CLIENT_UID);
    t.match(await client.run({ workspace: ownedWorkspace, argv: ['touch', 'created'] }), { exitCode: 0 });
    t.equal(statSync(join(ownedWorkspace, 'created')).uid, CLIENT_UID);
    t.equal(
      (await client.run({ workspace: foreignWorkspace, shell: 'cat readable unreadable; touch created' })).stdout,
      'public',
    );
    const sandboxRef = await client.call('sandbox.open', { workspace: foreignWorkspace });
    t.match(await client.call('files.read', { ...sandboxRef, path: 'readable' }), { data: 'public' });
    await expectRefusal(client.call('files.read', { ...sandboxRef, path: 'unreadable' }));
    await expectRefusal(client.call('files.write', { ...sandboxRef, path: 'created', data: '' }));
    await expectRefusal(client.call('files.remove', { ...sandboxRef, path: 'readable' }));
    t.notOk(existsSync(join(foreignWorkspace, 'created')));
    t.match(await expectRefusal(client.call('ports.expose', { ...sandboxRef, port: 8000, hostPort: 80 })), {
      message: /privileged/,
    });
    const secondClient = await dialAsUser(t, sharedSocket, SECOND_CLIENT_UID);
    t.match(await expectRefusal(secondClient.run({ ...sandboxRef, argv: ['true'] })), { code: 'NOT_FOUND' });
  });

  await t.test("sandbox.open with staged writes is FORBIDDEN unless the client's uid owns the workspace", async (t) => {
    const client = await dialAsUser(t, sharedSocket, CLIENT_UID);
    t.match(await expectRefusal(client.call('sandbox.open', { workspace: foreignWorkspace, writes: 'staged' })), {
      code: 'FORBIDDEN',
    });
    const sandboxRef = await client.call('sandbox.open', { workspace: ownedWorkspace, writes: 'staged' });
    t.match(await client.run({ ...sandboxRef, argv: ['touch', 'staged'] }), { exitCode: 0 });
    await client.call('sandbox.apply', sandboxRef);
    t.equal(statSync(join(ownedWorkspace, 'staged')).uid, CLIENT_UID);
  });

  await t.test("sandbox.diff shows a client's files, and omits the content of files that it cannot read", async (t) => {
    const workspace = daemon.createWorkspace({ owned: 'old\n', removed: 'canary\n', replaced: 'canary\n' });
    for (const name of ['.', 'owned']) chownSync(join(workspace, name), CLIENT_UID, gid);
    for (const name of ['removed', 'replaced']) chmodSync(join(workspace, name), 0o600);
    const client = await dialAsUser(t, sharedSocket, CLIENT_UID);
    const sandboxRef = await client.call('sandbox.open', { workspace, writes: 'staged' });
    await client.run({
      ...sandboxRef,
      shell: 'echo new >owned; echo new >temporary; rm -f removed; mv -f temporary replaced',
    });
    // The host creates these paths after the job has staged them.
    await client.run({ ...sandboxRef, shell: 'echo new >late; mkdir inaccessible; echo new >inaccessible/file' });
    daemon.runOnHost(workspace, 'umask 077; echo canary >late');
    const getPatch = (paths) =>
      client.call('sandbox.diff', { ...sandboxRef, paths }).then(({ patch }) => patch, String);
    for (const state of ['open', 'closed']) {
      t.match(await getPatch(['owned', 'late']), /^# late: unreadable[^]*^-old\n\+new$/m, state);
      for (const paths of [undefined, ['removed'], ['replaced']]) t.notMatch(await getPatch(paths), /canary|Error/);
      if (state === 'open') await client.call('sandbox.close', sandboxRef);
    }
    daemon.runOnHost(workspace, 'mkdir -m 700 inaccessible; echo canary >inaccessible/file');
    t.match(await expectRefusal(client.call('sandbox.diff', sandboxRef)), {
      code: 'FORBIDDEN',
      message: /cannot be read/,
    });
  });
}
