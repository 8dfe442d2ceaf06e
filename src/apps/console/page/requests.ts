import type { ErrorInfo, LiveEvent, Queries } from '../api.ts';

/** localStorage is scoped to the origin and port. A cookie would also be sent to a job's server on this host. */
const SESSION_STORAGE_KEY = 'cordon.session';

class RequestError extends Error implements ErrorInfo {
  readonly code: string;

  constructor({ code, message }: ErrorInfo) {
    super(message);
    this.code = code;
  }
}

export const toErrorInfo = (error: unknown): ErrorInfo =>
  error instanceof RequestError ? error : { code: 'NO_CONSOLE', message: 'The console server is not responding.' };

async function postJson(name: string, body: unknown, token = localStorage.getItem(SESSION_STORAGE_KEY)) {
  const headers = { authorization: `Bearer ${encodeURIComponent(token ?? '')}` };
  const response = await fetch(`/api/${name}`, { method: 'POST', headers, body: JSON.stringify(body) });
  if (!response.ok) throw new RequestError((await response.json()) as ErrorInfo);
  return response;
}

/** Exchanges a login token for a session token. On failure, any stored session token is kept. */
export async function signIn(token: string): Promise<void> {
  const response = await postJson('session', {}, token).catch(() => undefined);
  if (response) localStorage.setItem(SESSION_STORAGE_KEY, ((await response.json()) as { session: string }).session);
}

export const sendQuery = async <N extends keyof Queries>(name: N, params: Queries[N][0]): Promise<Queries[N][1]> =>
  (await postJson(name, params)).json() as Promise<Queries[N][1]>;

export async function* readLiveEvents(): AsyncGenerator<LiveEvent> {
  const reader = (await postJson('live', {})).body?.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = '';
  for (let chunk = await reader?.read(); chunk && !chunk.done; chunk = await reader?.read()) {
    const lines = (partialLine + chunk.value).split('\n');
    partialLine = lines.pop() ?? '';
    for (const line of lines) yield JSON.parse(line) as LiveEvent;
  }
}
