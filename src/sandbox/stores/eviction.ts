/** Pure: selects the stored directories to empty when their total size exceeds the limit. */

/** The caches, or the persistent directories, of one store. */
export interface EvictionCandidate {
  readonly isPersist: boolean;
  readonly byteCount: number;
  readonly usedAt: number;
}

/**
 * Caches come before persistent directories, which cannot be downloaded again. Caches are selected least recently used
 * first, and persistent directories largest first. A candidate larger than `maxBytes` precedes both.
 */
export function selectEvictions<T extends EvictionCandidate>(candidates: readonly T[], maxBytes: number): T[] {
  const getRank = ({ isPersist, byteCount }: T): number => (byteCount > maxBytes ? 0 : isPersist ? 2 : 1);
  const sortedCandidates = candidates.toSorted(
    (a, b) => getRank(a) - getRank(b) || (getRank(a) === 1 ? a.usedAt - b.usedAt : b.byteCount - a.byteCount),
  );
  let totalBytes = candidates.reduce((sum, { byteCount }) => sum + byteCount, 0);
  return sortedCandidates.filter(({ byteCount }) => {
    const isSelected = totalBytes > maxBytes;
    totalBytes -= byteCount;
    return isSelected;
  });
}
