import { text } from 'node:stream/consumers';
import t from 'tap';
import { evaluateInNewGuest, startGuest } from './fixtures.js';

const files = {
  'node_modules/esm/package.json': '{ "type": "module", "exports": { "import": "./main.js" } }',
  'node_modules/esm/main.js':
    'export let count = 0; export const add = () => count++; export default typeof setTimeout;',
  'node_modules/cjs/index.js': 'exports.name = "cjs";',
  'data.json': '[1]',
};
const evaluateOneShot = (t, code, request) => evaluateInNewGuest(t, 'node', code, { files, request });

await t.test('import and require load packages from the workspace', async (t) => {
  const code = `add();
    import kind, { count, add } from 'esm';
    import * as cjs from 'cjs';
    import data from './data.json' with { type: 'json' };
    import { setTimeout } from 'node:timers/promises';
    [kind, count, cjs.name, data, require('cjs').name, (await import('esm')).count,
      setTimeout === globalThis.setTimeout, import.meta.dirname === process.cwd()]`;
  const { value, stderr } = await evaluateOneShot(t, code);
  t.strictSame([value, stderr], [['function', 1, 'cjs', [1], 'cjs', 1, false, true], '']);
  t.match((await evaluateOneShot(t, 'import { absent } from "esm"')).error, {
    name: 'SyntaxError',
    message: /'absent'/,
  });
});

await t.test('import bindings persist across REPL calls', async (t) => {
  const { evaluateInRepl } = await startGuest(t, 'node', { files });
  await evaluateInRepl('import { add, count, SomeType } from "esm"; const n: number = 1');
  t.equal((await evaluateInRepl('add(); count + n')).value, 2);
});

await t.test('eval applies the cwd, env and umask of the request, and provides stdin', async (t) => {
  const guest = await startGuest(t, 'node');
  guest.child.stdin.end('in');
  const code =
    '[process.cwd(), { ...process.env }, process.umask(), new Date(0).getHours(), `${await process.stdin.toArray()}`]';
  const { value } = await guest.evaluateCode(code, { env: { TZ: 'Asia/Tokyo' }, umask: 0o77 });
  t.strictSame(value, [guest.cwd, { TZ: 'Asia/Tokyo' }, 0o77, 9, 'in']);
});

await t.test('process.exit() and process.exitCode set the exit status', async (t) => {
  t.match(await evaluateOneShot(t, 'console.log("output"); process.exit(3)'), {
    type: undefined,
    status: 3,
    stdout: 'output\n',
  });
  t.match(await evaluateOneShot(t, 'process.exitCode = 4; "v"'), {
    outcome: 'exited',
    value: 'v',
    exitCode: 4,
    reusable: false,
  });
  const listenerCode = 'process.on("exit", () => console.log("last")).on("uncaughtException", () => {});';
  const handledResult = await evaluateOneShot(t, `${listenerCode} setTimeout(() => null.x); 1`);
  t.match(handledResult, { outcome: 'exited', value: 1, exitCode: undefined, stdout: 'last\n' });
});

await t.test('process.exit() does not truncate output written to a pipe', async (t) => {
  const guest = await startGuest(t, 'node', { isStdoutPiped: true });
  const outputPromise = text(guest.child.stdout);
  await guest.evaluateCode('process.stdout.write("x".repeat(4e6)); process.exit()');
  t.equal((await outputPromise).length, 4e6);
});
