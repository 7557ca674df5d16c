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
  # This one runs upstream's code, so it gets no right to write.
  try:
    name: Find and build it
    runs-on: ubuntu-24.04
    timeout-minutes: 75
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
        run: vllm-forge lock
      - if: steps.find.outputs.vllm != ''
        uses: ./
        with:
          target: cpu-x86
          isa: all
          vllm: ${{ steps.find.outputs.vllm }}
      - if: steps.find.outputs.vllm != ''
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: build-matrix
          path: |
            build_matrix/releases/${{ steps.find.outputs.vllm }}.toml
            build_matrix/locks/runtime-${{ steps.find.outputs.vllm }}-*.txt

  propose:
    name: Propose its data file
    needs: try
    if: needs.try.outputs.vllm != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write # to push a branch
      pull-requests: write # to propose it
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
          VLLM: ${{ needs.try.outputs.vllm }}
        run: |
          gh auth setup-git
          if git ls-remote --exit-code origin "refs/heads/list-$VLLM"; then exit 0; fi
          git switch --create "list-$VLLM"
          git add build_matrix/releases build_matrix/locks
          git -c user.name=vllm-forge -c user.email= commit --message "List vLLM $VLLM"
          git push origin "list-$VLLM"
          gh pr create --head "list-$VLLM" --title "List vLLM $VLLM" --body \
            "Its x86 wheel passed in $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID. Compare the Arm libraries' pins with upstream's before merging."
