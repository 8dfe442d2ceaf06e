name: Linux

on:
  push:
    branches: [main]
  pull_request:
  # New advisories can appear without a commit.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 26
      - name: Allow unprivileged user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Make /usr world-readable, or firejail and landlock refuse root's jobs
        run: sudo find /usr ! -type l ! -perm /o+rx -exec chmod o+rX {} +
      - name: Lint, types and tests, as root and as an ordinary user
        run: sudo env "PATH=$PATH" CI=true .ci/run

  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 26
      - name: Audit production dependencies
        run: npm audit --omit=dev
