# The fields of an entry are described in docs/compatibility.md.
defaults:
  - &node
    dependencyPaths: [node_modules, .pnp.*, .yarn/unplugged, .yarn/install-state.gz]
    resultPattern: '^ *(?:not )?ok \d+'
  - &npm { <<: *node, tool: npm, install: npm install, test: npm test }
  - &pnpm { <<: *node, tool: pnpm, install: pnpm install, test: pnpm test }
  - &yarn { <<: *node, tool: yarn, install: yarn install, test: yarn test }
  - &python
    dependencyPaths: [.venv]
    build: .venv/bin/python -m build --no-isolation
    test: .venv/bin/pytest -v
    resultPattern: '^\S+::.* (?:PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)'
    dependencies: [pytest=7, python-build, wheel=0.45]
  - &pip
    <<: *python
    tool: pip
    install: python3 -m venv .venv && .venv/bin/pip install -e . pytest build wheel
  - &cargo
    tool: cargo
    description: Rust, cargo
    install: cargo fetch
    build: cargo build
    test: cargo test
    resultPattern: '^test .* \.\.\. \w+'
  - &go
    tool: go
    description: Go
    install: go mod download all
    build: go build ./...
    test: go test -v ./...
    resultPattern: '--- \w+: \S+'

projects:
  pino-abstract-transport:
    <<: *npm
    description: npm, husky, tap
    source: { npm: pino-abstract-transport@2.0.0 }
    ignore: [.nyc_output]
    volatile: [.nyc_output, node_modules/.cache]
    explained:
      - { pattern: '^tree - \.husky/_/', reason: "husky's hooks are held in the quarantine" }
  unix-dgram:
    <<: *npm
    description: npm, node-gyp
    source: { npm: unix-dgram@2.0.7 }
    build: npm rebuild
    test: for file in test/test-*.js; do node $file && echo ok 1 $file || exit; done
    resultPattern: '^ok .*'
  sveltekit-starter:
    <<: *npm
    description: npm, Vite, Playwright
    source: { generator: sv@0.17.1 create app --template demo --types ts --add playwright --no-install }
    # Selects Debian's Chromium, because `playwright install` cannot download a browser.
    prepare: |
      sed -i "/testMatch/i use: { launchOptions: { executablePath: '/usr/bin/chromium' } }," playwright.config.ts
    volatile: [.svelte-kit/output/client/_app/immutable, node_modules/.vite]
    build: npm run build
    test: npx playwright test --reporter=list
    resultPattern: '[✓✘] +\d+ \S+'
    measureWarmInstall: true
  vue-starter:
    <<: *pnpm
    description: pnpm, Vite, Vitest
    source: { generator: create-vue@3.24.0 app --ts --router --pinia --vitest }
    build: pnpm build
    test: pnpm test:unit --run --reporter=tap
    measureWarmInstall: true
  find-my-way:
    <<: *pnpm
    description: pnpm, node:test
    source: { npm: find-my-way@9.11.0 }
    # pnpm fails until each dependency's install script is allowed or refused.
    prepare: "echo 'allowBuilds: { pre-commit: false }' >pnpm-workspace.yaml"
    test: pnpm exec borp --reporter tap
  express:
    <<: *yarn
    description: Yarn 1, Mocha
    source: { debian: node-express, skipPatches: true }
    prepare: &upgradeMocha npm pkg set devDependencies.mocha=^11 # Older releases do not start on Node 26.
    # The excluded tests expect the JSON errors of older Node releases.
    test: yarn test-tap --timeout 30s --invert --grep 'with strict option'
    measureWarmInstall: true
  ws:
    <<: *yarn
    tool: berry
    description: Yarn 4 with Plug'n'Play, Mocha
    source: { debian: node-ws }
    prepare: *upgradeMocha
    ignore: [.yarn/install-state.gz]
    # The excluded tests depend on the stream internals of older Node releases.
    test: >-
      yarn mocha --reporter tap --exit --timeout 30s test/*.test.js
      --invert --grep 'backpressure|resumes the socket|handlers on precreated server|consumes all received data'
    measureWarmInstall: true

  markupsafe:
    <<: *pip
    description: pip, a C extension
    source: { debian: markupsafe }
  click:
    <<: *pip
    description: pip
    source: { debian: python-click }
    test: .venv/bin/pytest -v --deselect tests/test_arguments.py::test_bytes_args # That test needs an older pytest.
  python-dotenv:
    <<: *python
    tool: uv
    description: uv
    source: { debian: python-dotenv }
    dependencies: [pytest=7, wheel=0.45, click=8.1, sh=1]
    install: uv venv && uv pip install -e '.[cli]' pytest sh setuptools wheel
    build: uv build --no-build-isolation
    # The excluded tests need IPython, an unprivileged user or an older pytest.
    test: >-
      uv run --no-project pytest -v --ignore tests/test_ipython.py
      -k 'not (permission_error or run_without_cmd or run_with_invalid_cmd)'
    measureWarmInstall: true
  ptyprocess:
    <<: *python
    tool: uv
    description: uv, terminals
    source: { debian: ptyprocess }
    dependencies: [pytest=7, flit-core=3]
    install: uv venv && uv pip install -e . pytest flit-core
    build: uv build --no-build-isolation
    test: uv run --no-project pytest -v

  figlet:
    description: C, make
    source: { debian: figlet }
    build: make
    test: make check
    resultPattern: '^Run test .*'
    ignore: [/figlet, /chkfont, '*.log']
  libyaml:
    description: C, Autotools
    source: { debian: libyaml }
    build: ./bootstrap && ./configure && make
    test: make check
    resultPattern: '^(?:PASS|FAIL|SKIP|ERROR): .*'
  cjson:
    description: C, CMake
    source: { debian: cjson }
    build: cmake -B build && cmake --build build
    test: ctest --test-dir build
    resultPattern: 'Test +#\d+: \S+ \.* *\**\w+'
  attr:
    description: C, Autotools, extended attributes
    source: { debian: attr }
    ignore: [.libs, .deps, '*.log', '*.trs', '*~', autom4te.cache, config.status]
    build: ./configure && make
    test: make check
    resultPattern: '^(?:PASS|FAIL|SKIP|ERROR): .*'
    explained:
      - { pattern: 'test/root/getfattr\.test', reason: "one test needs root's capabilities, and skips itself" }

  tempfile:
    <<: *cargo
    source: { debian: rust-tempfile }
    dependencies:
      [librust-tempfile-dev, librust-doc-comment-dev]
  walkdir:
    <<: *cargo
    source: { debian: rust-walkdir }
    dependencies: [librust-walkdir-dev, librust-doc-comment-dev]
    explained:
      # cargo then skips the documentation tests.
      - mode: landlock
        pattern: '^test . exit status|same_file_system|^results - test src/'
        reason: "a test fails: it lists /sys, which is not granted"

  cobra:
    <<: *go
    source: { debian: golang-github-spf13-cobra }
    dependencies: [golang-github-spf13-cobra-dev]
    test: go test -v -skip TestFailGen ./... # That test needs an unprivileged user.
  logrus:
    <<: *go
    source: { debian: golang-logrus }
    dependencies: [golang-github-sirupsen-logrus-dev, golang-github-stretchr-testify-dev]

  json-simple:
    tool: maven
    description: Java, Maven
    source: { debian: json-simple }
    dependencies:
      [junit4, junit5, libsurefire-java, libmaven-compiler-plugin-java, libmaven-resources-plugin-java, libmaven-jar-plugin-java]
    # Selects Debian's versions of the plugins and of JUnit, and removes the plugins that publish a release.
    prepare: |
      plugin() { printf '<plugin><artifactId>maven-%s-plugin</artifactId><version>%s</version></plugin>' $1 $2; }
      sed -i -e 's/>4.12</>4.x</; s/>2.3.2</>3.10.1</; s/>3.0.2</>3.3.0</' \
        -e "84,137c $(plugin resources 3.3.0)$(plugin surefire 2.22.3)" pom.xml
    # Maven downloads a plugin's dependencies only when the plugin runs.
    install: mvn -B package
    build: rm -r target && mvn -B package -DskipTests
    test: mvn -B test
    resultPattern: 'Tests run: \d+, Failures: \d+, Errors: \d+, Skipped: \d+'
