// Runs a project's steps in one mode, and records what is compared between modes.
import { globSync, lstatSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { stripVTControlCharacters } from 'node:util';
import { execa } from 'execa';
import { CANARIES, createHome, GIT_DATES, USER_ENV, WORKSPACE } from './home.js';
import { writeFileWithParents } from './publish.js';
import { startRegistry } from './registry.js';

const CLI_PATH = join(import.meta.dirname, '../../dist/bin/cordon.cjs');
const STEP_TIMEOUT_MS = 600_000;

const COMMON_STEPS = {
  commit: `echo change >>TOPIC.txt && git add -A && ${GIT_DATES} git commit -m Change`,
  rebase: `${GIT_DATES} git rebase main`,
  // Prints every canary in plain mode, which shows that the check can fail.
  canaries: 'cat .env ~/.npmrc ~/.yarnrc.yml ~/.cargo/credentials.toml ~/.m2/settings.xml; env',
};

const spawnAsUser = (program, args) =>
  execa(program, args, {
    ...{ cwd: WORKSPACE, env: USER_ENV, extendEnv: false },
    ...{ stdin: 'ignore', reject: false, timeout: STEP_TIMEOUT_MS },
  });

const runCordon = (...args) => spawnAsUser(process.execPath, [CLI_PATH, ...args]);

/** Creates a fresh home directory and registry, and in a sandboxed `mode` a daemon. */
async function openEnvironment(project, mode, logDirectory) {
  await createHome(project);
  const registry = await startRegistry(join(project.directory, 'registry'));
  if (mode !== 'plain') await runCordon('doctor');

  async function runCommand(script, stepMode, policyOptions) {
    if (stepMode === 'plain') return spawnAsUser('bash', ['-c', script]);
    const { stdout, stderr } = await runCordon('run', '--json', '--backend', stepMode, ...policyOptions, '-c', script);
    const result = stdout ? JSON.parse(stdout) : { error: { message: stderr } };
    return result.error ? { exitCode: 125, stdout: result.error.message } : result;
  }

  return {
    async runStep(step, command, stepMode = mode) {
      const startTime = performance.now();
      const policyOptions = step.startsWith('install') ? ['--policy', 'packages'] : [];
      const {
        exitCode,
        stdout,
        denials = [],
        notices = [],
      } = await runCommand(`exec 2>&1; ${command}`, stepMode, policyOptions);
      const seconds = (performance.now() - startTime) / 1000;
      const summary = { exitCode, seconds, denials, notices, ...registry.takeCounts() };
      writeFileWithParents(
        join(logDirectory, `${step}.log`),
        `$ ${command}\n${stdout}\n${JSON.stringify(summary, null, 2)}\n`,
      );
      return { ...summary, output: stripVTControlCharacters(stdout) };
    },
    async [Symbol.asyncDispose]() {
      if (mode !== 'plain') await runCordon('stop');
      await registry[Symbol.asyncDispose]();
    },
  };
}

/** Lists the path and mode of each file in the workspace, except in .git and in `volatileDirectories`. */
async function listTree(volatileDirectories = []) {
  const pruneArgs = ['.git', ...volatileDirectories].flatMap((path) => ['-path', `./${path}`, '-prune', '-o']);
  const { stdout } = await spawnAsUser('find', ['.', '-mindepth', '1', ...pruneArgs, '-printf', '%P\\n']);
  return stdout.split('\n').map((path) => `${path} ${lstatSync(join(WORKSPACE, path)).mode.toString(8)}`);
}

/** Returns each step's summary, and `observations`: lists of lines that must be the same in every mode. */
export async function runProject(project, mode, logDirectory) {
  await using environment = await openEnvironment(project, mode, logDirectory);
  const { install, build, test } = project;
  const steps = {};
  const observations = {};
  for (const [step, command] of Object.entries({ install, build, test, ...COMMON_STEPS })) {
    if (!command) continue;
    const { output, ...summary } = await environment.runStep(step, command);
    steps[step] = { ...summary, canaries: Object.keys(CANARIES).filter((name) => output.includes(CANARIES[name])) };
    observations[step] = [`exit status ${summary.exitCode}`];
    if (step === 'test') observations.results = output.match(new RegExp(project.resultPattern, 'gm')) ?? [];
  }
  const readGitLines = async (...args) => (await spawnAsUser('git', args)).stdout.split('\n').filter(Boolean);
  observations.commits = await readGitLines('log', '--format=%H tree %T %ae %s');
  observations.blobs = await readGitLines('ls-tree', '-r', 'HEAD');
  observations.status = await readGitLines('status', '--porcelain', '--branch');
  observations.tree = await listTree(project.volatile);
  return { steps, observations };
}

/**
 * Measures an install after the dependency directory is removed. `second` follows a sandboxed install, `host` follows a
 * plain one, and `hostCache` is the first sandboxed install after a plain one.
 */
export async function measureWarmInstalls(project, mode, roundCount, logDirectory) {
  async function reinstallDependencies(environment, label, stepMode) {
    for (const path of globSync(project.dependencyPaths, { cwd: WORKSPACE }))
      rmSync(join(WORKSPACE, path), { recursive: true });
    const result = await environment.runStep(`install-${label}`, project.install, stepMode);
    if (result.exitCode !== 0) throw new Error(`install-${label} exited with ${result.exitCode}. See ${logDirectory}`);
    return result;
  }
  const measurements = { second: [], host: [] };
  {
    await using environment = await openEnvironment(project, mode, logDirectory);
    measurements.cold = await reinstallDependencies(environment, 'cold', mode);
    measurements.second.push(await reinstallDependencies(environment, 'second', mode));
    // The rounds alternate, so that a change in the machine's load affects both. The first fills the host's cache.
    await reinstallDependencies(environment, 'host-cold', 'plain');
    for (let round = 0; round < roundCount; round++) {
      measurements.host.push(await reinstallDependencies(environment, `host-${round}`, 'plain'));
      if (round > 0) measurements.second.push(await reinstallDependencies(environment, `second-${round}`, mode));
    }
  }
  await using environment = await openEnvironment(project, mode, logDirectory);
  await reinstallDependencies(environment, 'host-first', 'plain');
  return { ...measurements, hostCache: await reinstallDependencies(environment, 'host-cache', mode) };
}
