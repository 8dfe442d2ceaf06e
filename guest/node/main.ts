/** The `node` guest: runs JavaScript or TypeScript in its own process, once or as a REPL. */
import { Console } from 'node:console';
import { Writable } from 'node:stream';
import { Channel } from '../javascript/channel.ts';
import { getSourceName } from '../javascript/compile.ts';
import { evaluateCode } from './evaluate.ts';
import { runOneShotJob } from './one-shot.ts';
import { prepareProcess } from './process-state.ts';
import { Repl } from './repl.ts';

/** V8 compiles a function on its first call, which would otherwise delay the job. */
async function warmUpRuntime(): Promise<void> {
  const code = 'const a = [1, "b"].map((c) => ({ c })); for (let i = 0; i < 1; i++) await a.at(i); a.length + 1';
  await evaluateCode({ code, isRepl: false, cwd: '/' }, getSourceName(), (continuation) => continuation());
  new Console(new Writable({ write: (_chunk, _encoding, callback) => callback() })).log('%s', 1, { a: [1] });
  process.cpuUsage(process.cpuUsage());
  process.resourceUsage();
}

async function main(): Promise<void> {
  process.on('SIGINT', () => undefined);
  prepareProcess();
  await warmUpRuntime();

  const channel = new Channel();
  let repl: Repl | undefined;
  channel.serveRequests({
    evaluateRequest(request) {
      if (request.isRepl) (repl ??= new Repl(channel)).evaluateRequest(request);
      else runOneShotJob(request, channel);
    },
    interruptCall: () => repl?.interruptCall(),
  });
}

void main();
