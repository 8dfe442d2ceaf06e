/** Runs first in every isolate: installs the globals, and exports the entry points as the global `cordon`. */
import type { Json } from '../../../src/common/protocol/wire.ts';
import { describeError } from '../../javascript/errors.ts';
import { createScope, defineGlobal, type Program } from '../../javascript/scope.ts';
import { createTools } from '../../javascript/tools.ts';
import { renderValue } from '../../javascript/values.ts';
import type { EntryPoints, CallRequest } from '../bridge.ts';
import { AbortController, AbortSignal } from './abort.ts';
import { structuredClone, trackProxies } from './clone.ts';
import { createConsole } from './console.ts';
import { atob, btoa, crypto, TextDecoder, TextEncoder } from './encoding.ts';
import { fetch, Headers, Response } from './fetch.ts';
import { callHost, completeTask, DOMException, awaitTask } from './host.ts';
import { createTimers } from './timers.ts';
import { URL, URLSearchParams } from './url.ts';
import { inspectValue } from './value-preview.ts';

const rejectImport = (specifier: string): Promise<never> =>
  Promise.reject(new Error(`Cannot import '${specifier}': an isolate has no modules. Use the node runtime.`));

function createEntryPoints(): EntryPoints {
  let currentCallId: number | undefined;

  async function runProgram({ callId, input, tools, env }: CallRequest, program: Program): Promise<void> {
    currentCallId = callId;
    const runContinuation = (continuation: () => void): void => {
      if (currentCallId === callId) continuation();
    };
    try {
      defineGlobal('input', input);
      defineGlobal('env', Object.freeze(env));
      defineGlobal(
        'tools',
        createTools(tools, inspectValue, (name, args) => awaitTask<Json>(callHost('callTool', name, args))),
      );
      const value = await program(createScope({ meta: {}, import: rejectImport, runContinuation }))();
      callHost('reportResult', callId, renderValue(value, inspectValue));
    } catch (error) {
      callHost('reportError', callId, describeError(error, inspectValue));
    }
  }

  return {
    startCall: (request, program) => void runProgram(JSON.parse(request) as CallRequest, program as Program),
    completeTask,
    abandonCall: () => (currentCallId = undefined),
  };
}

const globals = {
  ...createTimers((error) => callHost('reportError', null, describeError(error, inspectValue))),
  ...{ AbortController, AbortSignal, DOMException, Headers, Response, TextDecoder, TextEncoder, URL, URLSearchParams },
  ...{ atob, btoa, crypto, fetch, structuredClone },
  console: createConsole(),
  performance: { now: () => callHost('getElapsedMs') },
  cordon: createEntryPoints(),
};
// Warm-up: V8 compiles a function on its first call, which would otherwise delay the job.
createScope({ meta: {}, import: rejectImport, runContinuation: () => undefined });
createTools([], inspectValue, () => Promise.resolve(null));
renderValue([{ a: callHost('getElapsedMs') }], inspectValue);
for (const [name, value] of Object.entries(globals)) defineGlobal(name, value);
trackProxies();
// Removes the globals that allocate outside the heap limit or can resume an isolate after its job has ended.
for (const name of ['WebAssembly', 'SharedArrayBuffer', 'Atomics']) Reflect.deleteProperty(globalThis, name);
