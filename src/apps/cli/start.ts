/** The entry point of `cordon`. Uses old syntax, so that a Node that cannot parse cli.cjs prints the version error. */
import { NODE_VERSION_ERROR } from '../../common/node-version.ts';

declare const require: (path: string) => unknown;

if (NODE_VERSION_ERROR) {
  process.stderr.write(`cordon: ${NODE_VERSION_ERROR}\n`);
  process.exitCode = 125;
} else {
  const { runCachedBundle } = require('../../common/code-cache.ts') as typeof import('../../common/code-cache.ts');
  const [commandName = 'help'] = /^[a-z]+$/.exec(process.argv[2] ?? '') ?? [];
  runCachedBundle('cli', `cli-${commandName}`);
}
