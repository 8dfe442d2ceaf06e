import t from 'tap';
import { requestQuota } from '../../../src/common/heap-quota.ts';

t.test(
  'requestQuota.reserve counts the parsed size, and accepts a small request while large ones get BUSY',
  async (t) => {
    const text = `{"input":[${Array(950_000).fill('{}').join()}]}`;
    const reservations = new DisposableStack();
    const exhaustQuota = () => {
      for (let index = 0; index < 72; index++) reservations.use(requestQuota.reserve(text));
    };
    t.throws(exhaustQuota, { code: 'BUSY' });
    t.doesNotThrow(() => reservations.use(requestQuota.reserve('{"jsonrpc":"2.0","id":1,"method":"health"}')));
    reservations.dispose();
    t.doesNotThrow(() => requestQuota.reserve(text)[Symbol.dispose]());
  },
);
