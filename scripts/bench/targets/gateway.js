// The gateway's latency and throughput. curl reports the times, so they exclude sandbox startup.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { startSrt } from '../srt.js';
import { runOnHost } from '../workloads.js';

export async function startOrigin(bench) {
  const server = spawn(process.execPath, [join(import.meta.dirname, '../origin.js')]);
  bench.teardown(() => server.stdin.end());
  return `127.0.0.1:${parseInt(await once(server.stdout, 'data'))}`;
}

/** srt does not proxy loopback addresses unless `--noproxy` overrides that. */
const createFetchRow = (path, target, rounds) => async (bench) => {
  const [origin, workspace] = [await startOrigin(bench), bench.createProject()];
  const runInSrt = await startSrt(bench, [origin]);
  const shell = `curl -fsS --noproxy '' -H 'Connection: close' -w '%{time_total}\\n' -o /dev/null 'http://${origin}/${path}'`;
  const withCurlTimes = (run) => async () => ({
    timesMs: (await run()).stdout
      .trim()
      .split('\n')
      .map((seconds) => 1000 * seconds),
  });
  return {
    cordon: { run: withCurlTimes(() => bench.run({ shell, policy: { network: { allow: [origin] } } })) },
    references: [
      { name: 'srt', run: withCurlTimes(() => runInSrt(workspace, shell)), target },
      { name: 'direct', run: withCurlTimes(() => runOnHost(['bash', '-c', shell], { env: bench.daemon.env })) },
    ],
    rounds,
  };
};

export const gatewayRows = {
  'a 500 MB download through the gateway': createFetchRow('500', 1 / 4, 5),
  'a request on a new connection': createFetchRow('0?[1-50]', 0.5, 10),
};
