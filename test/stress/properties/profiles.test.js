// File names are data in every profile: a name with special characters changes only the fields that contain it.
import assert from 'node:assert/strict';
import { renameSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import t from 'tap';
import { resolveUserPolicy } from '../../../src/apps/profile/resolved-policy.ts';
import { createBubblewrapArguments, createMountSteps } from '../../../src/sandbox/backends/bubblewrap/compile.ts';
import { compileFirejail } from '../../../src/sandbox/backends/firejail/compile.ts';
import { createHostedLayout } from '../../../src/sandbox/backends/hosted/layout.ts';
import { compileLandlock } from '../../../src/sandbox/backends/landlock/compile.ts';
import { resolveHostPath } from '../../../src/sandbox/backends/linux/host.ts';
import { encodeMountSteps } from '../../../src/sandbox/backends/linux/mount-steps.ts';
import { encodeRuleset } from '../../../src/sandbox/backends/linux/rulesets.ts';
import { CANARY } from '../../support/assertions.js';
import { startDaemon } from '../../support/daemon.js';
import { specialName, specialText, testProperty } from './generators.js';

const daemon = await startDaemon(t);
Object.assign(process.env, daemon.env);
const PLAIN_NAME = 'plainName';
const policy = { extends: 'workspace-unmasked', filesystem: { hide: ['hidden*'], protect: ['protected*'] } };
const projectsDirectory = daemon.createWorkspace({
  [`w${PLAIN_NAME}/hidden${PLAIN_NAME}`]: CANARY,
  [`w${PLAIN_NAME}/protected${PLAIN_NAME}`]: 'protected',
});

/** Renames the files instead of recreating them, so that their inodes stay the same. */
async function withRenamedFixtures(name, callback) {
  const renameFixtures = (oldSuffix, newSuffix) => {
    renameSync(join(projectsDirectory, `w${oldSuffix}`), join(projectsDirectory, `w${newSuffix}`));
    for (const prefix of ['hidden', 'protected'])
      renameSync(...[oldSuffix, newSuffix].map((suffix) => join(projectsDirectory, `w${newSuffix}`, prefix + suffix)));
  };
  renameFixtures(PLAIN_NAME, name);
  try {
    return await callback(join(projectsDirectory, `w${name}`));
  } finally {
    renameFixtures(name, PLAIN_NAME);
  }
}

/** Each function returns the profile split into the units that the backend parses: arguments or lines. */
const COMPILERS = {
  bubblewrap({ plan }) {
    const mountSteps = [undefined, '/stage'].flatMap((stage) =>
      createMountSteps(plan, { limits: plan.policy.limits, stageDirectory: stage }, []),
    );
    return [...createBubblewrapArguments(plan, true), ...encodeMountSteps(mountSteps, () => -1)];
  },
  firejail: ({ plan }) => compileFirejail(plan, []).split('\n'),
  landlock({ plan }) {
    const inputs = {
      layout: createHostedLayout(plan, '/private', 'landlock'),
      programs: [],
      abi: 9,
      resolvePath: resolveHostPath,
    };
    return Object.values(compileLandlock(inputs)).flatMap(encodeRuleset);
  },
};
const resolvePolicyWithFileName = (name) =>
  withRenamedFixtures(name, async (workspace) => {
    using resolvedPolicy = await resolveUserPolicy(policy, workspace);
    return resolvedPolicy;
  });
const plainResolvedPolicy = await resolvePolicyWithFileName(PLAIN_NAME);
const { backends } = await daemon.call('doctor');

testProperty(
  t,
  'a file name with special characters does not alter the structure of a compiled profile',
  60,
  specialName,
  async (name) => {
    const resolvedPolicy = await resolvePolicyWithFileName(name);
    for (const [backend, compileProfile] of Object.entries(COMPILERS)) {
      const expectedFields = compileProfile(plainResolvedPolicy).map(String);
      assert.ok(expectedFields.some((field) => field.includes(PLAIN_NAME)));
      try {
        assert.deepEqual(compileProfile(resolvedPolicy).map(String), expectedFields.map((field) => field.replaceAll(PLAIN_NAME, () => name))); // prettier-ignore
      } catch (error) {
        // The firejail profile syntax has no quoting.
        if (backend !== 'firejail' || error.code !== 'UNENFORCEABLE') throw error;
      }
    }
  },
);

const REPORT_SCRIPT =
  'printf "%s|" "$PWD" "$A" "$@"; cat protected*; cat hidden* 2>/dev/null; (echo >>protected*) 2>/dev/null && echo written';

for (const { name: backend } of backends.filter(({ available }) => available)) {
  testProperty(
    t,
    `run passes names and arguments unchanged, and enforces the file rules: ${backend}`,
    10,
    specialName,
    fc.array(specialText, { maxLength: 4 }),
    specialText,
    (name, args, envValue) =>
      withRenamedFixtures(name, async (workspace) => {
        const argv = ['bash', '--norc', '-c', REPORT_SCRIPT, 'bash', ...args];
        const request = { backend, workspace, argv, env: { A: envValue }, policy };
        const { stdout, code, message } = await daemon.run(request).catch((refusal) => refusal);
        if (backend === 'firejail' && code === 'UNENFORCEABLE') return assert.match(message, /in a profile/);
        assert.equal(stdout ?? message, `${[workspace, envValue, ...args].join('|')}|protected`);
      }),
  );
}

t.test('compileFirejail throws UNENFORCEABLE for a name with two consecutive dots', async (t) => {
  const resolvedPolicy = await resolvePolicyWithFileName('a..b');
  t.throws(() => COMPILERS.firejail(resolvedPolicy), { code: 'UNENFORCEABLE', message: /a\.\.b/ });
});
