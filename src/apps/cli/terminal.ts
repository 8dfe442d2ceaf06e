import { stopOutputProcessing } from '../../os/ffi/terminal.ts';
import { isInForeground } from './input.ts';
import { writeOutput } from './output.ts';
import { ScreenModes } from './screen-modes.ts';

/** The caller's terminal while it is attached to the job's pseudo-terminal. */
export class Terminal {
  readonly screenModes = new ScreenModes();

  get size(): { cols: number; rows: number } {
    // A terminal whose size was never set reports 0.
    return { cols: process.stdout.columns || 80, rows: process.stdout.rows || 24 };
  }

  /** In raw mode every key reaches the job, including Ctrl-C. */
  enterRawMode(): void {
    if (process.stdin.isRaw || !isInForeground()) return;
    process.stdin.setRawMode(true);
    stopOutputProcessing();
  }

  leaveRawMode(): void {
    if (process.stdin.isRaw) process.stdin.setRawMode(false);
  }

  async restoreModes(): Promise<void> {
    // The write fails if the terminal has hung up.
    await writeOutput('stdout', this.screenModes.getResetSequence()).catch(() => undefined);
    this.leaveRawMode();
  }
}
