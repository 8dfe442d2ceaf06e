// Converts downloaded packages into the static files of each ecosystem's registry protocol.
import { hash } from 'node:crypto';
import { appendFileSync, cpSync, existsSync, globSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { execa } from 'execa';
import { parse as parseToml } from 'smol-toml';
import { REGISTRY_URL } from './registry.js';

/** Old enough for any minimum release age. */
const RELEASE_TIME = '2020-01-01T00:00:00.000Z';

export function writeFileWithParents(path, content) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content);
}

/** Publishes each package in `lockFile`. Those for other platforms are not in `npmCache`, and get metadata only. */
export function publishNpmPackages(lockFile, npmCache, outputDirectory) {
  const packuments = new Map();
  for (const [path, entry] of Object.entries(JSON.parse(readFileSync(lockFile)).packages)) {
    if (!entry.integrity) continue;
    const { version, integrity, name = path.split('node_modules/').at(-1) } = entry;
    const [algorithm, digest] = integrity.split('-');
    const contentPath = Buffer.from(digest, 'base64')
      .toString('hex')
      .replace(/(..)(..)/, '$1/$2/');
    const cachedFile = join(npmCache, '_cacache/content-v2', algorithm, contentPath);
    const tarball = `${name}/-/${basename(name)}-${version}.tgz`;
    const dist = { integrity, tarball: `${REGISTRY_URL}/npm/${tarball}` };
    if (existsSync(cachedFile)) {
      cpSync(cachedFile, join(outputDirectory, tarball));
      dist.shasum = hash('sha1', readFileSync(cachedFile));
    }
    const fields = Object.entries(entry).filter(([key]) =>
      /Dependencies|^(dependencies|bin|os|cpu|libc|engines|hasInstallScript)$/.test(key),
    );
    const packument = packuments.getOrInsert(name, { name, versions: {}, time: { modified: RELEASE_TIME } });
    packument.versions[version] = { name, version, dist, ...Object.fromEntries(fields) };
    packument.time[version] = RELEASE_TIME;
  }
  for (const [name, packument] of packuments) {
    const latestVersion = Object.keys(packument.versions)
      .sort(new Intl.Collator('en', { numeric: true }).compare)
      .at(-1);
    writeFileWithParents(
      join(outputDirectory, name, '.index'),
      JSON.stringify({ ...packument, 'dist-tags': { latest: latestVersion } }),
    );
  }
}

/** Repacks each distribution that is installed in `sitePackages` as a wheel. */
export async function publishWheels(sitePackages, outputDirectory) {
  function publishWheel(path) {
    const wheel = basename(path);
    const directory = join(outputDirectory, wheel.split('-')[0].toLowerCase().replace(/[_.]/g, '-'));
    const digest = hash('sha256', readFileSync(path));
    cpSync(path, join(directory, wheel));
    writeFileSync(join(directory, '.index'), `<!DOCTYPE html><a href="${wheel}#sha256=${digest}">${wheel}</a>`);
  }
  // conda-forge's setuptools has no list of its files.
  globSync('/usr/share/python-wheels/setuptools-*.whl').forEach(publishWheel);
  for (const distInfo of globSync('*.dist-info', { cwd: sitePackages })) {
    const recordFile = join(sitePackages, distInfo, 'RECORD');
    const files = readFileSync(recordFile, 'utf8')
      .match(/^[^,\n]+/gm)
      .filter((file) => !/^\.\.|\.pyc$|\/(INSTALLER|REQUESTED|direct_url\.json)$/.test(file))
      .filter((file) => existsSync(join(sitePackages, file)));
    writeFileSync(recordFile, files.map((file) => `${file},,\n`).join(''));
    const wheelFile = join(sitePackages, `${basename(distInfo, '.dist-info')}-py3-none-any.whl`);
    await execa('zip', ['-q', wheelFile, '-@'], { cwd: sitePackages, input: files.join('\n') });
    publishWheel(wheelFile);
  }
}

/** Publishes the crates of the Debian packages that are unpacked in `root`, with a sparse index. */
export async function publishCrates(root, outputDirectory) {
  const cwd = join(root, 'usr/share/cargo/registry');
  writeFileWithParents(
    join(outputDirectory, 'config.json'),
    JSON.stringify({ dl: `${REGISTRY_URL}/cargo/{crate}-{version}.crate` }),
  );
  for (const directory of globSync('*', { cwd })) {
    const manifest = parseToml(readFileSync(join(cwd, directory, 'Cargo.toml'), 'utf8'));
    const { name, version } = manifest.package;
    const crateFile = join(outputDirectory, `${directory}.crate`);
    await execa('tar', ['-czf', crateFile, directory], { cwd });
    const deps = [[null, manifest], ...Object.entries(manifest.target ?? {})].flatMap(([target, tables]) =>
      Object.entries({ normal: tables.dependencies, build: tables['build-dependencies'] }).flatMap(
        ([kind, table = {}]) =>
          Object.entries(table).map(([name, dependency]) => ({
            ...{ name, kind, target, features: [], optional: false, ...dependency },
            req: dependency.version,
            default_features: dependency['default-features'] ?? true,
          })),
      ),
    );
    const cksum = hash('sha256', readFileSync(crateFile));
    const prefix =
      name.length > 3 ? `${name.slice(0, 2)}/${name.slice(2, 4)}` : name.length > 2 ? `3/${name[0]}` : `${name.length}`;
    mkdirSync(join(outputDirectory, prefix), { recursive: true });
    appendFileSync(
      join(outputDirectory, prefix, name),
      `${JSON.stringify({ name, vers: version, deps, cksum, features: manifest.features ?? {} })}\n`,
    );
  }
}

/** Publishes Debian's release of each module that `moduleDirectory` requires, under the required version. */
export async function publishGoModules(root, outputDirectory, moduleDirectory) {
  const requirements = readFileSync(join(moduleDirectory, 'go.mod'), 'utf8').matchAll(
    /^(?:\t|require )"?([^\s"]+)"? (v\S+)/gm,
  );
  for (const [, modulePath, version] of requirements) {
    const outputPrefix = join(outputDirectory, modulePath.replace(/[A-Z]/g, '!$&').toLowerCase(), '@v', version);
    if (existsSync(`${outputPrefix}.mod`)) continue;
    const [installedPath, cwd] = [join(root, 'usr/share/gocode/src', modulePath), join(root, 'modules')];
    const copyPath = join(cwd, `${modulePath}@${version}`);
    mkdirSync(copyPath, { recursive: true });
    // Debian omits the modules that only other platforms or a dependency's own tests need. Those are published empty.
    if (existsSync(installedPath)) cpSync(installedPath, copyPath, { recursive: true, dereference: true });
    if (!existsSync(join(copyPath, 'go.mod'))) writeFileSync(join(copyPath, 'go.mod'), `module ${modulePath}\n`);
    writeFileWithParents(`${outputPrefix}.mod`, readFileSync(join(copyPath, 'go.mod')));
    writeFileSync(`${outputPrefix}.info`, JSON.stringify({ Version: version, Time: RELEASE_TIME }));
    await execa('zip', ['-qrD', `${outputPrefix}.zip`, `${modulePath}@${version}`], { cwd });
    await publishGoModules(root, outputDirectory, copyPath);
  }
}

/** Publishes the Maven repository of the Debian packages that are unpacked in `root`, with checksums. */
export function publishMavenArtifacts(root, outputDirectory) {
  const cwd = join(root, 'usr/share/maven-repo');
  for (const file of globSync('**/*.{pom,jar}', { cwd }).filter((file) => existsSync(join(cwd, file)))) {
    const content = readFileSync(join(cwd, file));
    writeFileWithParents(join(outputDirectory, file), content);
    writeFileSync(join(outputDirectory, `${file}.sha1`), hash('sha1', content));
  }
}
