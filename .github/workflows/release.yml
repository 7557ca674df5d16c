name: Release

on:
  push:
    tags: ["vllm-*"]

permissions: {}

# One at a time, since each adds to the same index.
concurrency:
  group: release
  cancel-in-progress: false

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: List the jobs
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: none
      - id: list
        run: |
          matrix=$(vllm-forge matrix --release "$GITHUB_REF_NAME" --json | jq --compact-output .)
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"

  build:
    name: ${{ matrix.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: ${{ matrix.minutes }}
    permissions:
      contents: read
    env:
      VLLM_FORGE_ASCEND_INDEX: ${{ matrix.ascend_index }}
    steps:
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: ${{ matrix.task }}
          target: ${{ matrix.target }}
          vllm: ${{ matrix.vllm }}
          isa: ${{ matrix.isa }}
          onednn: ${{ matrix.onednn }}
          kernels: ${{ matrix.kernels }}
          build-number: ${{ matrix.build_number }}
          smoke: ${{ matrix.smoke }}
          require-smoke: "true"
      - name: Check what left the image
        if: matrix.task == 'containerfile'
        env:
          TARGET: ${{ matrix.target }}
        run: vllm-forge audit "dist/$TARGET"/*
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: result-${{ matrix.name }}
          path: |
            dist/
            !dist/*-container/
          if-no-files-found: error
      - if: failure()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: log-${{ matrix.name }}
          path: ${{ runner.temp }}/forge-cache/logs/

  npu:
    name: Check on an NPU
    needs: [plan, build]
    if: vars.NPU_RUNNER != '' && contains(fromJSON(needs.plan.outputs.matrix).include.*.name, vars.NPU_JOB)
    runs-on: ${{ vars.NPU_RUNNER }}
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: none
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: result-${{ vars.NPU_JOB }}
          path: dist
      - run: vllm-forge smoke dist/*/* --require-smoke
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: result-${{ vars.NPU_JOB }}
          path: dist/
          overwrite: true

  attest:
    name: Attest
    needs: [build, npu]
    # GitHub attests for a private repository only on its Enterprise Cloud plan.
    if: >-
      !cancelled() && needs.build.result == 'success'
      && (needs.npu.result == 'success' || needs.npu.result == 'skipped')
      && (!github.event.repository.private || vars.ATTEST == 'true')
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      id-token: write # to sign
      attestations: write # to store what is signed
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: result-*
          merge-multiple: true
          path: dist
      - uses: actions/attest-build-provenance@a2bbfa25375fe432b6a289bc6b6cd05ecd0c4c32 # v4.1.0
        with:
          subject-path: |
            dist/*/*/*.whl
            dist/*/*/requirements.lock

  index:
    name: Add to the index
    needs: [build, npu, attest]
    if: >-
      !cancelled() && needs.build.result == 'success'
      && (needs.npu.result == 'success' || needs.npu.result == 'skipped')
      && (needs.attest.result == 'success' || needs.attest.result == 'skipped')
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write # to push the index
      pages: write # to deploy it, which a push with this token does not
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./
        with:
          task: none
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          ref: gh-pages
          path: pages
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: result-*
          merge-multiple: true
          path: dist
      - env:
          VLLM_FORGE_BASE_URL: ${{ vars.INDEX_URL }}
        run: vllm-forge index dist --out pages
      - working-directory: pages
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git add --all
          git -c user.name=vllm-forge -c user.email= commit --allow-empty --message "Add $GITHUB_REF_NAME"
          gh auth setup-git
          git push origin HEAD:gh-pages
          gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
