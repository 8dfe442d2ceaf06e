/** Daemon-wide bounds on parsed JSON, which can take 20 times the size of its text. */
import { getHeapStatistics } from 'node:v8';
import { estimateParsedBytes } from './protocol/json-breadth.ts';
import { formatSize } from './protocol/quantities.ts';
import { Refusal } from './protocol/refusal.ts';

/** Extra capacity by estimated size, so that large values cannot block small ones such as `health` or `run.cancel`. */
const EXTRA_CAPACITIES = [
  { maxBytes: 2 * 1024, extraFraction: 1 / 4 },
  { maxBytes: 64 * 1024, extraFraction: 1 / 8 },
];

class HeapQuota {
  readonly #description: string;
  readonly #limitBytes: number;
  readonly #maxValues: number;
  #reservedBytes = 0;

  constructor(description: string, heapFraction: number, maxValues = Infinity) {
    this.#description = description;
    this.#limitBytes = Math.floor(getHeapStatistics().heap_size_limit * heapFraction);
    this.#maxValues = maxValues;
  }

  /** Reserves heap for the parsed form of `text` until the result is disposed. Throws BUSY if it does not fit. */
  reserve(text: string): DisposableStack {
    const estimatedBytes = estimateParsedBytes(text, this.#maxValues);
    const extraFraction = EXTRA_CAPACITIES.find(({ maxBytes }) => estimatedBytes <= maxBytes)?.extraFraction ?? 0;
    if (this.#reservedBytes + estimatedBytes > this.#limitBytes * (1 + extraFraction)) {
      const limitMessage = `${this.#description} may use at most ${formatSize(this.#limitBytes)} of memory when parsed`;
      if (estimatedBytes > this.#limitBytes)
        throw new Refusal('TOO_LARGE', `${limitMessage}. This message needs ${formatSize(estimatedBytes)}.`);
      throw new Refusal('BUSY', `${limitMessage}. The quota is in use; retry later.`);
    }
    this.#reservedBytes += estimatedBytes;
    const reservation = new DisposableStack();
    reservation.defer(() => void (this.#reservedBytes -= estimatedBytes));
    return reservation;
  }
}

export const requestQuota = new HeapQuota('Requests in flight', 1 / 3, 2_000_000);
export const retainedParamsQuota = new HeapQuota('The parameters of open sandboxes and their processes', 1 / 12);
export const guestMessageQuota = new HeapQuota('The values and tool arguments of running code', 1 / 6);
