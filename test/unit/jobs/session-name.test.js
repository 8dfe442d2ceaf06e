import t from 'tap';
import { getSessionName } from '../../../src/jobs/session-name.ts';

t.test("getSessionName returns the program, and a runner's arguments up to the program that it runs", async (t) => {
  const expectedNames = {
    'claude --resume 1234': 'claude',
    './a/server serve': './a/server',
    'node a.js --port 1': 'node a.js',
    'node --import tsx a.ts data': 'node tsx a.ts',
    'npx -y @example/server@1.2.3 data': 'npx @example/server',
    'npx --package=server@latest serve data': 'npx --package=server@latest serve',
    'pnpm dlx server@latest data': 'pnpm dlx server',
    'uv --directory tools run server.py data': 'uv tools run server.py',
    'python3.13 -u -m server data': 'python3.13 server',
    'env TOKEN=canary node a.js data': 'env node a.js',
  };
  for (const [commandLine, expectedName] of Object.entries(expectedNames))
    t.equal(getSessionName(commandLine.split(' ')), expectedName, commandLine);
  t.equal(getSessionName(['bash', '-c', 'A=1 server']), 'bash A=1 server');
});
