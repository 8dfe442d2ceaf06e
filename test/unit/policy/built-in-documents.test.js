import { execFileSync } from 'node:child_process';
import { cpSync, globSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { z } from 'zod';
import { loadBuiltInDocument } from '../../../src/policy/built-in-documents.ts';
import { parseDocumentFile } from '../../../src/policy/document.ts';
import { extendPolicy } from '../../../src/policy/policy.ts';
import { policySchema } from '../../../src/policy/schema.ts';
import { CHECKOUT_DIRECTORY } from '../../support/daemon.js';

const cwd = join(CHECKOUT_DIRECTORY, 'sandbox-profiles');
const parseProfile = (schema, file) => parseDocumentFile(schema, file, readFileSync(join(cwd, file), 'utf8'));

t.test('loadBuiltInDocument returns the values and origins of the YAML files', async (t) => {
  for (const file of globSync('baselines/*.yaml', { cwd }))
    t.strictSame(loadBuiltInDocument(z.unknown(), file).value, parseProfile(z.unknown(), file).value, file);
  for (const file of globSync('*.yaml', { cwd })) {
    const [loadedPolicy, parsedPolicy] = [loadBuiltInDocument, parseProfile].map((load) =>
      extendPolicy(undefined, load(policySchema, file)),
    );
    t.strictSame(loadedPolicy, parsedPolicy, file);
  }
});

t.test('a built-in policy or the CLI bundle that is edited after the build takes effect', async (t) => {
  const directory = t.testdir();
  for (const name of ['package.json', 'sandbox-profiles', 'dist/bin', 'dist/bundles', 'dist/profiles.json'])
    cpSync(join(CHECKOUT_DIRECTORY, name), join(directory, name), { recursive: true });
  symlinkSync(join(CHECKOUT_DIRECTORY, 'node_modules'), join(directory, 'node_modules'));
  const runCli = (...args) =>
    execFileSync('env', ['-u', 'NODE_OPTIONS', process.execPath, join(directory, 'dist/bin/cordon.cjs'), ...args], {
      env: { PATH: '/usr/bin:/bin', HOME: join(directory, 'home') },
      encoding: 'utf8',
    });
  const replaceText = (file, oldText, newText) =>
    writeFileSync(join(directory, file), readFileSync(join(directory, file), 'utf8').replaceAll(oldText, newText));

  const formatPolicy = () => runCli('profile', 'show', 'read-only', '--workspace', join(directory, 'sandbox-profiles'));
  t.notMatch(formatPolicy(), /canary/);
  replaceText('sandbox-profiles/read-only.yaml', '.env', '.canary');
  t.match(formatPolicy(), /canary/);

  t.match(runCli('--help'), /untrusted commands/);
  t.equal(globSync('dist/.cache/cli-help-*', { cwd: directory }).length, 1);
  replaceText('dist/bin/cli.cjs', 'untrusted commands', 'UNTRUSTED COMMANDS');
  t.match(runCli('--help'), /UNTRUSTED COMMANDS/);
});
