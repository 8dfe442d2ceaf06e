import { once } from 'node:events';
import net from 'node:net';
import t from 'tap';
import { getPeerUid } from '../../../../src/network/listeners/netlink.ts';
import { startTcpServer } from '../../../support/network.js';

for (const [listenHost, connectHost] of [
  ['127.0.0.1', '127.0.0.1'],
  ['127.0.0.1', '::ffff:127.0.0.1'],
  ['::1', '::1'],
]) {
  t.test(
    `getPeerUid returns the uid of a client of ${connectHost}, and undefined after the client closes`,
    async (t) => {
      const { server, port } = await startTcpServer(t, undefined, listenHost);
      const client = net.connect(port, connectHost);
      const [serverSocket] = await once(server, 'connection');
      t.equal(getPeerUid(serverSocket), process.geteuid());
      client.end();
      await once(serverSocket.resume(), 'end');
      t.equal(getPeerUid(serverSocket), process.geteuid(), 'after a half-close');
      await once(client.destroy(), 'close');
      t.equal(getPeerUid(serverSocket), undefined);
    },
  );
}
