import t from 'tap';
import { OutputLog } from '../../../../src/jobs/persistent/output-log.ts';

t.test(
  'OutputLog retains at most 256 MB across all logs, and read() returns the offset after the dropped bytes',
  async (t) => {
    const output = Buffer.alloc(10 * 2 ** 20, 'x');
    output.write('end', output.length - 3);
    const logs = [Buffer.from('short'), ...Array(40).fill(output)].map((chunk) => {
      const log = new OutputLog(output.length);
      log.append(chunk);
      log.end();
      return log;
    });
    t.equal((await logs.shift().read(0, 'utf8')).data, 'short');
    t.ok(logs.reduce((sum, log) => sum + output.length - log.droppedBytes, 0) <= 256 * 2 ** 20);
    t.equal((await logs[0].read(0, 'utf8')).offset, output.length / 2);
    t.same(await logs[0].read(output.length - 3, 'utf8'), {
      data: 'end',
      offset: output.length - 3,
      next: output.length,
      ended: true,
    });
  },
);
