import { decodeData } from '../../common/protocol/base64.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import type { RunResult, StreamName } from '../../common/protocol/results.ts';
import type { RequestId } from '../../common/protocol/wire.ts';
import { createStreamedOutput } from '../../jobs/output.ts';
import { checkRunRequest } from '../../jobs/process-spec.ts';
import type { Run } from '../../jobs/run.ts';
import { executeJob } from '../execute.ts';
import type { InFlightRun, MethodGroup, RequestContext } from '../request-context.ts';
import { createRun, registerRun, withSandbox } from '../request-context.ts';

function getInFlightRun({ runs }: RequestContext, id: RequestId): InFlightRun {
  const inFlightRun = runs.get(id);
  if (inFlightRun) return inFlightRun;
  throw new Refusal('NOT_FOUND', `No run with the id ${JSON.stringify(id)} is in flight on this connection.`);
}

const getRun = (context: RequestContext, id: RequestId): Run => getInFlightRun(context, id).run;

export const runMethods: MethodGroup<'run'> = {
  async run(context, command, id) {
    const { connection } = context;
    const { stream, stdinOpen, tools, encoding, sandbox, session } = command;
    checkRunRequest(command);
    const run = createRun(context, { encoding, isSession: Boolean(session) });
    const runId = run.id;
    using inFlightRun = registerRun(context, id, run);
    if ((stream ?? stdinOpen ?? tools ?? session) !== undefined)
      run.on('start', () => void connection.notify('run.started', { id, runId }));
    if (session)
      run.on(
        'denial',
        (denial) => void connection.notify('run.denial', { id, runId, denial: run.redactDenial(denial) }),
      );
    run.on('toolCall', (call, name, args) => void connection.notify('run.tool', { id, runId, call, name, args }));
    const sendOutput = (name: StreamName, data: string): Promise<void> | undefined => {
      const backpressure = connection.notify('run.output', { id, runId, stream: name, data });
      return inFlightRun.pausedStreams.get(name)?.promise.then(() => backpressure) ?? backpressure;
    };
    const createOutput = stream ? () => createStreamedOutput(sendOutput, encoding) : undefined;
    const runJob = (): Promise<RunResult> => executeJob(context, run, { method: 'run', command, createOutput });
    return await (sandbox === undefined ? runJob() : withSandbox(context, sandbox, runJob));
  },
  async 'run.stdin'(context, { id, data, end }) {
    const run = getRun(context, id);
    return { open: await run.writeStdin(decodeData(data, run.encoding), end) };
  },
  'run.signal': (context, { id, signal }) => getRun(context, id).sendSignal(signal),
  'run.resize': (context, { id, ...terminalSize }) => getRun(context, id).resizeTerminal(terminalSize),
  'run.hold'(context, { id, stream, held: isPaused }) {
    const { pausedStreams } = getInFlightRun(context, id);
    if (isPaused) pausedStreams.getOrInsert(stream, Promise.withResolvers());
    else {
      pausedStreams.get(stream)?.resolve();
      pausedStreams.delete(stream);
    }
  },
  'run.closeOutput': (context, { id, stream }) => getRun(context, id).closeOutput(stream),
  'run.cancel': (context, { id }) => getRun(context, id).cancel(),
  'run.toolResult'(context, { id, call, value, error }) {
    const run = getRun(context, id);
    run.toolCalls.resolveCall(call, { value, error });
    run.emit('toolResult', call, { value, error });
  },
};
