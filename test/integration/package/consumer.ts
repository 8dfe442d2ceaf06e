// A program that depends on the installed package. scripts/test-install checks its types, and then runs it.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { connect, type RunResult } from 'cordon';
import { testCordon } from 'cordon/testing';

const cordon = await connect();
const workspace = process.cwd();
const echoResult: RunResult = await cordon.run({ argv: ['echo', 'hello'], workspace });
assert.equal(echoResult.stdout, 'hello\n');
for (const runtime of ['isolate', 'node'] as const)
  assert.equal((await cordon.eval('const n: number = 6; n * 7', { runtime })).value, 42);
assert.match((await cordon.run({ shell: 'tty', pty: true })).stdout, /^\/dev\//);

// @ts-expect-error Shows that the package's declarations resolve: `argv` must be an array.
await assert.rejects(cordon.run({ argv: 'echo' }), { code: 'INVALID_REQUEST' });

const overwriteResult = await cordon.run({ shell: 'echo >> node_modules/cordon/package.json', workspace });
assert.notEqual(overwriteResult.exitCode, 0, 'a job cannot change the installed code');

const fixture = await testCordon(undefined, { upstream: { 'example.com': 'stub' } });
assert.equal((await fixture.run('curl -sS https://example.com')).stdout, 'stub');
await fixture.close();

assert.match(readFileSync(new URL(import.meta.resolve('cordon/schemas/policy.json')), 'utf8'), /filesystem/);
await assert.rejects(import('cordon/ai' as string), /Cannot find package 'ai'/, 'the frameworks are optional');
