"""invoke's entry point: the same tasks as the installed `vllm-forge` command."""

try:
    from vllm_forge.cli.program import checked_tasks
except ModuleNotFoundError as missing:
    import sys

    print(
        f"error: vllm-forge is not installed in this environment (no module {missing.name}).\n"
        "Run `uv run invoke ...` instead, or `pip install -e .` first.",
        file=sys.stderr,
    )
    sys.exit(3)

namespace = checked_tasks()
