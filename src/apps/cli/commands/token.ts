import { statSync } from 'node:fs';
import { resolve } from 'node:path';
import { InvalidArgumentError } from 'commander';
import { resolveDaemonPaths } from '../../../common/daemon-paths.ts';
import { getErrorMessage, Refusal } from '../../../common/protocol/refusal.ts';
import type * as Tokens from '../../../daemon/token-issuer.ts';
import { parseNonEmpty } from '../arguments.ts';
import { addCommand, addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { importBundle } from '../import-bundle.ts';
import { printResult, escapeLine, withPlaceholder, printMessage, formatTable } from '../output.ts';

const MS_PER_UNIT: Readonly<Record<string, number>> = { s: 1e3, m: 6e4, h: 36e5, d: 864e5 };

/** Returns milliseconds. A lifetime may exceed the maximum timer delay, which caps the common duration parser. */
function parseLifetime(text: string): number {
  const [, digits, unit = ''] = /^([1-9]\d{0,4})([smhd])$/.exec(text) ?? [];
  if (!digits) throw new InvalidArgumentError('Expected a duration such as 12h or 30d.');
  return Number(digits) * (MS_PER_UNIT[unit] ?? 0);
}

async function createTokenIssuer(): Promise<Tokens.TokenIssuer> {
  const { stateDir } = resolveDaemonPaths();
  const uid = statSync(stateDir, { throwIfNoEntry: false })?.uid ?? process.getuid?.();
  if (uid !== process.getuid?.()) {
    throw new Refusal('FORBIDDEN', `${stateDir} belongs to uid ${String(uid)}. Run this as the daemon's user`);
  }
  const { TokenIssuer } = await importBundle<typeof Tokens>('daemon/token-issuer');
  return new TokenIssuer(stateDir);
}

export function defineCommands(program: CliCommand): void {
  const parent = addCommand(program, 'token', "create and revoke principals' tokens; needs no daemon");
  parent.addExamples('cordon token create billing --expires 30d', 'cordon token list');

  addJsonCommand(parent, 'create <principal>', 'create a token and print it once; clients send it as CORDON_TOKEN')
    .addExamples('cordon token create billing --expires 30d')
    .option('--expires <time>', 'the lifetime, such as 12h or 30d (default: until revoked)', parseLifetime)
    .option('--config <file>', 'the configuration that names the principal (default: as for serve)', parseNonEmpty)
    .action(async (principal: string, flags: JsonFlag & { expires?: number; config?: string }) => {
      const configFile = resolve(flags.config ?? resolveDaemonPaths().configFile);
      const result = (await createTokenIssuer()).create(configFile, principal, flags.expires);
      await printResult(flags, result, () => [result.token]);
    });

  addJsonCommand(parent, 'list', 'list the tokens, oldest first')
    .addExamples('cordon token list')
    .action(async (flags: JsonFlag) => {
      const tokens = await (await createTokenIssuer()).store.list((error) => void printMessage(getErrorMessage(error)));
      const rows = tokens.map(({ id, principal, created, expires }) => [id, principal, created, expires ?? 'never']);
      const table = formatTable(rows, ['ID', 'PRINCIPAL', 'CREATED', 'EXPIRES']);
      await printResult(flags, { tokens }, () => withPlaceholder(table, 'there are no tokens'));
    });

  addJsonCommand(parent, 'revoke <id>', 'revoke a token, which terminates its jobs and sandboxes')
    .addExamples('cordon token revoke $id')
    .action(async (id: string, flags: JsonFlag) => {
      const revokedToken = await (await createTokenIssuer()).store.revoke(id);
      await printResult(flags, revokedToken, ({ principal }) => [`revoked a token of ${escapeLine(principal)}`]);
    });
}
