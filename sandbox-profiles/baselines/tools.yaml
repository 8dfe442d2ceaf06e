# The package managers and other tools that `filesystem.toolchains` configures, one entry a tool.
# `variables` are the caller's environment variables that the daemon reads for the tool. A * matches any text.
#
# `caches` are the directories that are kept between jobs:
#   path, macosPath  Where the tool keeps the cache by default.
#   rootPath         Where root has it instead, if that exists.
#   relocations      Where the host's cache is instead, if the user has set the $VARIABLE or tool:setting. The first applies.
#   volumeName       The cache's name at the top of the workspace's file system, if the default path is on another.
#   pathVariable     Set if files record the cache's path. A job then has it at the host's path, which this variable gives.
#   pathSettings     The same, for a tool that gets the path from these generated settings files.
#   parentVariable   The same, for the parent directory. Without it, the tool would rebuild its dependencies in each job.
#   relocationVariable  Gives the tool another path if the default contains a toolchain, as ~/.npm does under npx.
#   imports          Globs of the entries of the host's cache that a job may read, with everything in them.
#   indexes          Names of the files, or their directories, that the tool rewrites. A newer one is imported again.
#   excludes         Globs of the exceptions, such as lock files.
#   metadata         Globs of the entries that may record a URL or a request header. One with a credential is not imported.

# `programs` are the tool's executables.
#
# `settings` give a job the tool's variables and settings files, without credentials:
#   variablePrefix  The part of a variable's name that precedes the setting's.
#   files           Each is generated at `path` from its `sources`, of which the first has precedence. `arrays` is how the
#                   tool merges lists, `baseDirectory` is where it resolves a relative input, and `variable` is set to
#                   `path`. Of a source's `paths`, the first that exists is read, `unless` a variable names another file.
#   hasCustomKeys   The user chooses the keys, so a random value is taken for a credential, also in a -D option.
#   ignored         Settings that describe the host or the caller's process.
#   storage         Settings that name a directory that the tool writes. They are dropped if it is the host's.
#   inputs          Settings that name a path that the tool reads. It is granted.
# A setting's name is its tables and key in lowercase words: target-dir in [build] is build-target-dir. A table in
# a list is named item. In a name, * matches any text and \* an asterisk.
# A source may start with ${VARIABLE:-default}, ${setting}, <parents> (each ancestor of the workspace), <bin:NAME> (the
# first PATH directory with that program), <bins:NAME> (each one), or <real:NAME> (the directory that it links to).
#
# `registries` are the hosts that `network.registries` allows:
#   indexes, downloads  Settings whose URLs are allowed. One of `offline` disables the indexes and the defaults.
#   defaults            Patterns that capture the default hosts from the first matching file of the installed tool.
#   replacedBy          Settings, or setting=value, with which the tool does not use its defaults.
#   inherits            The tool whose settings also count for `offline` and `replacedBy`.
#   hasWrapper          A project's script may run the tool although it is not on PATH.

# Read for every tool.
variables: [XDG_CONFIG_HOME, XDG_CONFIG_DIRS, XDG_CACHE_HOME, XDG_DATA_HOME, XDG_STATE_HOME]

tools:
  - name: git
    variables: [GIT_CONFIG_GLOBAL, GIT_CONFIG_SYSTEM, GIT_CONFIG_NOSYSTEM, GIT_CONFIG_COUNT, GIT_CONFIG_KEY_*, GIT_CONFIG_VALUE_*,
      GIT_AUTHOR_*, GIT_COMMITTER_*, EMAIL, GIT_DEFAULT_*, GIT_NOTES_*, GIT_ATTR_*, GIT_LFS_SKIP_*, GIT_TEMPLATE_DIR,
      GNUPGHOME, SSH_AUTH_SOCK]

  - name: npm
    programs: [npm, npx]
    settings:
      variablePrefix: npm_config_
      files:
        - path: ~/.npmrc
          format: ini
          sources:
            - ${userconfig:-~/.npmrc}
            - paths: ["${globalconfig}", "${prefix}/etc/npmrc", <real:node>/../etc/npmrc, <bin:npm>/../etc/npmrc, /etc/npmrc]
      # npx and `npm run` export most of these.
      ignored: [userconfig, globalconfig, call, package, "yes", argv, user-agent, local-prefix, global-prefix, npm-version,
        node-gyp, init-module, cert, "*certfile", npmrc-auth-file, workspace, workspaces]
      storage: &node-storage [cache, tmp, logs-dir, devdir, store-dir, cache-dir, state-dir, global-dir,
        global-bin-dir, virtual-store-dir, global-virtual-store-dir]
      inputs: &node-inputs ["*cafile", nodedir, script-shell, global-pnpmfile]
    registries:
      indexes: [registry, "@*-registry"]
      downloads: [disturl, "*-mirror", "*-binary-host", "*-binary-site", node-mirror-*]
      offline: [offline]
      replacedBy: [registry]
      defaults:
        - &npm-default
          files:
            - <bins:npm>/../lib/node_modules/npm/node_modules/@npmcli/config/lib/definitions/definitions.js
            - <real:npm>/../node_modules/@npmcli/config/lib/definitions/definitions.js
            - <bins:npm>/../share/nodejs/@npmcli/config/lib/definitions/definitions.js
            - <real:corepack>/lib/corepack.cjs
          pattern: (?:\('registry', \{\s*default:\s'|DEFAULT_NPM_REGISTRY_URL = `)([^'`]+)
    variables: [npm_config_*, NPM_CONFIG_*]
    caches:
      - name: npm
        path: ~/.npm
        relocations: [npm:cache]
        relocationVariable: npm_config_cache
        imports: [_cacache/index-*, _cacache/content-*, _prebuilds]
        metadata: [_cacache/index-*]
        indexes: [index-v*]
      - name: node-gyp
        path: ~/.cache/node-gyp
        macosPath: ~/Library/Caches/node-gyp
        relocations: [npm:devdir, $XDG_CACHE_HOME/node-gyp]
        imports: ["*/include", "*/installVersion"]

  - name: pnpm
    programs: [pnpm, pnpx]
    settings:
      variablePrefix: pnpm_config_
      files:
        - path: ~/.config/pnpm/config.yaml
          macosPath: ~/Library/Preferences/pnpm/config.yaml
          format: yaml
          sources:
            - paths: ["${PNPM_CONFIG_HOME}/config.yaml", "${XDG_CONFIG_HOME:-~/.config}/pnpm/config.yaml",
                ~/Library/Preferences/pnpm/config.yaml]
        - path: ~/.config/pnpm/auth.ini
          macosPath: ~/Library/Preferences/pnpm/auth.ini
          format: ini
          sources:
            - paths: ["${PNPM_CONFIG_HOME}/auth.ini", "${XDG_CONFIG_HOME:-~/.config}/pnpm/auth.ini",
                ~/Library/Preferences/pnpm/auth.ini]
        # Before pnpm 11.
        - path: ~/.config/pnpm/rc
          macosPath: ~/Library/Preferences/pnpm/rc
          format: ini
          sources:
            - paths: ["${XDG_CONFIG_HOME:-~/.config}/pnpm/rc", ~/Library/Preferences/pnpm/rc]
      ignored: [home, pnpm-home, userconfig, globalconfig, user-agent, node-gyp, cert, "*certfile"]
      storage: *node-storage
      inputs: *node-inputs
    registries:
      indexes: [registry, "@*-registry", registries-*, named-registries-*]
      downloads: [node-mirror-*, node-download-mirrors-*]
      offline: [offline]
      inherits: npm
      replacedBy: [registry, registries-default]
      defaults: [*npm-default]
    variables: [PNPM_HOME, pnpm_config_*, PNPM_CONFIG_*]
    caches:
      # node_modules/.modules.yaml records the store's path, and pnpm refuses to use another.
      - name: pnpm
        path: ~/.local/share/pnpm/store
        macosPath: ~/Library/pnpm/store
        relocations: [pnpm:store-dir, npm:store-dir, $PNPM_HOME/store, $XDG_DATA_HOME/pnpm/store]
        volumeName: .pnpm-store
        pathSettings:
          - { file: ~/.config/pnpm/config.yaml, format: yaml, key: storeDir }
          - { file: ~/.config/pnpm/rc, format: ini, key: store-dir }
        imports: ["v*/{files,index,index.db,links}"]
        indexes: [index.db]
      - name: pnpm-metadata
        path: ~/.cache/pnpm
        macosPath: ~/Library/Caches/pnpm
        relocations: [pnpm:cache-dir, $XDG_CACHE_HOME/pnpm]
        imports: [metadata*, v*/metadata*]
        indexes: [metadata*]

  - name: yarn
    programs: [yarn, yarnpkg]
    settings:
      variablePrefix: YARN_
      files:
        # Yarn 1, which also reads ~/.npmrc.
        - path: ~/.yarnrc
          format: yarnrc
          sources: [<parents>/.yarnrc, ~/.yarnrc, ~/.yarn/config, "${XDG_CONFIG_HOME:-~/.config}/yarn/config",
            /usr/local/share/.yarnrc, <real:node>/../etc/yarnrc, /etc/yarnrc, /etc/yarn/config]
        - path: ~/.yarnrc.yml
          format: yaml
          baseDirectory: .
          sources: [<parents>/.yarnrc.yml, ~/.yarnrc.yml]
      ignored: [last-update-check, wrap-output, "*https-cert-file-path", cert, inject-environment-files]
      storage: ["*cache-folder", "*global-folder", "*link-folder", "*temp-folder", prefix, global-prefix]
      inputs: [cafile, "*ca-file-path", yarn-path, plugins, plugins-item-path, yarn-offline-mirror]
    registries:
      indexes: [registry, "@*-registry", "*npm-registry-server"]
      offline: [offline, install-offline, enable-offline-mode, enable-network=false, enable-network=0]
      inherits: npm
      replacedBy: [registry, npm-registry-server]
      defaults:
        - files: [<real:yarn>/../lib/cli.js, <real:yarn>/yarn.js, <real:corepack>/lib/corepack.cjs]
          pattern: (?:\.YARN_REGISTRY = '|npmRegistryServer:\{[^}]*default:"|url:\s"(?=[^"]*/yarn[-.]))([^'"]+)
    variables: [YARN_*]
    caches:
      - name: yarn
        path: ~/.cache/yarn
        macosPath: ~/Library/Caches/Yarn
        rootPath: /usr/local/share/.cache/yarn
        relocations: [yarn:cache-folder, $XDG_CACHE_HOME/yarn]
        # Root's default is read-only in a job.
        pathSettings: [{ file: ~/.yarnrc, format: yarnrc, key: cache-folder }]
        imports: [v*/npm-*]
        metadata: ["**/.yarn-metadata.json"]
      # .pnp.cjs records the paths of the archives.
      - name: yarn-berry
        path: ~/.yarn/berry
        relocations: [yarn:global-folder, $XDG_DATA_HOME/yarn/berry]
        pathVariable: YARN_GLOBAL_FOLDER
        imports: [cache/*.zip, metadata]
        indexes: [metadata]

  - name: corepack
    programs: [corepack]
    settings:
      variablePrefix: COREPACK_
      ignored: [root]
      storage: [home]
    registries:
      indexes: [npm-registry]
      offline: [enable-network=0]
    variables: [COREPACK_*]
    caches:
      - name: corepack
        path: ~/.cache/node/corepack
        relocations: [$COREPACK_HOME, $XDG_CACHE_HOME/node/corepack]
        imports: [v*, lastKnownGood.json]
        indexes: [lastKnownGood.json]

  - name: bun
    variables: [BUN_INSTALL, BUN_INSTALL_CACHE_DIR]
    caches:
      - name: bun
        path: ~/.bun/install/cache
        relocations: [$BUN_INSTALL_CACHE_DIR, $BUN_INSTALL/install/cache]
        imports: ["[!.]*"]
        indexes: ["*.npm"]

  - name: pip
    programs: [pip, pip3, python3]
    settings:
      variablePrefix: PIP_
      files:
        - path: ~/.config/pip/pip.conf
          format: python-ini
          sources:
            - ${PIP_CONFIG_FILE}
            # The file of a virtual environment or a conda environment.
            - paths: [<bin:python3>/../pip.conf, "${VIRTUAL_ENV}/pip.conf"]
            - paths: [~/Library/Application Support/pip/pip.conf, "${XDG_CONFIG_HOME:-~/.config}/pip/pip.conf"]
              unless: PIP_CONFIG_FILE
            - paths: [~/.pip/pip.conf]
              unless: PIP_CONFIG_FILE
            - paths: [/etc/pip.conf, /Library/Application Support/pip/pip.conf]
            - ${XDG_CONFIG_DIRS:-/etc/xdg}/pip/pip.conf
      ignored: [config-file, client-cert, virtual-env, conda-prefix, pyenv-root]
      storage: [cache-dir, log, log-file, local-log, wheel-dir, src]
      inputs: [find-links, constraint, build-constraint, requirement, cert, index-url, extra-index-url]
    registries:
      indexes: [index-url, extra-index-url]
      downloads: [find-links, constraint, build-constraint, requirement]
      offline: [no-index]
      replacedBy: [index-url]
      defaults:
        - &python-default
          files:
            - <bins:python3>/../lib/python3*/site-packages/pip/_internal/models/index.py
            - <bins:python3>/../lib/python3/dist-packages/pip/_internal/models/index.py
            - <bins:python3>/../lib/python3*/dist-packages/pip/_internal/models/index.py
            - ~/.local/lib/python3*/site-packages/pip/_internal/models/index.py
            - ${PYENV_ROOT:-~/.pyenv}/versions/*/lib/python3*/site-packages/pip/_internal/models/index.py
            - ${XDG_DATA_HOME:-~/.local/share}/uv/python/*/lib/python3*/site-packages/pip/_internal/models/index.py
          pattern: ^PyPI = PackageIndex\(\s*["'](.+?)["'],\s*file_storage_domain=["'](.+?)["']
    variables: [PIP_*, VIRTUAL_ENV, CONDA_PREFIX, PYENV_ROOT]
    caches:
      - name: pip
        path: ~/.cache/pip
        macosPath: ~/Library/Caches/pip
        relocations: [pip:cache-dir, $XDG_CACHE_HOME/pip]
        imports: [http, http-v2, wheels]
        metadata: ["http/**", "http-v2/*/*/*/*/*/!(*.body)", "wheels/**/origin.json"]

  - name: uv
    programs: [uv, uvx]
    settings:
      variablePrefix: UV_
      files:
        # It replaces every other file, the project's too.
        - path: /run/cordon/uv.toml
          variable: UV_CONFIG_FILE
          format: toml
          baseDirectory: .
          sources: ["${UV_CONFIG_FILE}"]
        - path: ~/.config/uv/uv.toml
          format: toml
          arrays: prepend
          baseDirectory: .
          sources:
            - paths: ["${XDG_CONFIG_HOME:-~/.config}/uv/uv.toml"]
              unless: UV_CONFIG_FILE
            - paths: ["${XDG_CONFIG_DIRS:-/etc/xdg}/uv/uv.toml", /etc/uv/uv.toml]
              unless: UV_CONFIG_FILE
      ignored: [config-file, env-file, internal-*, run-recursion-depth]
      storage: [cache-dir, tool-dir, tool-bin-dir, python-bin-dir, python-cache-dir, install-dir, unmanaged-install]
      inputs: ["*find-links", "*index-url", "*index-item-url", index, default-index, constraint, build-constraint,
        override, exclude, python-install-dir]
    registries:
      indexes: ["*index-url", "*index-item-url", index, default-index]
      downloads: ["*find-links", "*-install-mirror"]
      offline: [offline, no-index]
      replacedBy: [index-url, default-index, index-item-default]
      defaults: [*python-default]
    variables: [UV_*]
    caches:
      - name: uv
        path: ~/.cache/uv
        relocations: [uv:cache-dir, $XDG_CACHE_HOME/uv]
        imports: ["{archive,simple,flat-index,wheels,sdists}-v*"]
        indexes: [simple-v*, flat-index-v*]
        metadata: ["{simple,flat-index,wheels,sdists}-v*/**/*.{http,msgpack,rkyv,rev}"]

  - name: cargo
    programs: [cargo]
    settings:
      variablePrefix: CARGO_
      files:
        - path: ~/.cargo/config.toml
          format: toml
          arrays: append
          baseDirectory: ..
          sources:
            - paths: [<parents>/.cargo/config.toml, <parents>/.cargo/config]
            - paths: ["${CARGO_HOME:-~/.cargo}/config", "${CARGO_HOME:-~/.cargo}/config.toml"]
      # cargo exports most of these to the programs that it runs.
      ignored: [home, pkg-*, manifest-*, makeflags, cfg-*, feature-*, crate-name, bin-*, primary-package, target-tmpdir]
      storage: [target-dir, build-target-dir, build-build-dir, install-root]
      inputs: [source-*-directory, source-*-local-registry, paths, patch-*-path, http-cainfo, build-rustc-wrapper,
        build-rustc-workspace-wrapper, target-*-linker]
    registries:
      indexes: [registries-*-index, source-*-registry]
      offline: [net-offline]
      replacedBy: [source-crates-io-replace-with]
    variables: [CARGO_*, RUSTFLAGS, RUSTDOCFLAGS]
    caches:
      - name: cargo-registry
        path: ~/.cargo/registry
        relocations: [$CARGO_HOME/registry]
        parentVariable: CARGO_HOME
        imports: [index, cache]
        excludes: ["**/*.lock", "**/FETCH_HEAD"]
        metadata: [index/*/config.json]
        indexes: [index]
      - name: cargo-git
        path: ~/.cargo/git
        relocations: [$CARGO_HOME/git]
        imports: [db]
        excludes: ["**/*.lock", db/*/FETCH_HEAD]
        metadata: [db/*/config]
        indexes: [refs, packed-refs]

  - name: go
    programs: [go]
    settings:
      files:
        - path: ~/.config/go/env
          macosPath: ~/Library/Application Support/go/env
          format: go-env
          sources:
            - ${GOENV}
            - paths: ["${XDG_CONFIG_HOME:-~/.config}/go/env", ~/Library/Application Support/go/env]
              unless: GOENV
      ignored: [goenv, goauth]
      storage: [gopath, gobin, gocache, gomodcache, gotmpdir]
      inputs: [goproxy]
    registries:
      indexes: [goproxy, gosumdb]
      offline: [goproxy=off]
      replacedBy: [goproxy]
      defaults:
        - files: [<real:go>/../go.env]
          pattern: ^GOPROXY=([^,|\s]+)[^]*^GOSUMDB=(\S+)
    # From `go help environment`. GO* would also match the variables of Google's SDKs.
    variables: [GO111MODULE, GO386, GOAMD64, GOARCH, GOARM, GOARM64, GOBIN, GOCACHE, GODEBUG, GOENV, GOEXPERIMENT, GOFIPS140,
      GOFLAGS, GOINSECURE, GOMIPS, GOMIPS64, GOMODCACHE, GONOPROXY, GONOSUMDB, GOOS, GOPATH, GOPPC64, GOPRIVATE, GOPROXY,
      GORISCV64, GOSUMDB, GOTOOLCHAIN, GOVCS, GOWASM, GOWORK, CGO_*]
    caches:
      - name: go-modules
        path: ~/go/pkg/mod
        relocations: [go:gomodcache, go:gopath/pkg/mod]
        pathVariable: GOMODCACHE
        imports: [cache/download]
        excludes: ["**/*.{lock,partial,tmp}"]
        metadata: ["**/*.info"]
        indexes: [list]
      # The host's build cache is not imported: it has the output of the user's other projects.
      - name: go-build
        path: ~/.cache/go-build
        macosPath: ~/Library/Caches/go-build

  - name: maven
    programs: [mvn, mvnw]
    settings:
      variablePrefix: MAVEN_
      hasCustomKeys: true
      files:
        - path: ~/.m2/settings.xml
          format: xml
          sources: [~/.m2/settings.xml]
        - path: ~/.m2/global-settings.xml
          format: xml
          sources:
            - paths: [<real:mvn>/../conf/settings.xml, "${MAVEN_HOME}/conf/settings.xml"]
        - path: ~/.m2/toolchains.xml
          format: xml
          sources: [~/.m2/toolchains.xml]
        - path: ~/.m2/global-toolchains.xml
          format: xml
          sources:
            - paths: [<real:mvn>/../conf/toolchains.xml, "${MAVEN_HOME}/conf/toolchains.xml"]
      ignored: [home, settings-servers*, settings-proxies*]
      storage: [settings-local-repository, maven-repo-local]
      inputs: ["*-repository-*url", "*-mirror-*url", "*-jdk-home"]
    registries:
      indexes: ["*-repository-*url", "*-mirror-*url"]
      offline: [settings-offline]
      replacedBy: ["*-mirror-of=central*", "*-mirror-of=*,central*", '*-mirror-of=\**', '*-mirror-of=external:\**']
      hasWrapper: true
      defaults:
        - files: [<real:mvn>/../lib/maven-model-builder*.jar, ~/.m2/wrapper/dists/*/*/lib/maven-model-builder*.jar,
            ~/.m2/wrapper/dists/*/*/*/lib/maven-model-builder*.jar]
          zipEntry: org/apache/maven/model/pom-4.0.0.xml
          pattern: <url>(https://[^<]+)
    variables: [MAVEN_HOME, MAVEN_ARGS, MAVEN_OPTS]
    caches:
      - name: maven
        path: ~/.m2/repository
        relocations: [maven:maven-repo-local, maven:settings-local-repository]
        imports: ["*"]
        excludes: [.locks, "**/*.{lastUpdated,lock,part,tmp}"]
        metadata: ["**/resolver-status.properties"]
        indexes: [maven-metadata*, _remote.repositories, resolver-status.properties]
      - name: maven-wrapper
        path: ~/.m2/wrapper
        imports: [dists]

  - name: gradle
    programs: [gradle, gradlew]
    settings:
      variablePrefix: ORG_GRADLE_PROJECT_
      hasCustomKeys: true
      files:
        - path: ~/.gradle/gradle.properties
          format: properties
          sources: ["${GRADLE_USER_HOME:-~/.gradle}/gradle.properties"]
        - path: ~/.gradle
          format: gradle-script
          sources: ["${GRADLE_USER_HOME:-~/.gradle}/init.gradle", "${GRADLE_USER_HOME:-~/.gradle}/init.gradle.kts"]
        - path: ~/.gradle/init.d
          format: gradle-script
          sources: ["${GRADLE_USER_HOME:-~/.gradle}/init.d/*.gradle{,.kts}", "<real:gradle>/../init.d/*.gradle{,.kts}"]
      ignored: ["*gradle-user-home"]
      storage: [org-gradle-projectcachedir, "*maven-repo-local"]
      inputs: [org-gradle-java-home, org-gradle-java-installations-paths, script-url]
    registries:
      indexes: [script-url, "*repo*-url", "*mirror*"]
      hasWrapper: true
      defaults:
        - files: [<real:gradle>/../lib/gradle-core-api-*.jar,
            "${GRADLE_USER_HOME:-~/.gradle}/wrapper/dists/*/*/gradle-*/lib/gradle-core-api-*.jar"]
          zipEntry: org/gradle/api/artifacts/ArtifactRepositoryContainer.class
          pattern: (https://[\w.-]+)/maven2
        - files: [<real:gradle>/../lib/plugins/gradle-dependency-management-*.jar,
            "${GRADLE_USER_HOME:-~/.gradle}/wrapper/dists/*/*/gradle-*/lib/plugins/gradle-dependency-management-*.jar"]
          zipEntry: org/gradle/api/internal/artifacts/BaseRepositoryFactory.class
          pattern: (https://[\w.-]+)/m2
    variables: [GRADLE_USER_HOME, GRADLE_OPTS, ORG_GRADLE_PROJECT_*]
    caches:
      - name: gradle
        path: ~/.gradle/caches
        relocations: [$GRADLE_USER_HOME/caches]
        imports: [modules-*]
        excludes: ["**/*.lock", "*/gc.properties"]
        metadata: ["*/metadata-*/resource-at-url.bin"]
        indexes: [metadata-*]
      - name: gradle-wrapper
        path: ~/.gradle/wrapper
        relocations: [$GRADLE_USER_HOME/wrapper]
        imports: [dists]
        excludes: ["dists/*/*/*.{lck,part}"]

  - name: playwright
    variables: [PLAYWRIGHT_BROWSERS_PATH]
    caches:
      - name: playwright
        path: ~/.cache/ms-playwright
        macosPath: ~/Library/Caches/ms-playwright
        relocations: [$PLAYWRIGHT_BROWSERS_PATH, $XDG_CACHE_HOME/ms-playwright]
        # The other directories there are browser profiles.
        imports: ["{chromium,firefox,webkit,ffmpeg}*-+([0-9])"]

  - name: puppeteer
    variables: [PUPPETEER_CACHE_DIR]
    caches:
      - name: puppeteer
        path: ~/.cache/puppeteer
        relocations: [$PUPPETEER_CACHE_DIR]
        imports: [chrome, chrome-headless-shell, chromedriver, chromium, firefox]

  - name: cypress
    variables: [CYPRESS_CACHE_FOLDER]
    caches:
      - name: cypress
        path: ~/.cache/Cypress
        macosPath: ~/Library/Caches/Cypress
        relocations: [$CYPRESS_CACHE_FOLDER, $XDG_CACHE_HOME/Cypress]
        imports: ["[0-9]*.*.*"]

  - name: pre-commit
    variables: [PRE_COMMIT_HOME]
    caches:
      - name: pre-commit
        path: ~/.cache/pre-commit
        relocations: [$PRE_COMMIT_HOME, $XDG_CACHE_HOME/pre-commit]
        pathVariable: PRE_COMMIT_HOME
        imports: [db.db, repo*]
        indexes: [db.db]
        metadata: [db.db, "repo*/.git/{config,FETCH_HEAD}"]
