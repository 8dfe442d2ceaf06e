import { connect } from '../../client/cordon.ts';
import type { Sandbox } from '../../client/sandbox.ts';
import type { Method, Params } from '../../common/protocol/requests.ts';
import type { Results } from '../../common/protocol/responses.ts';

/** Sends one request. Starts a daemon if none is running. */
export const callDaemon = async <M extends Method>(method: M, params: Params<M>): Promise<Results[M]> =>
  (await connect()).call(method, params);

/** May start a daemon: staged changes persist across daemon restarts. */
export const attachSandbox = async (id: string): Promise<Sandbox> => (await connect()).sandbox(id);
