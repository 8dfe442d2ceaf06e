import type { PendingApproval } from '../../../common/protocol/access.ts';
import { parseNonEmpty } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { colourText, escapeLine, escapeText, printResult } from '../output.ts';
import { callDaemon } from '../requests.ts';

type DecisionFlags = JsonFlag & { message?: string };

const describeApproval = ({ approval, expires, text }: PendingApproval): string =>
  `${colourText('bold', escapeLine(`${approval}, expires ${expires}`))}\n${escapeText(text)}\n`;

const describeApprovals = ({ approvals }: { approvals: PendingApproval[] }): string[] =>
  approvals.length > 0 ? approvals.map(describeApproval) : ['no approvals are pending'];

async function decideApproval(approval: string, isApproved: boolean, flags: DecisionFlags): Promise<void> {
  await callDaemon('approvals.decide', { approval, approve: isApproved, message: flags.message });
  await printResult(flags, { approval, approved: isApproved }, () => [isApproved ? 'approved' : 'denied']);
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'approvals', 'list, approve and deny pending approval requests');
  parent.addExamples('cordon approvals', 'cordon approvals approve $id');

  addJsonCommand(parent, 'list', 'list the pending requests, each with its exact command')
    .addExamples('cordon approvals list', 'cordon approvals list --json')
    .setResultAction(() => callDaemon('approvals.list', {}), describeApprovals);

  addJsonCommand(parent, 'approve <id>', 'allow the request to run once')
    .addExamples('cordon approvals approve $id')
    .action((id: string, flags: DecisionFlags) => decideApproval(id, true, flags));

  addJsonCommand(parent, 'deny <id>', 'deny the request')
    .addExamples("cordon approvals deny $id -m 'wrong branch'")
    .option('-m, --message <text>', 'a reason, which is returned to the requester', parseNonEmpty)
    .action((id: string, flags: DecisionFlags) => decideApproval(id, false, flags));
}
