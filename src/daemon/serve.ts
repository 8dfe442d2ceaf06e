import { resolve } from 'node:path';
import { resolveDaemonPaths } from '../common/daemon-paths.ts';
import { assertConfigIsOptional } from './config/missing-config.ts';
import { loadSettings } from './config/settings.ts';
import { Daemon } from './daemon.ts';
import { prewarmDefaultWorker } from './execute.ts';
import { openLoggers } from './log.ts';
import { VERSION_INFO } from './methods/daemon.ts';
import { pinBuild } from './pin-build.ts';
import { applySettings } from './reload.ts';
import { lockStateDirectory } from './rpc/listen.ts';
import { type DaemonServices, createServices } from './services.ts';

export { AlreadyRunningError } from './rpc/listen.ts';

export interface ServeOptions {
  readonly socket?: string | undefined;
  readonly config?: string | undefined;
  /** Set for an autostarted daemon, which exits after the `idleExit` timeout. */
  readonly idleExit: boolean;
}

/** With no backend the daemon still listens, so that each refusal can report the cause. */
async function prewarmBackend(services: DaemonServices): Promise<void> {
  const { log, planner, settings } = services;
  try {
    await planner.backends.selectBackend(undefined);
  } catch (error) {
    log.error({ err: error }, 'backend selection failed; jobs will be refused');
    return;
  }
  // A worker serves one principal, so one is pre-warmed only when the owner is the only principal.
  if (settings.config.principals) return;
  prewarmDefaultWorker(services, 'owner').catch((error: unknown) =>
    log.warn({ err: error }, 'cannot pre-warm an isolate worker'),
  );
}

/** Runs the daemon until it is stopped. Throws if it cannot start. */
export async function runDaemon(options: ServeOptions): Promise<void> {
  const defaultPaths = resolveDaemonPaths();
  const { socket = defaultPaths.socket, config: configFile = defaultPaths.configFile } = options;
  const daemonPaths = { ...defaultPaths, socket: resolve(socket), configFile: resolve(configFile) };
  const settings = await loadSettings(daemonPaths.configFile, options.config !== undefined);
  if (!settings.hasFile) await assertConfigIsOptional(daemonPaths);
  let daemon;
  {
    using _ = await lockStateDirectory(daemonPaths);
    using build = pinBuild(daemonPaths.stateDir);
    const loggers = await openLoggers(daemonPaths.stateDir, settings.config, options.idleExit);
    await using auditLog = loggers.auditLog;
    auditLog.append({ type: 'daemon.start', version: VERSION_INFO.daemon, pid: process.pid });
    const services = await createServices(daemonPaths, settings, loggers);
    applySettings(services, settings);
    await Promise.all([services.tokens.auditTokens(), prewarmBackend(services)]);
    daemon = new Daemon(services, build, options.idleExit);
    auditLog.appendOrBuffer({ type: 'daemon.stop', reason: await daemon.serveUntilStopped() });
  }
  await daemon.closeConnections();
}
