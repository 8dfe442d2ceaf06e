import { join } from 'node:path';

/** Returns the paths of the files of the stage in `directory`. */
export const getStageLayout = (directory: string) => ({
  directory,
  /** Stores the `StageDescription`. Written last and removed first, so the stage exists if this file does. */
  description: join(directory, 'stage.jsonl'),
  baseline: join(directory, 'baseline.jsonl'),
  /** Exists until a partial baseline has been completed. */
  scanMarker: join(directory, 'scan-due'),
  upper: join(directory, 'upper'),
  work: join(directory, 'work'),
  /** Exists while an apply is in progress. */
  journal: join(directory, 'journal.jsonl'),
  /** Exists while the daemon has temporary entries in the mounted overlay. */
  tempJournal: join(directory, 'temp-entries.jsonl'),
  /** Exists from an apply until the next prune. */
  pruneMarker: join(directory, 'prune-due'),
  /** Exists once the rebuilt upper directory is complete. */
  nextBaseline: join(directory, 'baseline.next.jsonl'),
  nextUpper: join(directory, 'upper.next'),
  oldUpper: join(directory, 'upper.old'),
  /** The files of `CheckpointStore`. They exist only while the sandbox is open. */
  checkpoints: join(directory, 'checkpoints'),
  /** The `unlockRecordFile` of each `Tree`. */
  hostUnlockRecord: join(directory, 'unlocked-host.json'),
  upperUnlockRecord: join(directory, 'unlocked-upper.json'),
  stageUnlockRecord: join(directory, 'unlocked-stage.json'),
  repositoryUnlockRecord: join(directory, 'unlocked-repository.json'),
});

export type StageLayout = ReturnType<typeof getStageLayout>;
