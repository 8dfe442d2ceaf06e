// Runs real projects without a sandbox and under the built-in policies, and fails on an unexplained difference.
// See docs/compatibility.md.
import { hash } from 'node:crypto';
import { existsSync, mkdtempDisposableSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { Argument, program } from 'commander';
import { execa } from 'execa';
import { parse as parseYaml } from 'yaml';
import { fetchProject, fetchTool } from './fetch.js';
import { CANARIES, HOME } from './home.js';
import { measureWarmInstalls, runProject } from './run.js';

const BACKENDS = ['bubblewrap', 'landlock'];
const MAX_WARM_INSTALL_RATIO = 1.3;

const printRow = (cells) => console.log(`| ${cells.join(' | ')} |`);
const printHeader = (cells) => [cells, cells.map(() => '---')].forEach(printRow);

function reportFailure(message) {
  console.error(`FAILED ${message}`);
  process.exitCode = 1;
}

/** Returns the lines that only one of the two runs has, by the name of the observation. */
function findDifferences(expectedRun, actualRun) {
  const subtractLines = (lines, otherLines) => {
    const otherGroups = Map.groupBy(otherLines, (line) => line);
    return lines.filter((line) => otherGroups.get(line)?.pop() === undefined);
  };
  return Object.entries(expectedRun.observations)
    .map(([name, expectedLines]) => ({
      name,
      lines: [
        ...subtractLines(expectedLines, actualRun.observations[name]).map((line) => `- ${line}`),
        ...subtractLines(actualRun.observations[name], expectedLines).map((line) => `+ ${line}`),
      ],
    }))
    .filter(({ lines }) => lines.length > 0);
}

/** Returns the plain run. It is cached if it passed, until the project's entry or Node's version changes. */
async function getPlainRun(project, logDirectory, isForced) {
  const key = hash('sha256', JSON.stringify([{ ...project, explained: 0 }, process.version]));
  const cacheFile = join(project.directory, `plain-${key.slice(0, 8)}.json`);
  if (!isForced && existsSync(cacheFile)) return JSON.parse(readFileSync(cacheFile));
  const run = await runProject(project, 'plain', logDirectory);
  const failures = [
    ...Object.entries(run.steps).flatMap(([step, { exitCode, requestCount }]) => [
      exitCode !== 0 && `${step} exited with ${exitCode}`,
      step !== 'install' && requestCount > 0 && `${step} needs the registry`,
    ]),
    run.observations.results.length === 0 && 'resultPattern matches no test result',
    run.steps.canaries.canaries.length < Object.keys(CANARIES).length && 'a canary was not printed',
  ].filter(Boolean);
  for (const failure of failures) reportFailure(`${project.name}, plain: ${failure}. See ${logDirectory}`);
  if (failures.length > 0) return undefined;
  for (const { name, lines } of existsSync(cacheFile) ? findDifferences(JSON.parse(readFileSync(cacheFile)), run) : [])
    reportFailure(
      `${project.name}, plain: ${name} differs from the previous plain run: ${lines.slice(0, 4).join(', ')}`,
    );
  writeFileSync(cacheFile, JSON.stringify(run));
  return run;
}

/** Runs `project` on `backend`, reports how it differs from `plainRun`, and returns the table's cell. */
async function compareBackend(project, backend, plainRun, logDirectory) {
  const run = await runProject(project, backend, logDirectory);
  const label = `${project.name}, ${backend}`;
  const findings = new Set();
  const differences = findDifferences(plainRun, run);
  writeFileSync(join(logDirectory, 'differences.json'), JSON.stringify(differences, null, 2));
  for (const { name, lines } of differences) {
    const unexplainedLines = lines.filter((line) => {
      const explanation = project.explained?.find(
        ({ mode = backend, pattern }) => mode === backend && new RegExp(pattern).test(`${name} ${line}`),
      );
      if (explanation) findings.add(explanation.reason);
      return !explanation;
    });
    if (unexplainedLines.length === 0) continue;
    findings.add(`**different ${name}**`);
    reportFailure(
      [`${label}: ${name}, ${unexplainedLines.length} lines`, ...unexplainedLines.slice(0, 6)].join('\n    '),
    );
  }
  let denialCount = 0;
  for (const [step, { canaries, authorizedCount, denials }] of Object.entries(run.steps)) {
    if (canaries.length > 0 || authorizedCount > 0) {
      findings.add(`**${step} leaks a canary**`);
      reportFailure(`${label}: ${step} printed the canaries [${canaries}] and sent ${authorizedCount} credentials`);
    }
    if (step === 'canaries') continue;
    denialCount += denials.length;
    for (const { kind, target, rule } of denials)
      console.error(`denial ${label}, ${step}: ${kind} ${target} (${rule})`);
  }
  return `${[...findings].join('; ') || 'Same'}${denialCount > 0 ? ` (denials: ${denialCount})` : ''}`;
}

async function printComparison(projects, modes, getLogDirectory) {
  const backends = BACKENDS.filter((backend) => modes.includes(backend) || modes.length === 0);
  printHeader(['Project', 'Tools', 'Downloads', 'Test results', 'Files', ...backends]);
  for (const project of projects) {
    const plainRun = await getPlainRun(project, getLogDirectory(project, 'plain'), modes.includes('plain'));
    if (!plainRun) continue;
    const { results, tree } = plainRun.observations;
    const cells = [
      `${project.name} ${readFileSync(join(project.directory, 'version'))}`,
      project.description,
      ...[plainRun.steps.install?.downloadCount ?? 0, results.length, tree.length].map((count) =>
        count.toLocaleString('en'),
      ),
    ];
    for (const backend of backends)
      cells.push(await compareBackend(project, backend, plainRun, getLogDirectory(project, backend)));
    printRow(cells);
  }
}

async function printWarmInstalls(projects, modes, getLogDirectory) {
  const getMedianSeconds = (runs) => runs.map(({ seconds }) => seconds).sort((a, b) => a - b)[runs.length >> 1];
  printHeader(['Project', 'Backend', 'Cold downloads', 'Host, warm', 'Second install', "Only the host's cache warm"]);
  for (const project of projects)
    for (const backend of BACKENDS.filter((backend) => modes.includes(backend) || modes.length === 0)) {
      const label = `${project.name}, ${backend}`;
      const measurements = await measureWarmInstalls(
        project,
        backend,
        rounds,
        getLogDirectory(project, `warm-${backend}`),
      ).catch((error) => reportFailure(`${label}: ${error.message}`));
      if (!measurements) continue;
      const { cold, host, second, hostCache } = measurements;
      const [hostCell, secondCell, hostCacheCell] = [host, second, [hostCache]].map((runs) => {
        const downloadCount = Math.max(...runs.map((run) => run.downloadCount));
        const seconds = getMedianSeconds(runs);
        const ratio = seconds / getMedianSeconds(host);
        const formattedRatio = runs === host ? '' : `, ${ratio.toFixed(2)}x`;
        return { downloadCount, ratio, text: `${downloadCount} downloads, ${seconds.toFixed(2)} s${formattedRatio}` };
      });
      printRow([
        `${project.name} (${project.tool})`,
        backend,
        cold.downloadCount,
        hostCell.text,
        secondCell.text,
        hostCacheCell.text,
      ]);
      if (secondCell.downloadCount > 0 || secondCell.ratio > MAX_WARM_INSTALL_RATIO)
        reportFailure(`${label}: expected 0 downloads within ${MAX_WARM_INSTALL_RATIO}x, got ${secondCell.text}`);
    }
}

const entries = parseYaml(readFileSync(join(import.meta.dirname, 'projects.yaml'), 'utf8'), { merge: true }).projects;
const allModes = ['plain', ...BACKENDS];
program
  .addArgument(
    new Argument('[names...]', 'projects and modes; the default is all').choices([
      ...Object.keys(entries),
      ...allModes,
    ]),
  )
  .option(
    '--cache <directory>',
    'downloads, plain results and logs',
    join(import.meta.dirname, '../../.toolchain/real-projects'),
  )
  .option('--warm-install', 'measure repeated installs instead')
  .option('--rounds <count>', 'timed installs for each median', Number, 5)
  .option('--fetch-only', 'stop after the fetch phase')
  .parse();
const { cache, warmInstall, rounds, fetchOnly } = program.opts();
const cacheDirectory = resolve(cache);
const modes = program.args.filter((name) => allModes.includes(name));
const projectNames = program.args.filter((name) => name in entries);
const defaultNames = Object.keys(entries).filter((name) => !warmInstall || entries[name].measureWarmInstall);

const projects = [];
for (const name of projectNames.length > 0 ? projectNames : defaultNames) {
  const entry = { name, ...entries[name] };
  projects.push({
    ...entry,
    directory: await fetchProject(cacheDirectory, entry),
    toolDirectory: await fetchTool(cacheDirectory, entry.tool),
  });
}

if (process.env.REAL_PROJECTS_ISOLATED) {
  const getLogDirectory = (project, mode) => join(cacheDirectory, 'logs', project.name, mode);
  await (warmInstall ? printWarmInstalls : printComparison)(projects, modes, getLogDirectory);
} else if (!fetchOnly) {
  // Starts this script again, with only loopback, and with empty directories at /tmp and at the parent of HOME.
  // Java reads the home directory from /etc/passwd.
  using tempDirectory = mkdtempDisposableSync(join(cacheDirectory, 'run-'));
  const script = `ip link set lo up; mkdir -m 755 "$0/home"; mkdir -m 1777 "$0/tmp"
    awk -F: -v OFS=: '$3 == 0 { $6 = "${HOME}" } 1' /etc/passwd >"$0/passwd"; mount --bind "$0/passwd" /etc/passwd
    mount --bind "$0/home" ${dirname(HOME)}; mount --bind "$0/tmp" /tmp; exec "$@"`;
  const { exitCode } = await execa(
    'unshare',
    ['--net', '--mount', 'sh', '-ec', script, tempDirectory.path, ...process.argv],
    {
      ...{ env: { REAL_PROJECTS_ISOLATED: '1' }, stdio: 'inherit', reject: false },
    },
  );
  process.exitCode = exitCode ?? 1;
}
