import { callHost, DOMException, setTaskListener } from './host.ts';

type Callback = (event: object) => void;
type Listener = Callback | { handleEvent: Callback };
type ListenerOptions = boolean | { capture?: boolean; signal?: AbortSignal } | null;

interface Registration {
  listener: Listener;
  isCapture: boolean;
}

const ABORT_METHOD = Symbol('abort');

const isCapture = (options?: ListenerOptions): boolean =>
  Boolean(typeof options === 'object' ? options?.capture : options);

export class AbortSignal {
  #isAborted = false;
  #reason: unknown;
  #onabort: Callback | null = null;
  readonly #registrations = new Set<Registration>();
  /** The signals that `AbortSignal.any` derived from this signal. */
  readonly #dependents: AbortSignal[] = [];

  get aborted(): boolean {
    return this.#isAborted;
  }

  get reason(): unknown {
    return this.#reason;
  }

  get onabort(): Callback | null {
    return this.#onabort;
  }

  set onabort(handler: unknown) {
    this.#onabort = typeof handler === 'function' ? (handler as Callback) : null;
    if (this.#onabort) this.addEventListener('abort', this.#callHandler);
  }

  readonly #callHandler: Callback = (event) => this.#onabort?.(event);

  static abort(reason?: unknown): AbortSignal {
    const signal = new AbortSignal();
    signal[ABORT_METHOD](reason);
    return signal;
  }

  static timeout(delayMs: number): AbortSignal {
    const signal = new AbortSignal();
    const onTimeout = (): void =>
      signal[ABORT_METHOD](new DOMException('The operation was aborted due to timeout', 'TimeoutError'));
    // As in Node, this timer does not keep the event loop alive.
    setTaskListener(callHost('startTimer', delayMs, false), onTimeout);
    return signal;
  }

  static any(sources: Iterable<AbortSignal>): AbortSignal {
    const signal = new AbortSignal();
    for (const source of sources) {
      if (source.#isAborted) return AbortSignal.abort(source.#reason);
      source.#dependents.push(signal);
    }
    return signal;
  }

  addEventListener(type: string, listener: Listener | null, options?: ListenerOptions): void {
    const signal = typeof options === 'object' ? options?.signal : undefined;
    if (type !== 'abort' || !listener || signal?.aborted || this.#findRegistration(listener, options)) return;
    const registration = { listener, isCapture: isCapture(options) };
    this.#registrations.add(registration);
    signal?.addEventListener('abort', () => this.#registrations.delete(registration));
  }

  removeEventListener(type: string, listener: Listener, options?: ListenerOptions): void {
    const registration = this.#findRegistration(listener, options);
    if (type === 'abort' && registration) this.#registrations.delete(registration);
  }

  throwIfAborted(): void {
    if (this.#isAborted) throw this.#reason;
  }

  [ABORT_METHOD](reason: unknown = new DOMException('This operation was aborted', 'AbortError')): void {
    // Every dependent signal is marked before any listener runs. The loop also visits the appended signals.
    const signals: AbortSignal[] = [this];
    const abortedSignals: AbortSignal[] = [];
    for (const signal of signals) {
      if (signal.#isAborted) continue;
      signal.#isAborted = true;
      signal.#reason = reason;
      abortedSignals.push(signal);
      for (const dependent of signal.#dependents) signals.push(dependent);
    }
    for (const signal of abortedSignals) signal.#dispatchAbort();
  }

  #findRegistration(listener: Listener, options?: ListenerOptions): Registration | undefined {
    return this.#registrations
      .values()
      .find((entry) => entry.listener === listener && entry.isCapture === isCapture(options));
  }

  #dispatchAbort(): void {
    const event = {
      type: 'abort',
      target: this,
      currentTarget: this,
      preventDefault: () => undefined,
      stopPropagation: () => undefined,
      stopImmediatePropagation: () => this.#registrations.clear(),
    };
    for (const registration of [...this.#registrations]) {
      if (!this.#registrations.has(registration)) continue;
      const { listener } = registration;
      try {
        if (typeof listener === 'function') listener.call(this, event);
        else listener.handleEvent(event);
      } catch (error) {
        // As in Node, this is an uncaught error: the other listeners run, and abort() does not throw.
        queueMicrotask(() => {
          throw error;
        });
      }
    }
  }
}

export class AbortController {
  readonly signal = new AbortSignal();

  abort(reason?: unknown): void {
    this.signal[ABORT_METHOD](reason);
  }
}
