/** A missing configuration file is treated as empty, unless that would remove the limits of existing principals. */
import { join } from 'node:path';
import { z } from 'zod';
import { getTokenDirectory, TokenStore } from '../../access/tokens.ts';
import type { DaemonPaths } from '../../common/daemon-paths.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { readStateFile, writeStateFile } from '../../os/state-file.ts';
import type { Config } from './schema.ts';

const lastConfigSchema = z.object({ format: z.literal(1), hasPrincipals: z.boolean() });
const getLastConfigPath = (stateDir: string): string => join(stateDir, 'last-config.json');
const hadPrincipals = (stateDir: string): boolean =>
  readStateFile(lastConfigSchema, getLastConfigPath(stateDir))?.hasPrincipals ?? false;

export function recordConfig(stateDir: string, { principals }: Config): void {
  const state = { format: 1, hasPrincipals: principals !== undefined };
  if (state.hasPrincipals !== hadPrincipals(stateDir)) writeStateFile(getLastConfigPath(stateDir), state);
}

/** Throws unless a daemon with this state directory may start without a configuration file. */
export async function assertConfigIsOptional({ stateDir, configFile }: DaemonPaths): Promise<void> {
  using tokens = new TokenStore(getTokenDirectory(stateDir));
  if (!hadPrincipals(stateDir) && (await tokens.list()).length === 0) return;
  throw new Refusal(
    'INVALID_POLICY',
    `${configFile} does not exist, but the state directory ${stateDir} has been used with principals, whose limits ` +
      'would be removed. Restore the file or correct CORDON_CONFIG. To run without principals, create an empty file.',
  );
}
