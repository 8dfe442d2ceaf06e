import { getErrorMessage, Refusal } from '../common/protocol/refusal.ts';
import type { Results } from '../common/protocol/responses.ts';
import { recordConfig } from './config/missing-config.ts';
import { loadNextSettings, type Settings } from './config/settings.ts';
import type { DaemonServices } from './services.ts';

/** Applies `settings` synchronously. Throws, and changes nothing, if the audit record cannot be written. */
export function applySettings(services: DaemonServices, settings: Settings, principal?: string): Results['reload'] {
  const { ceiling, audit, logLevel } = settings.config;
  const reloadResult = { file: services.daemonPaths.configFile, configHash: settings.hash };
  services.auditLog.append({ type: 'config.loaded', principal, manifestHash: settings.manifest.hash, ...reloadResult });
  recordConfig(services.daemonPaths.stateDir, settings.config);
  services.settings = settings;
  services.auditLog.configure(audit);
  services.log.level = logLevel;
  services.history.retention = settings.config.history;
  services.watchdog.ceiling = ceiling.memory;
  services.authorizations.revalidateAll(settings);
  services.scheduler.resize({ concurrency: ceiling.jobs, queue: ceiling.queue });
  return reloadResult;
}

/** Reloads are serialized, so that an older version of the file never replaces a newer one. */
export function reloadSettings(services: DaemonServices, principal?: string): Promise<Results['reload']> {
  const file = services.daemonPaths.configFile;
  return services.reloadMutex.withLock(async () => {
    try {
      const reloadResult = applySettings(services, await loadNextSettings(file, services.settings), principal);
      services.log.info(reloadResult, 'configuration reloaded');
      return reloadResult;
    } catch (error) {
      const message = `The previous configuration remains in effect. ${getErrorMessage(error)}`;
      services.auditLog.appendOrBuffer({ type: 'config.rejected', principal, file, message: getErrorMessage(error) });
      services.log.error(message);
      throw error instanceof Refusal ? new Refusal(error.code, message) : error;
    }
  });
}
