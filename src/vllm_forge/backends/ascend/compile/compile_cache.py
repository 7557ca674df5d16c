"""Put the plugin's host code through the compile cache. CANN's own compilers stay outside it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_forge.backends.ascend import recipe
from vllm_forge.context import Context
from vllm_forge.envs import ccache

_LAUNCHER = "host_compiler.sh"
"""The plugin would hand a launcher whose name ends in `ccache` to CANN's compiler too."""


@contextmanager
def variables(ctx: Context, folder: Path, compiler: str) -> Iterator[dict[str, str]]:
    """For every CMake project of one compile. `folder` must last as long as their builds."""
    with ccache.variables(ctx, ccache.prepare(ctx), compiler) as settings:
        env = {"FORGE_" + name.removeprefix("FORGE_"): value for name, value in settings.items()}
        if env:
            launcher = Path(shutil.copyfile(recipe.FOLDER / _LAUNCHER, folder / _LAUNCHER))
            launcher.chmod(0o755)
            env |= {f"CMAKE_{kind}_COMPILER_LAUNCHER": str(launcher) for kind in ("C", "CXX")}
        yield env
