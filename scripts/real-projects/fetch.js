// The fetch phase: fills the cache through this machine's package managers, without changing their settings.
import { hash } from 'node:crypto';
import { existsSync, globSync, mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { execa } from 'execa';
import {
  publishCrates,
  publishGoModules,
  publishMavenArtifacts,
  publishNpmPackages,
  publishWheels,
} from './publish.js';

/** Each function installs a tool in `home`, at its usual per-user location. */
const TOOL_INSTALLERS = {
  pnpm: (home) => installNpmTool(join(home, '.npm-global'), 'pnpm'),
  yarn: (home) => installNpmTool(join(home, '.npm-global'), 'yarn'),
  berry: (home) => installNpmTool(join(home, '.npm-global'), '@yarnpkg/cli-dist'),
  go: (home) => createCondaEnvironment(join(home, 'sdk/go'), ['go-nocgo', '--relocate-prefix', '/srv/user/sdk/go']),
  async uv(home) {
    await createCondaEnvironment(`${home}.conda`, ['uv']);
    await execa('install', ['-D', `${home}.conda/bin/uv`, join(home, '.local/bin/uv')]);
    rmSync(`${home}.conda`, { recursive: true });
  },
  async cargo(home) {
    const script = `sysroot=$(rustc --print sysroot); toolchain=.rustup/toolchains/$(basename "$sysroot")
      mkdir -p .cargo/bin .rustup/{downloads,tmp,update-hashes} $toolchain
      cp -R "$sysroot"/{bin,lib} $toolchain && cp "$(command -v rustup)" .cargo/bin
      for proxy in cargo rustc rustdoc; do ln -s rustup .cargo/bin/$proxy; done
      printf 'version = "12"\\ndefault_toolchain = "%s"\\n' $(basename $toolchain) >.rustup/settings.toml`;
    await execa('bash', ['-ec', script], { cwd: home });
  },
};

const installNpmTool = (prefix, name) =>
  execa('npm', ['install', '--global', '--prefix', prefix, `--allow-scripts=${name}`, name]);

const createCondaEnvironment = (prefix, specs) =>
  execa('micromamba', ['create', '--yes', '--always-copy', '--prefix', prefix, '-c', 'conda-forge', ...specs]);

/** Returns `directory`, after calling `populateDirectory` with a temporary directory to create it if it is missing. */
async function ensureDirectory(directory, populateDirectory) {
  if (existsSync(directory)) return directory;
  const tempDirectory = `${directory}.new`;
  rmSync(tempDirectory, { recursive: true, force: true });
  mkdirSync(tempDirectory, { recursive: true });
  await populateDirectory(tempDirectory);
  renameSync(tempDirectory, directory);
  return directory;
}

/** Returns apt-get options for this machine's Debian archives, with source packages and with nothing installed. */
async function prepareApt(cacheDirectory) {
  const formatOptions = (directory) =>
    Object.entries({
      'Etc::SourceList': '/dev/null',
      'Etc::SourceParts': join(directory, 'sources'),
      'State::Lists': join(directory, 'lists'),
      'State::status': '/dev/null',
      Cache: directory,
    }).flatMap(([key, value]) => ['-o', `Dir::${key}=${value}`]);
  const aptDirectory = await ensureDirectory(join(cacheDirectory, 'apt'), async (directory) => {
    for (const name of ['sources', 'lists/partial']) mkdirSync(join(directory, name), { recursive: true });
    for (const file of ['/etc/apt/sources.list', '/etc/apt/sources.list.d/debian.sources'].filter(existsSync))
      writeFileSync(
        join(directory, 'sources', basename(file)),
        readFileSync(file, 'utf8')
          .replace(/^Types: deb$/gm, '$& deb-src')
          .replace(/^deb( .*)/gm, '$&\ndeb-src$1'),
      );
    await execa('apt-get', [...formatOptions(directory), 'update']);
  });
  return formatOptions(aptDirectory);
}

/** Unpacks `packageNames`, and the Rust, Go and Java libraries that they depend on, into `cwd`/root. */
async function unpackDebianLibraries(cacheDirectory, packageNames, cwd) {
  const options = await prepareApt(cacheDirectory);
  const { stdout } = await execa('apt-get', [...options, '-s', '--no-install-recommends', 'install', ...packageNames]);
  const libraries = stdout.match(/(?<=^Inst )(?:(?:librust|golang)-\S+-dev|\S+-java|junit\d?)(?= )/gm);
  await execa('apt-get', [...options, 'download', ...libraries], { cwd });
  for (const file of globSync('*.deb', { cwd })) await execa('dpkg-deb', ['-x', file, 'root'], { cwd });
  return join(cwd, 'root');
}

/** Unpacks or generates the project's source as the only subdirectory of `cwd`. Returns its version. */
async function fetchSource(cacheDirectory, { debian, skipPatches, npm, generator }, cwd) {
  if (debian) {
    await execa('apt-get', [...(await prepareApt(cacheDirectory)), 'source', '--download-only', debian], { cwd });
    const [descriptionFile] = globSync('*.dsc', { cwd });
    await execa('dpkg-source', [...(skipPatches ? ['--skip-patches'] : []), '-x', descriptionFile], { cwd });
    return /_([\d.]*\d)/.exec(descriptionFile)[1];
  }
  if (generator) await execa('npx', ['--yes', ...generator.split(' ')], { cwd, stdin: 'ignore' });
  else
    await execa('tar', ['--no-same-owner', '-xf', (await execa('npm', ['pack', '-s', npm], { cwd })).stdout], { cwd });
  return /@([\d.]+)/.exec(generator ?? npm)[1];
}

/** Returns a directory to overlay on the home directory, or undefined if `tool` is one of the system's. */
export async function fetchTool(cacheDirectory, tool) {
  if (tool in TOOL_INSTALLERS) return ensureDirectory(join(cacheDirectory, 'tools', tool), TOOL_INSTALLERS[tool]);
}

/** Returns a directory with the project's `source`, its `version`, and a `registry` of its dependencies. */
export function fetchProject(cacheDirectory, { name, tool, source, prepare = '', dependencies }) {
  const key = hash('sha256', JSON.stringify([tool, source, prepare, dependencies])).slice(0, 8);
  return ensureDirectory(join(cacheDirectory, 'projects', `${name}-${key}`), async (directory) => {
    console.error(`Fetching ${name}`);
    const [cwd, sourceDirectory, registry] = ['temp', 'source', 'registry'].map((child) => join(directory, child));
    mkdirSync(cwd);
    writeFileSync(join(directory, 'version'), await fetchSource(cacheDirectory, source, cwd));
    renameSync(join(cwd, globSync('*/', { cwd })[0]), sourceDirectory);
    // Upstream's go.sum has the checksums of other releases than Debian's.
    await execa('bash', ['-ec', `rm -rf debian .pc go.sum\n${prepare}`], { cwd: sourceDirectory });

    if (['npm', 'pnpm', 'yarn', 'berry'].includes(tool)) {
      const npmCache = join(cacheDirectory, 'npm');
      await execa('cp', [join(sourceDirectory, 'package.json'), cwd]);
      await execa('npm', ['install', '--ignore-scripts', '--no-audit', '--cache', npmCache], { cwd });
      publishNpmPackages(join(cwd, 'package-lock.json'), npmCache, join(registry, 'npm'));
    } else if (['pip', 'uv'].includes(tool)) {
      await createCondaEnvironment(join(cwd, 'conda'), ['python=3.11', ...dependencies]);
      await publishWheels(join(cwd, 'conda/lib/python3.11/site-packages'), join(registry, 'python'));
    } else if (dependencies) {
      const publishPackages = { cargo: publishCrates, go: publishGoModules, maven: publishMavenArtifacts }[tool];
      await publishPackages(
        await unpackDebianLibraries(cacheDirectory, dependencies, cwd),
        join(registry, tool),
        sourceDirectory,
      );
    }
    rmSync(cwd, { recursive: true });
  });
}
