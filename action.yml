name: vllm-forge
description: Build vLLM, or a fork of it, into a tested wheel.

# An empty input leaves that option to its default. Any other setting can come from a VLLM_FORGE_*
# variable in the job's `env`.
inputs:
  task:
    description: build; containerfile, to compile for Ascend in the CANN image; or none, to install alone.
    default: build
  target:
    description: cpu-x86, cpu-aarch64, ascend-910b, ascend-a3, ascend-950 or ascend-310p.
    default: cpu-x86
  vllm:
    description: The vLLM release, main, or the release that a fork without its tags starts from.
  source:
    description: The folder of your own vLLM source.
  patch:
    description: Patches or folders of them, with colons between.
  pr:
    description: Pull requests of vLLM, each as NUMBER or NUMBER@COMMIT, with colons between.
  plugin-pr:
    description: On Ascend, pull requests of the plugin, in the same way.
  with:
    description: Requirements or your own wheels for the lock, with colons between.
  constraint:
    description: Requirements, or files of them, that move locked versions, with colons between.
  isa:
    description: The kernel variant.
  onednn:
    description: On Arm, source or none.
  tuning:
    description: Our faster CPU kernels, as auto, on or off.
  kernels:
    description: On Ascend, source or prebuilt.
  local-version:
    description: Your own label in the version, such as acme.3.
  build-number:
    description: The wheel's build tag, for a re-release.
  smoke:
    description: The last level to check, such as serve or upstream.
  require-smoke:
    description: Fail unless every check that a release needs has passed.
    default: "true"
  out:
    description: The folder for results.
    default: dist

runs:
  using: composite
  steps:
    - name: Install vllm-forge
      shell: bash
      run: | # zizmor: ignore[github-env] the path is the runner's own
        python3 -m venv "$RUNNER_TEMP/forge"
        "$RUNNER_TEMP/forge/bin/pip" install --quiet --editable "$GITHUB_ACTION_PATH"
        mkdir -p "$RUNNER_TEMP/forge-bin"
        ln -sf "$RUNNER_TEMP/forge/bin/vllm-forge" "$RUNNER_TEMP/forge-bin/"
        echo "$RUNNER_TEMP/forge-bin" >>"$GITHUB_PATH"

    - name: Install ccache
      if: inputs.task == 'build' && runner.arch == 'ARM64' && runner.environment == 'github-hosted'
      shell: bash
      run: sudo apt-get update -qq && sudo apt-get install -qq --yes ccache

    - name: Keep downloads and compiles
      if: inputs.task == 'build'
      uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: |
          ${{ runner.temp }}/forge-cache/downloads
          ${{ runner.temp }}/forge-compiles
        key: forge-${{ runner.arch }}-${{ inputs.target }}-${{ inputs.isa }}-${{ inputs.vllm }}-${{ github.sha }}
        restore-keys: forge-${{ runner.arch }}-${{ inputs.target }}-${{ inputs.isa }}-${{ inputs.vllm }}-

    - name: Build
      if: inputs.task != 'none'
      shell: bash
      env:
        TASK: ${{ inputs.task }}
        VLLM_FORGE_TARGET: ${{ inputs.target }}
        VLLM_FORGE_VLLM: ${{ inputs.vllm }}
        VLLM_FORGE_SOURCE: ${{ inputs.source }}
        VLLM_FORGE_PATCH: ${{ inputs.patch }}
        VLLM_FORGE_PR: ${{ inputs.pr }}
        VLLM_FORGE_PLUGIN_PR: ${{ inputs.plugin-pr }}
        VLLM_FORGE_WITH: ${{ inputs.with }}
        VLLM_FORGE_CONSTRAINT: ${{ inputs.constraint }}
        VLLM_FORGE_ISA: ${{ inputs.isa }}
        VLLM_FORGE_ONEDNN: ${{ inputs.onednn }}
        VLLM_FORGE_TUNING: ${{ inputs.tuning }}
        VLLM_FORGE_KERNELS: ${{ inputs.kernels }}
        VLLM_FORGE_LOCAL_VERSION: ${{ inputs.local-version }}
        VLLM_FORGE_BUILD_NUMBER: ${{ inputs.build-number }}
        VLLM_FORGE_SMOKE: ${{ inputs.smoke }}
        VLLM_FORGE_REQUIRE_SMOKE: ${{ inputs.require-smoke }}
        VLLM_FORGE_OUT: ${{ inputs.out }}
      run: |
        export VLLM_FORGE_CACHE="${VLLM_FORGE_CACHE:-$RUNNER_TEMP/forge-cache}"
        export VLLM_FORGE_COMPILE_CACHE="${VLLM_FORGE_COMPILE_CACHE-$RUNNER_TEMP/forge-compiles}"
        # With `auto`, an outage of PyTorch's index would change the lock.
        if [ -z "${VLLM_FORGE_MIRROR:-}" ] && ! grep -qsE '^[^#=]*\b(mirror|torch_index)\b' vllm-forge.toml; then
          export VLLM_FORGE_TORCH_INDEX="${VLLM_FORGE_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}"
        fi
        VLLM_FORGE_ENGINE=docker vllm-forge "$TASK"
