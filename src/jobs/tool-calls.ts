import { Refusal } from '../common/protocol/refusal.ts';
import type { Json } from '../common/protocol/wire.ts';

export interface ToolResult {
  readonly value?: Json | undefined;
  readonly error?: string | undefined;
}

const MAX_TOOL_CALLS = 10_000;
/** Calls above this limit are queued. */
const MAX_CONCURRENT_CALLS = 64;
const MAX_PENDING_BYTES = 64 * 2 ** 20;

interface ToolCall {
  readonly name: string;
  readonly args: Json;
  readonly byteCount: number;
  readonly resolve: (result: ToolResult) => void;
}

/** Queues and limits the calls that one run's code makes to its client's tools. */
export class ToolCallQueue {
  readonly #sendCall: (callId: number, name: string, args: Json) => void;
  readonly #activeCalls = new Map<number, ToolCall>();
  readonly #queue: ToolCall[] = [];
  #callCount = 0;
  #lastCallId = 0;
  #pendingBytes = 0;

  constructor(sendCall: (callId: number, name: string, args: Json) => void) {
    this.#sendCall = sendCall;
  }

  enqueueCall(call: ToolCall): void {
    if (this.#callCount >= MAX_TOOL_CALLS) {
      call.resolve({ error: `A run may make at most ${MAX_TOOL_CALLS} tool calls.` });
    } else if (this.#pendingBytes + call.byteCount > MAX_PENDING_BYTES) {
      call.resolve({ error: `The arguments of pending tool calls exceed ${MAX_PENDING_BYTES / 2 ** 20} MB.` });
    } else {
      this.#callCount++;
      this.#pendingBytes += call.byteCount;
      this.#queue.push(call);
      this.#dispatchCalls();
    }
  }

  resolveCall(callId: number, result: ToolResult): void {
    const call = this.#activeCalls.get(callId);
    if (!call) throw new Refusal('NOT_FOUND', `No tool call ${callId} is pending.`);
    this.#activeCalls.delete(callId);
    this.#pendingBytes -= call.byteCount;
    call.resolve(result);
    this.#dispatchCalls();
  }

  #dispatchCalls(): void {
    for (let call; this.#activeCalls.size < MAX_CONCURRENT_CALLS && (call = this.#queue.shift());) {
      this.#activeCalls.set(++this.#lastCallId, call);
      this.#sendCall(this.#lastCallId, call.name, call.args);
    }
  }
}
