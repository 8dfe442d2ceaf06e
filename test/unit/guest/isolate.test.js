import { Console } from 'node:console';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { PassThrough } from 'node:stream';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { startGuest } from './fixtures.js';

const { evaluateCode } = await startGuest(t, 'isolate');

await t.test('eval does not expose the globals, prototypes or timers of an earlier job', async (t) => {
  await evaluateCode(
    'globalThis.leaked = 1; Array.prototype.leaked = 1; setInterval(console.log, 1, "leaked"); throw 1',
  );
  const result = await evaluateCode('await new Promise((r) => setTimeout(r, 10)); [typeof leaked, typeof [].leaked]');
  t.strictSame([result.value, result.stdout, result.reusable], [['undefined', 'undefined'], '', true]);
});

await t.test('eval provides a frozen `env`, and no reference to the worker', async (t) => {
  const code = '[env, Object.isFrozen(env), typeof process, typeof require, typeof cordon, typeof $0, [...arguments]]';
  const { value } = await evaluateCode(code, { env: { A: 'b' } });
  t.strictSame(value, [{ A: 'b' }, true, 'undefined', 'undefined', 'undefined', 'undefined', []]);
});

await t.test('console methods print the same output as in Node', async (t) => {
  for (const code of [
    'console.log("a", 1, -0, 2n, null, undefined, Symbol("s"), [1, , 3], { a: { b: { c: { d: 1 } } } })',
    'class A { x = new Map([[{}, new Set([1])]]) }; console.info(new A(), A, class B extends A {}, async () => {})',
    'const o = { get g() { return 1 }, f() {}, [Symbol("k")]: /x/g, d: new Date(0) }; o.o = o; console.debug(o)',
    'console.log(Array.from({ length: 500 }, (_, i) => i), new Float64Array(200), Object.create(null), Object(1))',
    'console.log("%s %d %j %o %%", { toString: () => "custom" }, "2", { a: [[[[[[1]]]]]] }, "s", "more"); console.log()',
    'console.table([{ a: 1, b: "x" }, { a: 2 }]); console.dir({ a: { b: { c: { d: { e: { f: 1 } } } } } }, { depth: null })',
    'console.group("g"); console.log("a\\nb"); console.count(); console.groupEnd(); console.count()',
    'console.error("e", [1]); console.warn("w"); console.assert(true, "no"); console.assert(false, "n=%d", 1)',
  ]) {
    const [stdout, stderr] = [new PassThrough(), new PassThrough()];
    new Function('console', code)(new Console({ stdout, stderr }));
    const result = await evaluateCode(code);
    t.strictSame([result.stdout, result.stderr], [await text(stdout.end()), await text(stderr.end())], code);
  }
  t.match((await evaluateCode('\nconsole.log(new TypeError("t"))')).stdout, /^TypeError: t\n {4}at <code>:2:\d+\n$/);
});

await t.test('TextEncoder, URL, crypto, timers and other web globals return the same values as in Node', async (t) => {
  for (const code of [
    '[...new TextEncoder().encode("é😀")]',
    'new TextEncoder().encodeInto("a😀", new Uint8Array(3))',
    '(d => d.decode(Uint8Array.of(195), { stream: true }) + d.decode(Uint8Array.of(169)))(new TextDecoder())',
    '(u => (u.searchParams.append("b", "c d"), u.port = 81, [u.href, u.origin]))(new URL("../x?a=1", "http://example.com/p/q"))',
    '(u => (u.searchParams, u.search = "z=1", [...u.searchParams]))(new URL("http://example.com"))',
    '(p => (p.set("b", 0), p.delete("c"), p.sort(), `${p}`))(new URLSearchParams("b=1&a=é&b=2&c"))',
    '[URL.canParse("invalid"), btoa("hi"), atob("aGk="), crypto.randomUUID().length, performance.now() >= 0]',
    '(() => { try { atob("*") } catch (error) { return error.name } })()',
    'crypto.getRandomValues(new Uint32Array(8)).some(Boolean)',
    '(o => (o.o = o, (c => [c !== o, c.o === c, c.m.get(1).getTime(), c.t[0]])(structuredClone(o))))({ m: new Map([[1, new Date(5)]]), t: Int8Array.of(3) })',
    'new Promise((r) => { const s = []; clearTimeout(setTimeout(() => s.push(0))); setImmediate(() => { s.push(2); setTimeout(r, 9, s) }); queueMicrotask(() => s.push(1)) })',
  ]) {
    t.strictSame((await evaluateCode(code)).value, await (0, eval)(code), code);
  }
});

await t.test(
  'structuredClone, DOMException, AbortSignal, Headers and Response return the same values as in Node',
  async (t) => {
    for (const expression of [
      ...['new URL("http://example.com")', 'Temporal.Duration.from("PT1H")', 'new Intl.Collator()', '[].values()']
        .concat('Object(Symbol())', '(function* () {})()', 'new WeakMap()', '() => {}', 'new (class { a = 1 })()')
        .map((value) => `structuredClone({ value: ${value} })`),
      'structuredClone(new DOMException("m", "AbortError")).code',
      '["Error", "IndexSizeError", "SyntaxError", "TimeoutError", "x"].map((name) => new DOMException("", name).code)',
      `{ const c = new AbortController(), s = c.signal, any = AbortSignal.any([s]), log = [], removed = () => log.push(0);
      s.addEventListener("abort", function () { log.push(this === s); s.removeEventListener("abort", removed) });
      s.onabort = () => log.push(2); s.addEventListener("abort", removed); any.onabort = () => log.push(4);
      s.addEventListener("abort", { handleEvent: () => log.push(3) });
      s.addEventListener("abort", () => log.push(5), { signal: AbortSignal.abort() }); c.abort(); log }`,
      ...['{ "a b": 1 }', '{ a: "x\\ny" }', '{ a: "€" }', '{ A: " x\\xa0" }', 'null'].map(
        (init) => `[...new Headers(${init})]`,
      ),
      ...['{ status: 99 }', '{ status: 204 }', '{ status: "201" }', '{ statusText: "\\n" }'].map(
        (init) => `new Response("", ${init}).status`,
      ),
      'Response.json(undefined)',
    ]) {
      const code = `(() => { try { return eval(${JSON.stringify(expression)}) } catch (e) { return [e.name, e instanceof DOMException && e.code] } })()`;
      t.strictSame((await evaluateCode(code)).value, (0, eval)(code), expression);
    }
  },
);

await t.test('structuredClone throws DataCloneError for a Proxy without calling a trap, as in Node', async (t) => {
  for (const value of [
    'new Proxy({}, traps)',
    'new Proxy([], traps)',
    'new Proxy(() => {}, {})',
    'new Map([[1, { nested: new Proxy({}, traps) }]])',
    'Proxy.revocable({}, traps).proxy',
    '(({ proxy, revoke }) => (revoke(), proxy))(Proxy.revocable({}, {}))',
  ]) {
    const code = `{ const calls = [], traps = new Proxy({}, { get: (_, trap) => void calls.push(trap) });
      try { structuredClone(${value}) } catch (error) { [error.name, calls] } }`;
    t.strictSame([(await evaluateCode(code)).value, (0, eval)(code)], Array(2).fill(['DataCloneError', []]), value);
  }
  const code = `[Proxy.name, Proxy.length, Proxy.revocable.name, 'prototype' in Proxy, new Proxy({}, { get: () => 1 }).a]`;
  t.strictSame((await evaluateCode(code)).value, (0, eval)(code), 'Proxy itself behaves as in Node');
});

await t.test('eval suggests the node runtime in a TypeError only if crypto.subtle caused it', async (t) => {
  const hintPattern = /The isolate runtime has no crypto\.subtle: use the node runtime/;
  for (const code of [
    ...Object.keys(SubtleCrypto.prototype).map((method) => `await crypto.subtle.${method}()`),
    'const key: string = "";\nawait globalThis.crypto.subtle\n  .sign(key)',
    'crypto["subtle"]["verify"]()',
    'const { subtle } = crypto; subtle.sign()',
    'const api = crypto.subtle; function sign() { api.sign() }\nsign()',
    'function sign() { const api = crypto.subtle; return api.sign() }\nsign()',
    'const { sign } = crypto.subtle',
  ]) {
    t.match((await evaluateCode(code)).error.message, hintPattern, code);
  }
  for (const code of [
    'let hash; hash.digest()',
    'crypto.subtle?.digest(); let hash; hash.digest()',
    'const options = {}; options.subtle.sign()',
    'const api = crypto.subtle; ((api) => api.sign())()',
    `throw new TypeError("Cannot read properties of undefined (reading 'digest')")`,
  ]) {
    const { name, message } = (await evaluateCode(code)).error;
    t.strictSame([name, hintPattern.test(message)], ['TypeError', false], code);
  }
  t.strictSame((await evaluateCode('[typeof crypto.subtle, "subtle" in crypto]')).value, ['undefined', false]);
  const { evaluateInRepl } = await startGuest(t, 'isolate');
  await evaluateInRepl('const { subtle: api } = crypto');
  t.match((await evaluateInRepl('await api.sign()')).error.message, hintPattern, 'an alias from an earlier REPL call');
});

await t.test('eval suggests the node runtime in the error for a Node-only global', async (t) => {
  for (const code of ['Buffer.from("")', 'require("fs")', 'process.env', 'crypto.subtle.digest("SHA-256")']) {
    t.match((await evaluateCode(code)).error.message, /use the node runtime/, code);
  }
});

await t.test('eval throws SyntaxError for a TypeScript namespace that contains values', async (t) => {
  for (const code of [
    'namespace A { export const a = 1 }',
    'module A.B { f() }',
    'namespace A { namespace B { f() } }',
  ]) {
    t.match((await evaluateCode(code)).error, { name: 'SyntaxError', message: /contains values/ }, code);
  }
  for (const code of [
    'namespace A { export type T = {}; /* c */ }',
    'declare namespace A { namespace B { const a: 1 } }',
  ]) {
    t.equal((await evaluateCode(`${code}\n1`)).value, 1, code);
  }
});

await t.test('setTimeout throws when 10,000 timers are pending', async (t) => {
  t.match((await evaluateCode('for (;;) setTimeout(() => {}, 1e6)')).error, { message: /10000 timers/ });
});

await t.test('fetch supports bodies, redirects, concurrency and abort signals, and limits the body size', async (t) => {
  const closeResolvers = Promise.withResolvers();
  const server = createServer(async (request, response) => {
    if (request.url === '/hang') response.on('close', closeResolvers.resolve).write('start');
    else if (request.url === '/moved') response.writeHead(302, { location: '/' }).end();
    else if (request.url === '/large') response.end(Buffer.alloc(33 * 2 ** 20));
    else if (request.url !== '/no-response') {
      response.setHeader('x-method', request.method);
      response.end(JSON.stringify([request.headers['x-a'], await text(request)]));
    }
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  t.teardown(() => server.close().closeAllConnections());
  const evaluateWithUrl = (code) => evaluateCode(code, { input: `http://127.0.0.1:${server.address().port}` });

  const postCode = `const r = await fetch(input, { method: 'POST', headers: { 'X-A': 'b' }, body: 'é' });
    [r.ok, r.headers.get('X-Method'), await r.clone().json(), (await r.arrayBuffer()).byteLength]`;
  t.strictSame((await evaluateWithUrl(postCode)).value, [true, 'POST', ['b', 'é'], 10]);
  t.equal((await evaluateWithUrl('(await fetch(input + "/moved")).redirected')).value, true);
  const concurrentCode =
    '(await Promise.all(Array.from({ length: 100 }, () => fetch(input).then((r) => r.text())))).length';
  t.equal((await evaluateWithUrl(concurrentCode)).value, 100);
  t.match((await evaluateWithUrl('(await fetch(input + "/large")).bytes()')).error.message, /limit of 32 MB/);
  t.equal(
    (await evaluateWithUrl('fetch(input + "/no-response", { signal: AbortSignal.timeout(20) })')).error.name,
    'TimeoutError',
  );
  t.equal((await evaluateWithUrl('(await fetch(input + "/hang")).status')).value, 200);
  await t.resolves(closeResolvers.promise, 'an open response is aborted when the job ends');
});

await t.test('eval returns the outcome `memory` at the heap limit', async (t) => {
  for (const code of [
    'const items = []; for (;;) items.push(new Array(1e5).fill(1))',
    'const items = []; for (;;) items.push(new ArrayBuffer(2 ** 23))',
    'new Array(3e7).fill(1.5).length',
  ]) {
    t.equal((await (await startGuest(t, 'isolate')).evaluateCode(code)).outcome, 'memory', code);
  }
});

await t.test('setTimeout near the stack limit of the isolate does not overflow the stack of the worker', async (t) => {
  const guest = await startGuest(t, 'isolate');
  // An error from the worker is rethrown in the isolate by decodeReply(), which is then its top frame.
  const code = `let depth = 0; const workerErrors = [];
const recurse = (level) => {
      try { recurse(level + 1); } catch { depth ||= level; }
      if (level < depth - 300) return;
      try { clearTimeout(setTimeout(() => {}, 1)); } catch (error) { workerErrors.push(error); }
    };
    recurse(0);
    [depth > 30000, workerErrors.filter(({ stack }) => /^\\s+at decodeReply /.test(stack.split('\\n')[1])).length]`;
  t.strictSame((await guest.evaluateCode(code)).value, [true, 0]);
  t.equal((await guest.evaluateCode('await new Promise((resolve) => setTimeout(resolve, 1, 7))')).value, 7);
});
