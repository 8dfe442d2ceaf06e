import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { printMessage } from '../output.ts';
import { withProgress } from '../progress.ts';
import { printRestoredPaths } from '../report.ts';
import { callDaemon } from '../requests.ts';

async function rollBackSandbox(sandbox: string, checkpoint: string, flags: JsonFlag): Promise<void> {
  const result = await withProgress('rolling back', callDaemon('sandbox.rollback', { sandbox, checkpoint }));
  await printRestoredPaths(flags, result, 'nothing has changed');
  if (!flags.json && result.stopped > 0) await printMessage(`the rollback killed ${result.stopped} command(s)`);
}

export function defineCheckpointCommands(parent: CliCommand): void {
  addJsonCommand(parent, 'checkpoint <id>', "record the state of the workspace's files, and print the checkpoint's id")
    .addExamples('checkpoint=$(cordon sandbox checkpoint $id)')
    .setResultAction(
      (sandbox: string) => withProgress('creating the checkpoint', callDaemon('sandbox.checkpoint', { sandbox })),
      ({ checkpoint }) => [checkpoint],
    );

  addJsonCommand(parent, 'rollback <id> <checkpoint>', "restore the workspace's files to a checkpoint")
    .addExamples('cordon sandbox rollback $id $checkpoint')
    .action(rollBackSandbox);

  addJsonCommand(parent, 'fork <id>', 'open an independent staged copy of the sandbox, and print its id')
    .addExamples('attempt=$(cordon sandbox fork $id)')
    .setResultAction(
      (sandbox: string) => withProgress('forking, or waiting for approval', callDaemon('sandbox.fork', { sandbox })),
      ({ sandbox }) => [sandbox],
    );
}
