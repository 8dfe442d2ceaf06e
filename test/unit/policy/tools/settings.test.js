import { mkdtempSync, realpathSync, rmSync, symlinkSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createZipArchiveSync, ZipEntry } from 'node:zlib';
import { parse as parseProperties } from 'dot-properties';
import ini from 'ini';
import { parse as parseToml } from 'smol-toml';
import t from 'tap';
import { parse as parseYaml } from 'yaml';
import { FsDependencyTracker } from '../../../../src/os/fs-dependency-tracker.ts';
import { selectToolVariables } from '../../../../src/policy/environment.ts';
import { GrantSet } from '../../../../src/policy/grant-set.ts';
import { NetworkRules } from '../../../../src/policy/network/rules.ts';
import { sanitizeUrls } from '../../../../src/policy/tools/settings/credentials.ts';
import { getToolSetting, resolveToolSettings } from '../../../../src/policy/tools/settings/index.ts';
import { writeFiles } from '../../../support/daemon.js';

const directory = realpathSync(mkdtempSync(join(tmpdir(), 'cordon-')));
t.teardown(() => rmSync(directory, { recursive: true }));

/** Omits the system's settings files, so that those of the test machine have no effect. */
class HomeTracker extends FsDependencyTracker {
  statPath(path) {
    return /^\/(?:etc|usr)\b/.test(path) ? undefined : super.statPath(path);
  }
}

/** `files` are relative to a new home directory, whose path replaces HOME/ in them and in `env`. */
function resolveSettings(files, env = {}, { secrets = {}, prepareHome, toolchain } = {}) {
  const home = mkdtempSync(join(directory, 'home-'));
  const expandValues = (object) =>
    Object.fromEntries(
      Object.entries(object).map(([key, value]) => [key, value.replaceAll?.('HOME/', `${home}/`) ?? value]),
    );
  writeFiles(home, expandValues(files));
  prepareHome?.(home);
  const [grantSet, workspace] = [new GrantSet(), join(home, 'work/project')];
  const request = {
    ...{
      home,
      workspace,
      untrustedRoots: [workspace],
      mayBeJobWritten: () => false,
      searchPath: join(home, 'tools/bin'),
      tracker: new HomeTracker(),
    },
    policy: { toolchains: true, registries: true, secrets },
    env: selectToolVariables(expandValues(env)),
  };
  if (toolchain)
    grantSet.add(request.tracker.resolvePath(join(home, toolchain)), { access: 'read', source: 'toolchain', rule: '' });
  const settings = resolveToolSettings(request, grantSet);
  const jobFiles = settings.files.map(({ path, content }) => [
    path.replace(`${home}/`, ''),
    content.toString('latin1'),
  ]);
  return {
    ...{ home, settings, env: settings.env, files: Object.fromEntries(jobFiles), ...settings.registries },
    grants: grantSet.buildGrants().grants.map(({ path }) => path.replace(`${home}/`, '')),
    messages: settings.notices.map(({ text }) => text).join('\n'),
  };
}

const toDestinations = (...names) => names.map((name) => `${name}.example.com:443`);

const SETTINGS_FILES = {
  '.npmrc': `; old: canary\nregistry=https://me:canary@npm.example.com/a/\n@auth:registry=https://scope.example.com/
//npm.example.com/:_authToken=canary\n_auth="canary"\nalways-auth=true\nhttps-proxy=http://canary.example.com
sassDeployKey=canary\nignore-scripts=true\nmin-release-age=7\ncache=HOME/npm-cache\nomit[]=dev\n`,
  '.config/pnpm/config.yaml': `# canary\nminimumReleaseAge: 1440\nstoreDir: HOME/store\nallowBuilds: {jsonwebtoken: false}
_auth: {"https://pnpm.example.com": {"@": {authToken: canary}}}\nregistries: {"https://me:canary@pnpm.example.com/": {scopes: ["@a"]}}\n`,
  '.yarnrc':
    '# canary\nregistry "https://canary@yarn.example.com"\n"--install.frozen-lockfile" true\n_authToken canary\n',
  '.yarnrc.yml': `enableScripts: false\nnpmAuthIdent: me:canary
npmScopes:\n  auth:\n    npmRegistryServer: https://berry.example.com\n    npmAuthToken: |\n      canary\n`,
  '.config/pip/pip.conf': `[global]\nindex_url: https://pip.example.com/simple?t=canary\nproxy = me:canary@host:1
extra-index-url =\n  https://me:can/ary@x.example.com/s\n  # canary\n  https://y.example.com/s\n[install]\nrequire-hashes = true\n`,
  '.config/uv/uv.toml':
    'exclude-newer = 2026-01-01T00:00:00Z\n[[index]]\nurl = "https://me:canary@uv.example.com/s" # canary\n',
  '.cargo/config.toml': `[source.crates-io]\nreplace-with = "proxy"\n[source.proxy]\nregistry = "sparse+https://canary@cargo.example.com/"
[registry]\ntoken = "canary"\n[env]\nAPI_KEY = { value = "canary" }\n[alias]\nup = ["publish", "--token", "canary"]
[build]\nrustflags = ["-D", "warnings"]\n`,
  '.config/go/env':
    'GOPROXY=https://me:canary@go.example.com,https://me:canary@go2.example.com|direct\nGOAUTH=echo canary\nGOPRIVATE=example.org\n',
  '.m2/settings.xml': `<?xml version="1.0"?>\n<settings xmlns="urn:example"><!-- canary --><localRepository>\${user.home}/repo</localRepository>
<servers><server><id>a</id><configuration><httpHeaders><property><value>canary</value></property></httpHeaders></configuration></server></servers>
<proxies><proxy><host>canary</host></proxy></proxies>
<mirrors><mirror><mirrorOf>*</mirrorOf><url>https://me:canary@maven.example.com/</url></mirror></mirrors>
<profiles><profile><properties><gpg.passphrase><![CDATA[canary]]></gpg.passphrase><flavor>a &amp; b</flavor></properties></profile></profiles></settings>`,
  '.gradle/gradle.properties': `# canary\nnexusPwd=can\\\n  ary\nmaps=canary7Hq2Zx9Lk3Vb8\nsystemProp.https.proxyHost=canary
org.gradle.jvmargs=-Xmx1g "-Dstore.password=a canary" -Duser.language=en\nflavor : staging\n`,
  '.gradle/init.d/mirror.gradle': `// canary\nallprojects { repositories { maven {\n url "https://gradle.example.com/m2"
 credentials { username "me"; password "can}ary" } } } }\n`,
};

for (const [description, encodeText] of [
  ['with LF line endings', (text) => text],
  ['with a byte order mark and CRLF line endings', (text) => `\ufeff${text.replaceAll('\n', '\r\n')}`],
]) {
  t.test(`resolveToolSettings keeps the settings of files ${description}, without credentials`, async (t) => {
    const hostFiles = Object.entries(SETTINGS_FILES).map(([path, text]) => [path, encodeText(text)]);
    const { files, allow, userRegistries, settings, home } = resolveSettings(Object.fromEntries(hostFiles));
    t.notMatch(JSON.stringify([files, allow, settings.notices]), /can.?ary/);
    t.same(ini.parse(files['.npmrc']), {
      registry: 'https://npm.example.com/a/',
      '@auth:registry': 'https://scope.example.com/',
      ...{ 'always-auth': true, 'ignore-scripts': true, 'min-release-age': '7', omit: ['dev'] },
    });
    t.strictSame(parseYaml(files['.config/pnpm/config.yaml']), {
      minimumReleaseAge: 1440,
      allowBuilds: { jsonwebtoken: false },
      registries: { 'https://pnpm.example.com/': { scopes: ['@a'] } },
    });
    t.equal(files['.yarnrc'], '"registry" "https://yarn.example.com"\n"--install.frozen-lockfile" true\n');
    t.strictSame(parseYaml(files['.yarnrc.yml']), {
      enableScripts: false,
      npmScopes: { auth: { npmRegistryServer: 'https://berry.example.com' } },
    });
    t.match(
      files['.config/pip/pip.conf'],
      'https://x.example.com/s\n  https://y.example.com/s\n\n[install]\nrequire-hashes = true',
    );
    t.match(files['.config/uv/uv.toml'], 'exclude-newer = 2026-01-01T00:00:00');
    t.match(parseToml(files['.cargo/config.toml']), {
      source: { 'crates-io': { 'replace-with': 'proxy' }, proxy: { registry: 'sparse+https://cargo.example.com/' } },
      build: { rustflags: ['-D', 'warnings'] },
    });
    t.equal(
      files['.config/go/env'],
      'GOPROXY=https://go.example.com,https://go2.example.com|direct\nGOPRIVATE=example.org\n',
    );
    t.match(files['.m2/settings.xml'], /^<settings><mirrors>.*<properties><flavor>a &amp; b<\/flavor>/);
    t.strictSame(parseProperties(files['.gradle/gradle.properties']), {
      'org.gradle.jvmargs': '-Xmx1g  -Duser.language=en',
      flavor: 'staging',
    });
    t.match(files['.gradle/init.d/mirror.gradle'], /maven \{\s+url "https:\/\/gradle.example.com\/m2"\s+\} \} \}/);
    t.strictSame(allow, toDestinations(...'berry cargo go go2 gradle maven npm pip pnpm scope uv x y yarn'.split(' ')));
    t.strictSame(userRegistries, allow);
    t.equal(getToolSetting(settings, 'npm', 'cache'), `${home}/npm-cache`);
    t.equal(getToolSetting(settings, 'pnpm', 'store-dir'), `${home}/store`);
    t.equal(getToolSetting(settings, 'maven', 'settings.localRepository'), `${home}/repo`);
    t.notMatch(JSON.stringify(files), home);
  });
}

t.test('sanitizeUrls removes tokens and keeps ordinary paths', async (t) => {
  for (const token of [
    'Xk3fPq9ZrT2mWb7c',
    'aQzRtYuPkLmNbVcX',
    '0123456789abcdef0123',
    '1aB3c-De5Fg7_hI9jK',
    'auth/hunter2hunter',
  ])
    t.match(
      sanitizeUrls(`https://example.com/${token}/npm/`),
      /^https:\/\/example.com\/(?:auth\/)?CORDON-REMOVED-TOKEN\/npm\/$/,
    );
  for (const url of [
    'https://example.com/artifactory/api/npm/myCompanyVirtualRepo/',
    'https://example.com:8443/api/v4/projects/12345678/packages/@scope/name',
    'https://example.com/whl/cu128/torch-2.5.1+cu124-cp312-cp312-linux_x86_64.whl',
    'git+ssh://git@example.com/a.git?rev=0123456789abcdef0123',
  ])
    t.equal(sanitizeUrls(url), url);
  t.equal(sanitizeUrls('a=https://me:p@ss#1@example.com/?sig=1&tag=v1#x'), 'a=https://example.com/?tag=v1');
});

t.test("resolveToolSettings follows each tool's relocating variables and precedence", async (t) => {
  const { home, files, env, allow } = resolveSettings(
    {
      '.npmrc': 'fund=false',
      'other/npmrc': 'prefix=HOME/prefix\nregistry=https://overridden.example.com\nsave-exact=true',
      'prefix/etc/npmrc': 'save-exact=false\nignore-scripts=true',
      'xdg/pip/pip.conf': '[global]\nindex-url=https://overridden.example.com\ntimeout=5',
      'tools/bin/python3': '',
      'tools/pip.conf': '[global]\nindex-url=https://venv.example.com',
      'xdg/uv/uv.toml': '[[index]]\nurl="https://uv1.example.com"',
      'system/uv/uv.toml': '[[index]]\nurl="https://uv2.example.com"',
      'rust/config.toml': 'build.rustflags=["home"]',
      'work/.cargo/config.toml': 'build.rustflags=["parent"]\nregistries.a.index="https://parent.example.com"',
    },
    {
      ...{ NPM_CONFIG_USERCONFIG: 'HOME/other/npmrc', npm_config_registry: 'https://me:canary@npm.example.com' },
      ...{ XDG_CONFIG_HOME: 'HOME/xdg', XDG_CONFIG_DIRS: '/missing:HOME/system', CARGO_HOME: 'HOME/rust' },
      ...{
        GOFLAGS: '-mod=vendor',
        GOMODCACHE: 'HOME/mod',
        ORG_GRADLE_PROJECT_repoPass: 'canary',
        UV_INDEX_A_USERNAME: 'canary',
      },
    },
  );
  t.strictSame(env, { npm_config_registry: 'https://npm.example.com', GOFLAGS: '-mod=vendor' });
  t.same(ini.parse(files['.npmrc']), {
    prefix: join(home, 'prefix'),
    registry: 'https://overridden.example.com',
    'save-exact': true,
    'ignore-scripts': true,
  });
  t.equal(files['.config/pip/pip.conf'], '[global]\nindex-url = https://venv.example.com\ntimeout = 5\n\n');
  t.match(files['.config/uv/uv.toml'], /uv1[^]*uv2/);
  t.strictSame(parseToml(files['.cargo/config.toml']).build.rustflags, ['home', 'parent']);
  t.strictSame(allow, toDestinations('npm', 'uv1', 'uv2', 'venv'));
});

const createJar = (name, text) =>
  Buffer.concat([...createZipArchiveSync([ZipEntry.createSync(name, Buffer.from(text))])]);
const INSTALLED_TOOLS = {
  ...Object.fromEntries(['npm', 'yarn', 'python3', 'cargo', 'go', 'mvn'].map((name) => [`tools/bin/${name}`, ''])),
  'tools/lib/node_modules/npm/node_modules/@npmcli/config/lib/definitions/definitions.js':
    "registry: new Definition('registry', {\n  default: 'https://npm.example.com/',",
  'tools/lib/cli.js': "exports.YARN_REGISTRY = 'https://yarn.example.com';",
  'tools/lib/python3.12/site-packages/pip/_internal/models/index.py':
    'PyPI = PackageIndex("https://pip.example.com/", file_storage_domain="files.example.com")',
  '.cargo/registry/index/cargo.example.com-0123456789abcdef/config.json': '{"dl": "https://dl.example.com/{crate}"}',
  'tools/go.env': 'GOPROXY=https://go.example.com,direct\nGOSUMDB=sum.example.com\n',
  'tools/lib/maven-model-builder-3.jar': createJar(
    'org/apache/maven/model/pom-4.0.0.xml',
    '<url>https://maven.example.com/a</url>',
  ),
};

t.test("the default registries come from the installed tools' files, unless a setting disables them", async (t) => {
  const defaults = toDestinations('cargo', 'dl', 'files', 'go', 'maven', 'npm', 'pip', 'sum', 'yarn');
  t.has(resolveSettings(INSTALLED_TOOLS), { allow: defaults, userRegistries: { length: 0 }, notices: { length: 0 } });
  const offlineFiles = {
    '.pip/pip.conf':
      '[install]\nno-index = yes\nindex-url = https://pip.example.com\nfind-links = https://wheels.example.com',
    '.m2/settings.xml':
      '<settings><mirrors><mirror><mirrorOf>*</mirrorOf><url>file:///m2</url></mirror></mirrors></settings>',
  };
  const offlineEnv = { npm_config_offline: 'true', CARGO_NET_OFFLINE: 'true', GOPROXY: 'off' };
  t.strictSame(resolveSettings({ ...INSTALLED_TOOLS, ...offlineFiles }, offlineEnv).allow, toDestinations('wheels'));
  t.strictSame(
    resolveSettings(INSTALLED_TOOLS, { PIP_NO_INDEX: 'false', PIP_INDEX_URL: 'https://pip.example.com/s' }).allow,
    defaults,
  );
  t.match(resolveSettings({ 'tools/bin/npm': '', 'tools/bin/cargo': '' }).notices, [/^npm has no/, /^cargo has no/]);
  t.has(resolveSettings({}), { allow: { length: 0 }, notices: { length: 0 }, settings: { files: { length: 0 } } });
});

t.test('a file that cannot be sanitized is replaced by one with which the tool fails', async (t) => {
  const hostFiles = {
    '.cargo/config.toml': 'token = "canary',
    '.npmrc': Buffer.from('_auth=canary', 'utf16le'),
    '.m2/settings.xml': '<settings><password>canary</settings>',
    '.config/pip/pip.conf': 'canary',
    '.yarnrc.yml': 'a: [canary',
    '.gradle/init.gradle': 'def p = "canary"\nrepositories { maven { credentials { password p } } }',
  };
  const { files, messages, allow } = resolveSettings({ ...INSTALLED_TOOLS, ...hostFiles });
  for (const path of Object.keys(hostFiles)) {
    t.match(files[path], 'Cordon cannot generate a credential-free copy');
    t.match(messages, `${path}": `);
  }
  t.throws(() => parseToml(files['.cargo/config.toml']));
  t.notMatch(JSON.stringify(files) + messages, 'canary');
  t.strictSame(allow, toDestinations('go', 'sum'));
});

t.test('a path that a setting reads is granted, or a notice names it', async (t) => {
  const { grants, messages, files, home } = resolveSettings({
    '.config/pip/pip.conf':
      '[install]\nfind-links = HOME/wheels HOME/\nconstraint = HOME/pins.txt file://HOME/private.txt\ntarget = HOME/site',
    '.cargo/config.toml': '[source.vendored]\ndirectory = "vendor"\n[build]\nrustc-wrapper = "sccache"',
    ...{
      'wheels/a': '',
      'vendor/a': '',
      'site/a': '',
      'pins.txt': 'a==1',
      'private.txt': '-i https://me:canary@example.com',
    },
  });
  t.strictSame(grants, ['pins.txt', 'vendor', 'wheels']);
  t.match(messages, /find-links.*home directory[^]*private.txt.*contains a credential[^]*target.*does not grant it/);
  t.match(parseToml(files['.cargo/config.toml']), {
    source: { vendored: { directory: `${home}/vendor` } },
    build: { 'rustc-wrapper': /^sccache$/ },
  });
});

t.test('settings that a job could have written add no host, no grant and no file', async (t) => {
  const files = { 'private/npmrc': 'a=canary', 'work/project/pip.conf': '[global]\nindex-url=https://job.example.com' };
  const env = {
    ...{
      npm_config_user_agent: 'npm',
      npm_config_registry: 'https://job.example.com',
      npm_config_cafile: 'HOME/private',
    },
    ...{ npm_config_userconfig: 'HOME/private/npmrc', PIP_CONFIG_FILE: 'HOME/work/project/pip.conf' },
    PIP_FIND_LINKS: 'HOME/work/project/link',
  };
  const prepareHome = (home) => symlinkSync(join(home, 'private'), join(home, 'work/project/link'));
  const result = resolveSettings(files, env, { prepareHome });
  t.strictSame([result.allow, result.grants, result.files], [[], [], {}]);
  t.equal(result.env.PIP_CONFIG_FILE, `${result.home}/work/project/pip.conf`);
  t.match(result.notices, [/job.example.com:443 is not allowed/]);
});

t.test('a settings file with a credential is hidden inside a toolchain grant', async (t) => {
  const programs = Object.fromEntries(['mvn', 'node', 'python3', 'gradle'].map((name) => [`tools/bin/${name}`, '']));
  const listHiddenFiles = (files) => {
    const { settings, home } = resolveSettings({ ...programs, ...files }, {}, { toolchain: 'tools' });
    return settings.hiddenFiles.map(({ path }) => path.replace(`${home}/`, ''));
  };
  for (const [path, text] of [
    ['tools/conf/settings.xml', '<settings><servers><server><password>canary</password></server></servers></settings>'],
    ['tools/etc/npmrc', '//npm.example.com/:_authToken=canary'],
    ['tools/etc/npmrc', '; //npm.example.com/:_authToken=canary'],
    ['tools/pip.conf', '[global]\nproxy = http://me:canary@proxy.example.com'],
    ['tools/init.d/a.gradle', 'repositories { maven { credentials { password "canary" } } }'],
  ])
    t.strictSame(listHiddenFiles({ [path]: text }), [path], text);
  const publicFiles = {
    'tools/conf/settings.xml': '<settings><!-- <password>example</password> --></settings>',
    'tools/etc/npmrc': 'fund=false',
  };
  t.strictSame(listHiddenFiles(publicFiles), []);
});

t.test("the user's settings apply from a file in the workspace, but add no host", async (t) => {
  const hostFiles = {
    'work/project/npmrc': 'ignore-scripts=true\nregistry=https://job.example.com\n_auth=canary',
    'work/project/cargo/config.toml': 'net.offline=true',
    'private/yarnrc': 'a canary',
  };
  const prepareHome = (home) => {
    symlinkSync('work/project/npmrc', join(home, '.npmrc'));
    symlinkSync('work/project/yarnrc', join(home, '.yarnrc'));
    symlinkSync('../../private/yarnrc', join(home, 'work/project/yarnrc'));
  };
  const { files, allow } = resolveSettings(hostFiles, { CARGO_HOME: 'HOME/work/project/cargo' }, { prepareHome });
  t.equal(files['.npmrc'], 'ignore-scripts=true\nregistry=https://job.example.com\n');
  t.match(files['.cargo/config.toml'], 'offline = true');
  t.match(
    files['.yarnrc'],
    /^\] Cordon cannot generate a credential-free copy .* the path resolves through a job-writable symlink.\n$/,
  );
  t.strictSame(allow, []);
});

t.test('a setting whose name only resembles a proxy or a credential is kept', async (t) => {
  const script = 'def home = System.getProperty("user.home")\n';
  const { files } = resolveSettings({
    '.gradle/gradle.properties': 'proxyRepoUrl=https://m2.example.com\nsystemProp.http.nonProxyHosts=a\nproxyUser=me',
    '.gradle/init.gradle': script,
  });
  t.strictSame(parseProperties(files['.gradle/gradle.properties']), { proxyRepoUrl: 'https://m2.example.com' });
  t.equal(files['.gradle/init.gradle'], script);
});

t.test("a credential that refers to one of the policy's secrets is kept", async (t) => {
  const files = { '.npmrc': '//a.example.com/:_authToken=${A_TOKEN}\n//b.example.com/:_authToken=${B_TOKEN}' };
  t.equal(
    resolveSettings(files, {}, { secrets: { A_TOKEN: {} } }).files['.npmrc'],
    '//a.example.com/:_authToken=${A_TOKEN}\n',
  );
});

t.test('a variable from which a secret is read does not reach a job as a setting', async (t) => {
  const env = { PIP_LICENCE: 'canary', PIP_TIMEOUT: '5' };
  t.strictSame(resolveSettings({}, env, { secrets: { LICENCE: { fromEnv: 'PIP_LICENCE' } } }).env, {
    PIP_TIMEOUT: '5',
  });
});

t.test("the user's registry may be on a private address, but never on a link-local or metadata address", async (t) => {
  const hosts = [
    'npm.example.com:8443',
    '10.0.0.5',
    '169.254.169.254',
    '[fe80::1]',
    '100.100.100.200',
    '0.0.0.0',
    '*.example.com',
  ];
  const npmrc = hosts.map((host, index) => `@s${index}:registry=https://${host}/`).join('\n');
  const { allow, userRegistries } = resolveSettings({ '.npmrc': npmrc });
  t.strictSame(allow, ['10.0.0.5:443', 'npm.example.com:8443']);
  const rules = new NetworkRules({
    allow: [...allow, 'npm.example.com', '*:8443'],
    deny: ['10.9.0.0/16'],
    userRegistries,
  });
  const isAllowed = (address, host = 'npm.example.com', port = 8443) =>
    rules.checkResolvedAddress({ host, port }, address).allowed;
  for (const address of ['10.1.2.3', 'fd12::1', '127.0.0.1']) t.ok(isAllowed(address), address);
  for (const address of ['169.254.169.254', '169.254.1.1', 'fd00:ec2::254', '100.100.100.200', '10.9.0.1'])
    t.notOk(isAllowed(address), address);
  t.notOk(isAllowed('10.1.2.3', 'npm.example.com', 443));
  t.notOk(isAllowed('10.1.2.3', 'other.example.com'));
  t.notOk(rules.checkTarget({ host: '10.1.2.3', port: 8443 }).allowed);
});
