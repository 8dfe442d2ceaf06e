import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { setFlagsFromString } from 'node:v8';
import type IsolatedVm from 'isolated-vm';
import type { EntryPoints, HostFunction } from './bridge.ts';

/** An isolate with its globals installed, in which no job has run yet. */
export interface Realm {
  isolate: IsolatedVm.Isolate;
  context: IsolatedVm.Context;
  entryPoints: { [Name in keyof EntryPoints]: IsolatedVm.Reference };
  /** Used to terminate the isolate's code without discarding its heap. Not reachable from outside the worker. */
  inspector: IsolatedVm.InspectorSession | undefined;
}

export interface RealmOptions {
  handleHostCall: HostFunction;
  isInterruptible: boolean;
}

const [, WORKER_STACK_KB] = /--stack-size=(\d+)/.exec(process.execArgv.join()) ?? [];
/** The isolate's share of the worker's stack. The remainder is reserved for host calls. */
const ISOLATE_STACK_FRACTION = 0.85;

export class Engine {
  readonly memoryLimitMb: number;
  readonly #ivm: typeof IsolatedVm;
  readonly #bootstrapSource = readFileSync(join(import.meta.dirname, 'inside.cjs'), 'utf8');
  #codeCache: IsolatedVm.ExternalCopy<ArrayBuffer> | undefined;

  constructor(memoryLimitMb: number) {
    const addonPath = join(import.meta.dirname, `isolated-vm.abi${process.versions.modules}.node`);
    this.#ivm = (createRequire(addonPath)(addonPath) as { ivm: typeof IsolatedVm }).ivm;
    this.memoryLimitMb = memoryLimitMb;
    setFlagsFromString(`--stack-size=${Math.floor(ISOLATE_STACK_FRACTION * Number(WORKER_STACK_KB))}`);
  }

  createRealm({ handleHostCall, isInterruptible }: RealmOptions): Realm {
    const isolate = new this.#ivm.Isolate({ memoryLimit: this.memoryLimitMb, inspector: isInterruptible });
    const context = isolate.createContextSync({ inspector: isInterruptible });
    const cacheOptions = this.#codeCache ? { cachedData: this.#codeCache } : { produceCachedData: true };
    const script = isolate.compileScriptSync(this.#bootstrapSource, { filename: 'cordon:inside', ...cacheOptions });
    this.#codeCache ??= (script as IsolatedVm.CachedDataResult).cachedData;

    // The script replaces the global `cordon` (the host callback) with its entry points. The worker then deletes it.
    context.global.setSync('cordon', new this.#ivm.Callback(handleHostCall));
    script.runSync(context, { release: true });
    const entryPoints = (context.global as IsolatedVm.Reference<{ cordon: EntryPoints }>).getSync('cordon', {
      reference: true,
    });
    context.global.deleteSync('cordon');
    const getEntryPoint = (name: keyof EntryPoints) => entryPoints.getSync(name, { reference: true });
    return {
      isolate,
      context,
      inspector: isInterruptible ? this.#openInspectorSession(isolate, context) : undefined,
      entryPoints: {
        startCall: getEntryPoint('startCall'),
        completeTask: getEntryPoint('completeTask'),
        abandonCall: getEntryPoint('abandonCall'),
      },
    };
  }

  /**
   * V8 aborts the process unless the thread that opens a session holds the isolate's lock, and isolated-vm does not
   * take it. A synchronous callback from the isolate runs with the lock held.
   */
  #openInspectorSession(isolate: IsolatedVm.Isolate, context: IsolatedVm.Context): Realm['inspector'] {
    let session: Realm['inspector'];
    const openSession = new this.#ivm.Callback(() => void (session = isolate.createInspectorSession()));
    context.evalClosureSync('$0()', [openSession]);
    return session;
  }
}
