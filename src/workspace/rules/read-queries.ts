import { basename, dirname, join } from 'node:path';
import { quoteForShell } from '../../policy/generated-files.ts';
import { isSecret } from './decide-access.ts';
import { RESERVED_SUFFIX } from './file-rules.ts';
import { type FileContent, readOpenFile } from './host-file.ts';
import type { JobView } from './job-view.ts';
import {
  VERDICT_ALLOW,
  createErrorVerdict,
  createFileVerdict,
  VERDICT_DONE,
  type Query,
  type Reporter,
  type Verdict,
} from './query.ts';

/** Handles one job's queries for read-only system calls. */
export class ReadQueries {
  readonly #view: JobView;
  readonly #reporter: Reporter;
  /** Keyed by process id. See `#handleExecute`. */
  readonly #trampolines = new Map<number, { path: string; file: FileContent }>();

  constructor(view: JobView, reporter: Reporter) {
    this.#view = view;
    this.#reporter = reporter;
  }

  /** Handles `read`, `stat`, `list` and `execute`. */
  handleAccess(query: Query): Verdict {
    const { operation, path, processId, isGit } = query;
    const { inspector, shadows } = this.#view;
    const trampoline = this.#trampolines.get(processId);
    if (path.endsWith(RESERVED_SUFFIX)) this.#trampolines.delete(processId);
    else if (operation === 'read' && trampoline?.path === path)
      return createFileVerdict(shadows.openForReading(path + RESERVED_SUFFIX, trampoline.file));

    const serveFile = (file: FileContent | undefined): Verdict => {
      if (operation === 'list') return VERDICT_ALLOW;
      if (operation === 'execute') return this.#handleExecute(query, file ?? shadows.readPending(path));
      return createFileVerdict(shadows.openForReading(path, file));
    };
    if (shadows.isPending(path)) return serveFile(undefined);
    const state = this.#view.inspect(path, isGit);
    if (
      !state ||
      (operation !== 'read' && operation !== 'execute' && this.#view.isBeingRemoved(path) && isSecret(state))
    )
      return VERDICT_ALLOW;

    const view = inspector.getReadView(state);
    const { effect, file, withholdsContent } = view;
    const isAttempt = operation === 'read' || (operation !== 'list' && effect === 'absent');
    // Every git command reads the config and few need its credentials, so that read is not reported.
    const isUnreported =
      (state.gitStatus === 'untracked' && effect === 'absent') || (isGit && state.guards.protect?.mode === 'gitConfig');
    if (withholdsContent && isAttempt && !isUnreported)
      this.#reporter.reportDenial(inspector.createReadDenial(state, view));
    if (effect === 'committedVersion' && operation === 'read')
      this.#reporter.addNotice(`git ignored the local changes to ${JSON.stringify(path)}, which are hidden.`);
    switch (effect) {
      case 'absent':
        return createErrorVerdict('ENOENT');
      case 'refuse':
        return operation === 'read' || operation === 'execute' ? createErrorVerdict('EACCES') : VERDICT_ALLOW;
      case 'quarantined':
        return serveFile(file);
      case 'standIn':
      case 'committedVersion':
        return operation === 'execute' || !file ? createErrorVerdict('EACCES') : serveFile(file);
      default: {
        const currentFile = file ?? state.host?.file;
        const wasWritten = shadows.wasWritten(path, currentFile);
        // git's index must record the host's inode, which may be newer than the one that the broker resolved.
        if (isGit && operation === 'stat') return wasWritten ? VERDICT_DONE : VERDICT_ALLOW;
        return operation !== 'execute' && (effect === 'snapshot' || wasWritten)
          ? serveFile(currentFile)
          : VERDICT_ALLOW;
      }
    }
  }

  /** Handles `inspect`: the broker found a credential marker in the file. `argument` is the original operation. */
  inspectContent({ path, argument: operation, fd, isGit }: Query): Verdict {
    const { inspector } = this.#view;
    const state = this.#view.inspect(path, isGit, fd === undefined ? undefined : readOpenFile(fd));
    if (!state || !isSecret(state) || (operation === 'list' && this.#view.isBeingRemoved(path))) return VERDICT_ALLOW;
    if (operation === 'list') return createErrorVerdict('ENOENT');
    const isRead = operation === 'read';
    this.#reporter.reportDenial(
      isRead
        ? inspector.createReadDenial(state, { effect: 'absent', withholdsContent: true })
        : inspector.createWriteDenial(path, state.guards),
    );
    return createErrorVerdict(isRead ? 'ENOENT' : 'EACCES');
  }

  /** Returns the names in `directory` that are visible to jobs and absent on the host. */
  listVirtualFiles({ path: directory }: Query): Verdict {
    const { inspector, shadows } = this.#view;
    const paths = new Set([...inspector.store.quarantine.quarantinedPaths, ...shadows.pendingPaths]);
    const names = [...paths].flatMap((path) => (dirname(path) === directory ? basename(path) : []));
    const isVirtual = (name: string): boolean => {
      const state = this.#view.inspect(join(directory, name), false);
      return (
        state !== undefined && !state.host && (shadows.isPending(state.path) || state.jobChange?.change === 'write')
      );
    };
    return { ...VERDICT_ALLOW, fields: names.filter(isVirtual) };
  }

  /**
   * The kernel can execute only host files. On ENOEXEC, git, shells and execvp() run the path with a shell, which then
   * reads a trampoline script that starts the real interpreter. The script's stat() removes the trampoline.
   */
  #handleExecute({ path, processId }: Query, file: FileContent | undefined): Verdict {
    if (!file || !(file.mode & 0o100)) return createErrorVerdict('EACCES');
    const [, interpreter, argument] =
      /^#![ \t]*(\S+)(?:[ \t]+(.*\S))?/.exec(file.content.toString('utf8', 0, 256)) ?? [];
    if (interpreter) {
      const command = [interpreter, ...(argument ? [argument] : [])].map(quoteForShell).join(' ');
      const script = `[ -e ${quoteForShell(path + RESERVED_SUFFIX)} ]; exec ${command} "$0" "$@"\n`;
      this.#trampolines.set(processId, { path, file: { ...file, content: Buffer.from(script) } });
    }
    return createErrorVerdict('ENOEXEC');
  }
}
