name: New vLLM release

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: weekly
  cancel-in-progress: false

defaults:
  run:
    shell: bash

jobs:
  # All jobs but the last two run upstream's code, so they get no right to write.
  find:
    name: Find and list it
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    outputs:
      vllm: ${{ steps.find.outputs.vllm }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: none
      - id: find
        run: |
          vllm=$(vllm-forge newer --json | jq --raw-output '.vllm // ""')
          echo "vllm=$vllm" >>"$GITHUB_OUTPUT"
      - if: steps.find.outputs.vllm != ''
        env:
          VLLM_FORGE_VLLM: ${{ steps.find.outputs.vllm }}
        run: |
          vllm-forge lock --json >"$RUNNER_TEMP/lock.json"
          jq --raw-output '"Fingerprints that differ from \(.seen):", "",
            (.changed | to_entries[] | "- `\(.key)`: `\(.value | join("`, `"))`")' \
            "$RUNNER_TEMP/lock.json" | tee -a "$GITHUB_STEP_SUMMARY" >build_matrix/changed.md
      - if: steps.find.outputs.vllm != ''
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: build-matrix
          path: |
            build_matrix/changed.md
            build_matrix/releases/${{ steps.find.outputs.vllm }}.toml
            build_matrix/locks/runtime-${{ steps.find.outputs.vllm }}-*.txt

  plugin:
    name: Find, list and plan an Ascend plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
      plugin: ${{ steps.find.outputs.plugin }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: none
      - id: find
        run: |
          plugin=$(vllm-forge newer --json | jq --raw-output '.plugins["vllm-ascend"] // ""')
          echo "plugin=$plugin" >>"$GITHUB_OUTPUT"
      - if: steps.find.outputs.plugin != ''
        env:
          VLLM_FORGE_PLUGIN: ${{ steps.find.outputs.plugin }}
        run: vllm-forge lock --out "$RUNNER_TEMP/listed"
      # The new release if there is one, and otherwise the default.
      - env:
          VLLM_FORGE_PLUGIN: ${{ steps.find.outputs.plugin }}
        run: |
          for chip in 910b a3 950 310p; do
            vllm-forge containerfile --target "ascend-$chip"
          done
      - run: |
          for arch in aarch64 x86_64; do
            vllm-forge plan --target ascend-910b --kernels prebuilt --arch "$arch"
          done
      - if: steps.find.outputs.plugin != ''
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: ascend-matrix
          path: ${{ runner.temp }}/listed/build_matrix

  backtest:
    name: Back-test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: none
      - run: vllm-forge backtest

  main:
    name: Build upstream's main branch
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          vllm: main
          isa: avx2

  # The new release if there is one, and otherwise the default.
  build:
    name: Build for ${{ matrix.target }}
    needs: find
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: cpu-x86, isa: all, onednn: prebuilt, runner: ubuntu-24.04 }
          - { target: cpu-aarch64, isa: armv82-bf16-i8mm, onednn: source, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - if: needs.find.outputs.vllm != ''
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: build-matrix
          path: build_matrix
      - uses: ./
        with:
          target: ${{ matrix.target }}
          isa: ${{ matrix.isa }}
          onednn: ${{ matrix.onednn }}
          vllm: ${{ needs.find.outputs.vllm }}

  propose:
    name: Propose its data file
    needs: [find, backtest, build]
    if: needs.find.outputs.vllm != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write # to push a branch
      pull-requests: write # to propose it
      actions: write # to start CI, which a push with this token does not
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: build-matrix
          path: build_matrix
      - env:
          GH_TOKEN: ${{ github.token }}
          VLLM: ${{ needs.find.outputs.vllm }}
        run: |
          gh auth setup-git
          if git ls-remote --exit-code origin "refs/heads/list-$VLLM"; then exit 0; fi
          git switch --create "list-$VLLM"
          git add build_matrix/releases build_matrix/locks
          git -c user.name=vllm-forge -c user.email= commit --message "List vLLM $VLLM"
          git push origin "list-$VLLM"
          cat - build_matrix/changed.md <<END | gh pr create --head "list-$VLLM" --title "List vLLM $VLLM" --body-file -
          Its x86 and Arm wheels passed in $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID.
          Before you merge this, read the code below, and run build_matrix/seen/record.py.

          END
          gh workflow run ci.yml --ref "list-$VLLM"

  propose-plugin:
    name: Propose the plugin's data file
    needs: plugin
    if: needs.plugin.outputs.plugin != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write # to push a branch
      pull-requests: write # to propose it
      actions: write # to start CI, which a push with this token does not
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ascend-matrix
          path: build_matrix
      - env:
          GH_TOKEN: ${{ github.token }}
          PLUGIN: ${{ needs.plugin.outputs.plugin }}
        run: |
          gh auth setup-git
          branch=list-ascend-$PLUGIN
          if git ls-remote --exit-code origin "refs/heads/$branch"; then exit 0; fi
          git switch --create "$branch"
          git add build_matrix/releases build_matrix/locks
          git -c user.name=vllm-forge -c user.email= commit --message "List vllm-ascend $PLUGIN"
          git push origin "$branch"
          gh pr create --head "$branch" --title "List vllm-ascend $PLUGIN" --body \
            "Its stack was read and locked, but nothing was compiled. A stable release becomes the default, so check it on a card before merging."
          gh workflow run ci.yml --ref "$branch"
