name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch: # for the weekly job's branch

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    name: ${{ matrix.part }}
    strategy:
      fail-fast: false
      matrix:
        part: [lint, tests, x86, ascend]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0 # some tests run the released commits
          persist-credentials: false
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run "$PART"
        env:
          PART: ${{ matrix.part }}
