import { resolve } from 'node:path';
import { getErrorMessage, Refusal } from '../common/protocol/refusal.ts';
import { HardLinkDetacher } from '../workspace/history/hard-links.ts';
import type { History } from '../workspace/history/history.ts';
import { RecordedOperation } from '../workspace/history/operation.ts';
import { type Intent, CHANGE_INTENTS } from '../workspace/history/recorder.ts';
import { describeFileError } from '../workspace/history/undo.ts';
import type { FileRules } from '../workspace/rules/file-rules.ts';
import {
  VERDICT_ALLOW,
  VERDICT_DONE,
  convertErrorToVerdict,
  createErrorVerdict,
  createFileVerdict,
  type Query,
  type Verdict,
} from '../workspace/rules/query.ts';
import type { SandboxEventListener } from './event-listeners.ts';

/** A job can suspend its supervisor with SIGSTOP. The broker handles the request before the job's next call. */
const ROTATION_TIMEOUT_MS = 10_000;
const SIZE_LIMIT_HINT =
  "In the daemon's configuration, raise history.maxSize, or add its directory to history.rebuildable.";

interface JobHistoryOptions {
  readonly isStaged: boolean;
  getListener(): SandboxEventListener | undefined;
  /** Sends the broker a `rotate` request. Returns false if the job's processes have exited. */
  sendRotateRequest(): boolean;
  /** Publishes the guarded files that the job has closed, and returns the paths of those that are open. */
  flushShadowFiles(): readonly string[];
}

const isNormalized = (path: string): boolean => resolve('/', path) === path;

/** Handles the queries with which one job's broker records the job's changes (docs/launcher.md). */
export class JobHistory implements Disposable {
  readonly operation: RecordedOperation;
  readonly #options: JobHistoryOptions;
  readonly #hardLinks: HardLinkDetacher;
  /** The `rotate` requests that the broker has not completed, oldest first. */
  readonly #pendingRotations: { resolvers: PromiseWithResolvers<undefined>; timer: NodeJS.Timeout }[] = [];
  /** The paths of the `openFile` queries since the last `rotate` query. */
  readonly #openPaths: string[] = [];

  constructor(history: History, rules: FileRules, options: JobHistoryOptions) {
    this.#options = options;
    this.#hardLinks = new HardLinkDetacher(rules);
    this.operation = new RecordedOperation(history, rules.plan, {
      isStaged: options.isStaged,
      requestRotation: () => this.#requestRotation(),
      onStoreError(error) {
        const notice = `The job's changes can be undone only after the daemon restarts: ${getErrorMessage(error)}`;
        options.getListener()?.addNotice?.(notice);
      },
    });
  }

  /** Handles `preserve`, which precedes a change to `path`. With `flags`, the verdict has the recording's name log. */
  async handlePreserve({ path, argument, flags }: Query): Promise<Verdict> {
    const intent = CHANGE_INTENTS.find((candidate) => candidate === argument);
    if (!intent || !isNormalized(path)) return createErrorVerdict('EACCES');
    const verdict = await this.preservePath(path, intent);
    if (verdict.code < 0 || !flags) return verdict;
    const fd = await this.operation.withRecorder(path, (recorder) => Promise.resolve(recorder.openNameLog()));
    return fd === undefined ? verdict : createFileVerdict(fd);
  }

  /** Handles `detach`, which precedes a change to a file with several hard links. */
  handleDetach({ path }: Query): Promise<Verdict> | Verdict {
    if (!isNormalized(path)) return createErrorVerdict('EACCES');
    return this.operation
      .withRecorder(path, (recorder) => this.#hardLinks.detachFile(recorder, path))
      .then(
        (wasReplaced) => (wasReplaced ? VERDICT_DONE : VERDICT_ALLOW),
        (error: unknown) =>
          this.#denyChange(
            path,
            error,
            `It has other hard links, and could not be replaced with a copy: ${describeFileError(error)}.`,
          ),
      );
  }

  handleOpenFile({ path }: Query): Verdict {
    if (isNormalized(path)) this.#openPaths.push(path);
    return VERDICT_ALLOW;
  }

  /** Handles `rotate`. The job keeps writing to its open files, so the recording continues if one cannot be saved. */
  async handleRotate(): Promise<Verdict> {
    const { resolvers, timer } = this.#pendingRotations.shift() ?? {};
    clearTimeout(timer);
    const openPaths = [...this.#openPaths.splice(0), ...this.#options.flushShadowFiles()];
    try {
      await this.operation.finishRecording(openPaths);
    } catch (error) {
      const cause = `A file that a command has open for writing could not be saved: ${describeFileError(error)}.`;
      resolvers?.reject(new Refusal('TOO_LARGE', `${cause} ${SIZE_LIMIT_HINT}`));
      return convertErrorToVerdict(error);
    }
    resolvers?.resolve(undefined);
    return VERDICT_ALLOW;
  }

  /** Returns ALLOW, or the errno with which the job's call must fail. */
  async preservePath(path: string, intent: Intent): Promise<Verdict> {
    try {
      await this.operation.preservePath(path, intent);
      return VERDICT_ALLOW;
    } catch (error) {
      return this.#denyChange(
        path,
        error,
        `It could not be saved for undo: ${describeFileError(error)}. ${SIZE_LIMIT_HINT}`,
      );
    }
  }

  /** Call after all of the job's processes have exited. */
  [Symbol.dispose](): void {
    void this.operation.finishRecording().then(() => {
      for (const { resolvers } of this.#pendingRotations.splice(0)) resolvers.resolve(undefined);
    });
  }

  #denyChange(path: string, error: unknown, hint: string): Verdict {
    this.#options.getListener()?.reportDenial({ kind: 'write', target: path, rule: 'history', hint });
    return convertErrorToVerdict(error);
  }

  #requestRotation(): Promise<void> {
    if (!this.#options.sendRotateRequest()) {
      this.#options.flushShadowFiles();
      return this.operation.finishRecording();
    }
    const resolvers = Promise.withResolvers<undefined>();
    const onTimeout = (): void =>
      resolvers.reject(new Refusal('BUSY', `A command's supervisor did not respond within ${ROTATION_TIMEOUT_MS} ms.`));
    this.#pendingRotations.push({ resolvers, timer: setTimeout(onTimeout, ROTATION_TIMEOUT_MS).unref() });
    return resolvers.promise;
  }
}
