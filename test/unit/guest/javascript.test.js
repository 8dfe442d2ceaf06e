import t from 'tap';
import { MAX_JSON_DEPTH } from '../../../src/common/protocol/wire.ts';
import { evaluateInNewGuest, createSampleTools, startGuest } from './fixtures.js';

const VALUE_CASES = [
  ['1+1', 2],
  ['', null],
  ['"text" // comment', 'text'],
  ['#!/usr/bin/env node\n3;;', 3],
  ['const a = 1', null],
  ['{a: 1}', { a: 1 }],
  ['const b = 2\n{b, "c": [b]};', { b: 2, c: [2] }],
  ['{ const c = 3; c }', 3],
  ['if (false) 1; else if (true) { 2 } else 3', 2],
  ['if (true) 1\nelse 2', 1],
  ['try { null.x } catch { "caught" } finally { 0 }', 'caught'],
  ['if (true) return 4; 5', 4],
  ['Promise.resolve(6)', 6],
  ['await(7)', 7],
  ['let sum = 0; for await (const n of [1, 2]) sum += await n\nsum', 3],
  ['hoisted(); function hoisted() { return 1 }; hoisted.name', 'hoisted'],
  ['"use strict"; (function () { return this })() === undefined', true],
  ['export const e = 1; export default (e); export { e as f }; export function g() { return e }\ng()', 1],
  ['interface P { x: number }\nenum E { A = 2 }\nconst p: P = { x: E.A };\n{p, q: 1 as number}', { p: { x: 2 }, q: 1 }],
  ['const id = (x) => x; id<string>("typed")', 'typed'],
  ['new Map<string, number>([["a", 1]]).size', 1],
  ['1 < 2 && 3 > (2)', true],
  ['[undefined, NaN, 1n, new Date(0), Symbol("s")]', [null, 'NaN', '1n', '1970-01-01T00:00:00.000Z', 'Symbol(s)']],
  ['({ m: new Map([[1, {}]]), s: new Set("a") })', { m: 'Map(1) { 1 => {} }', s: "Set(1) { 'a' }" }],
  ['class Point { x = 1 }; [new Point(), function f() {}]', ['Point { x: 1 }', '[Function: f]']],
  ['new Uint8Array([1, 2])', 'Uint8Array(2) [ 1, 2 ]'],
  ['const shared = {}; const o = { a: shared, b: shared }; o.o = o; o', { a: {}, b: {}, o: '[Circular]' }],
];

const ERROR_CASES = [
  ['1\n2\nnull.x', 'TypeError', 3],
  ['function f() {\n  throw new RangeError("no")\n}\nawait 1\nf()', 'RangeError', 2],
  ['type A = {\n  a: 1\n}\nconst a: A = missing', 'ReferenceError', 4],
  ['1\nconst = 2\n3', 'SyntaxError', 2],
  ['let n: number = 1\n\nlet m = (;', 'SyntaxError', 3],
  ['\nawait tools.fail()', 'ToolError', 2],
  ['\nawait tools.echo({ n: 1n })', 'TypeError', 2],
  ['\nimport "./absent.js"', 'Error', 2],
];

const getDepth = (value) => (Array.isArray(value) ? 1 + getDepth(value[0]) : 0);

for (const [runtime, isRepl] of [
  ['isolate', false],
  ['isolate', true],
  ['node', true],
]) {
  await t.test(
    `${runtime}, ${isRepl ? 'REPL' : 'one-shot'}: eval returns values, errors and tool results`,
    async (t) => {
      const guest = await startGuest(t, runtime, { tools: createSampleTools() });
      const evaluateCode = (code, request) => guest.evaluateCode(code, { isRepl, ...request });

      for (const [code, expected] of VALUE_CASES) {
        const { value, error, stderr } = await evaluateCode(code);
        t.strictSame({ value, error, stderr }, { value: expected, error: null, stderr: '' }, `the value of ${code}`);
      }
      for (const [code, name, line] of ERROR_CASES) {
        const { outcome, error } = await evaluateCode(code);
        const frames = error.stack.split('\n').filter((text) => /^\s+at /.test(text));
        t.strictSame([outcome, error.name], ['threw', name], code);
        t.match(frames[0], new RegExp(`>:${line}:\\d+`), 'the top frame has the expected line number');
        t.notOk(
          frames.filter((frame) => !/<(code|call \d+)>/.test(frame)).join(),
          'the stack has no frame of the guest',
        );
      }
      t.match(
        (await evaluateCode('throw { code: 7 }')).error.message,
        '{ code: 7 }',
        'a thrown non-error is described',
      );
      t.match(await evaluateCode('Promise.reject(new Error("unhandled")); 1'), {
        outcome: 'threw',
        error: { message: 'unhandled' },
      });
      t.strictSame((await evaluateCode('input', { input: { a: [1] } })).value, { a: [1] });
      t.equal(
        getDepth((await evaluateCode('let d = []; for (let i = 0; i < 9999; i++) d = [d]; d')).value),
        MAX_JSON_DEPTH,
      );
      t.match((await evaluateCode('"€".repeat(6e6)')).error.message, /limit of 16 MB/, 'the limit counts bytes');
      const exponentialCode = 'let w = "x".repeat(1e4); for (let i = 0; i < 99; i++) w = [w, w]; w';
      t.match(
        (await evaluateCode(exponentialCode)).error.message,
        /limit of 16 MB/,
        'an exponentially large value is refused',
      );
      const concurrentResult = await evaluateCode(
        'Promise.all([tools.barrier({ q: 1, absent: undefined }), tools.barrier()])',
      );
      t.strictSame(concurrentResult.value, [{ q: 1 }, null], 'tools run concurrently');
      t.equal((await evaluateCode('try { await tools.fail() } catch (error) { error.message }')).value, 'no such row');
    },
  );
}

for (const runtime of ['isolate', 'node']) {
  await t.test(`${runtime}: a one-shot eval ends when its event loop drains or an error is uncaught`, async (t) => {
    const evaluateOneShot = (code) => evaluateInNewGuest(t, runtime, code, { tools: createSampleTools() });
    t.match(
      (await evaluateOneShot('\nconsole.log(new Error("e"))')).stdout,
      /^Error: e\n {4}at <code>:2:\d+\n(?![^]*cjs)/,
    );
    const deferredCode = 'setTimeout(() => tools.echo("late").then(console.log), 5); const v = 1; {v}';
    t.match(await evaluateOneShot(deferredCode), { outcome: 'exited', value: { v: 1 }, stdout: 'late\n' });
    const failingCode = 'setInterval(() => {}, 1e3); setTimeout(() => { throw new Error("late") }); 1';
    t.match(await evaluateOneShot(failingCode), { outcome: 'threw', value: null, error: { message: 'late' } });
    t.match(await evaluateOneShot('await new Promise(() => {})'), {
      outcome: 'threw',
      error: { message: /can never settle/ },
    });
  });

  await t.test(`${runtime}: eval retains REPL bindings across calls, and allows redeclaration`, async (t) => {
    const { evaluateInRepl, waitForOutput } = await startGuest(t, runtime);
    await evaluateInRepl(
      'var a = 1\nlet [b, { c = 3 }] = [2, {}], u\nconst d = 4\nclass E {}\nfunction f() { return g() + d }',
    );
    await evaluateInRepl(
      'function g() { return 1 }; for (var i = 0; i < 2; i++) { var j = i; let inner }; for (var k in [0]);',
    );
    const bindings = await evaluateInRepl('[a, b, c, u, E.name, f(), i, j, k, typeof inner]');
    t.strictSame(bindings.value, [1, 2, 3, null, 'E', 5, 2, 1, '0', 'undefined']);
    t.equal(
      (await evaluateInRepl('const d = 10; function g() { return 2 }; class E {}; f()')).value,
      12,
      'redeclarations replace the bindings',
    );
    t.match((await evaluateInRepl('d = 0')).error, { message: /constant/ });
    t.equal((await evaluateInRepl('let b; var a; typeof b + a')).value, 'undefined1');
    t.equal((await evaluateInRepl('let before = 1; null.x')).outcome, 'threw');
    t.equal((await evaluateInRepl('before')).value, 1, 'bindings persist after an error');
    t.equal((await evaluateInRepl('class Map {}; const JSON = 1, process = 2; [JSON, process].length')).value, 2);
    t.match(await evaluateInRepl('const tick = setInterval(() => console.log("tick"), 5); 1'), {
      value: 1,
      reusable: true,
    });
    await waitForOutput('tick');
    t.equal((await evaluateInRepl('clearInterval(tick)')).outcome, 'exited');
  });

  await t.test(`${runtime}: interrupt stops the call and preserves the variables`, async (t) => {
    const { evaluateInRepl, waitForOutput, interruptCall } = await startGuest(t, runtime, {
      tools: createSampleTools(),
    });
    interruptCall();
    await evaluateInRepl('1');
    for (const code of [
      'console.log("started"); for (;;) try { while (true); } catch {}',
      'await new Promise((r) => setTimeout(r)); console.log("started"); while (true);',
      'console.log("started"); while (true) await 1',
      ...(runtime === 'isolate'
        ? ['await new Promise(() => setTimeout(() => { console.log("started"); for (;;); }))']
        : []),
      'setTimeout(console.log, 20, "started"); await tools.hang()',
      'setTimeout(console.log, 20, "started"); await new Promise((r) => (resume = r)); counter = 2',
    ]) {
      await evaluateInRepl('let counter = 1, resume');
      const pendingResult = evaluateInRepl(code);
      await waitForOutput('started');
      interruptCall();
      t.match(await pendingResult, { outcome: 'interrupted', reusable: true }, code);
      const nextResult = await evaluateInRepl(
        'globalThis.resume?.(); await new Promise((r) => setTimeout(r)); globalThis.counter',
      );
      t.strictSame([nextResult.value, nextResult.stderr], [1, '']);
    }
  });
}
