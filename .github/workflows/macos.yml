name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  conformance:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 26
      - run: scripts/setup
      - name: Probe the backend and each runtime
        run: scripts/cordon doctor
      - name: Run the conformance and Seatbelt tests
        run: scripts/test-on-mac
      - name: Print Seatbelt's denial log
        if: failure()
        run: /usr/bin/log show --last 20m --style compact --predicate 'sender == "Sandbox"' | tail -n 1000
