"""invoke's entry point: the same tasks as the installed `vllm-forge` command."""

try:
    from vllm_forge.cli.program import run
except ModuleNotFoundError as missing:
    import sys

    print(
        f"error: vllm-forge is not installed in this environment (no module {missing.name}).\n"
        "Run `uv run invoke ...` instead, or `pip install -e .` first.",
        file=sys.stderr,
    )
    sys.exit(3)

# invoke loads this file before it reads a task's options. Left to itself it exits 1 on a mistake,
# takes a stray word for another task, and accepts `--dry` without obeying it.
run("invoke")
