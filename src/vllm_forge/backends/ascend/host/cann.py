"""Huawei's software on this machine: the CANN toolkit, NNAL and the driver."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_forge import process
from vllm_forge.errors import HostError

_ROOTS = ("~/Ascend", "/usr/local/Ascend")
_TOOLKITS = ("cann", "ascend-toolkit")
# Paths travel in variables: a sourced script would read arguments as its own. NNAL's would
# otherwise import torch to learn the C++ ABI, which is the new one in every torch that we lock.
_SOURCE = """
source "$FORGE_CANN" >&2 || exit
[ -z "$FORGE_NNAL" ] || source "$FORGE_NNAL" --cxx_abi=1 >&2 || exit
[ -z "$FORGE_IR" ] || source "$FORGE_IR" >&2 || exit
unset FORGE_CANN FORGE_NNAL FORGE_IR
exec env -0
"""


@dataclass(frozen=True)
class Ops:
    """The package with the operators for one chip, which Huawei ships apart from the toolkit."""

    name: str
    version: str | None
    kernel_folders: tuple[str, ...]

    def is_for(self, word: str, kernel_folder: str) -> bool:
        return (
            word.lower() in re.split(r"[-_]", self.name.lower())
            or kernel_folder in self.kernel_folders
        )


@dataclass(frozen=True)
class Cann:
    home: Path
    version: str
    script: Path
    nnal: str | None
    nnal_script: Path | None
    driver: str | None
    ops: Ops | None

    @property
    def root(self) -> Path:
        """The --install-path that it was installed with."""
        return self.home.parents[1 if self.home.parent.name in _TOOLKITS else 0]

    @property
    def versions(self) -> dict[str, str]:
        found = {"cann": self.version, "nnal": self.nnal, "driver": self.driver}
        return {name: version for name, version in found.items() if version}


def parse_info(text: str) -> dict[str, str]:
    """The `key=value` or `key : value` lines of Huawei's version files, with keys in lower case."""
    lines = (re.fullmatch(r"\s*([^=:]+?)\s*[=:]\s*(.*?)\s*", line) for line in text.splitlines())
    return {line[1].lower(): line[2].strip('"') for line in lines if line}


def _field(path: Path, key: str) -> str | None:
    if not path.is_file():
        return None
    return parse_info(path.read_text(encoding="utf-8-sig", errors="replace")).get(key) or None


def _roots() -> list[Path]:
    return [Path(os.path.expanduser(root)) for root in _ROOTS]  # noqa: PTH111


def _ops(home: Path, arch: str) -> Ops | None:
    info = home / f"{arch}-linux/ascend_ops_install.info"
    kernels = home.glob("opp/built-in/op_impl/ai_core/tbe/kernel/ascend*")
    folders, version = tuple(sorted(path.name for path in kernels)), _field(info, "version")
    return Ops(_field(info, "package_name") or "", version, folders) if version or folders else None


def _toolkit(folder: Path, arch: str) -> Iterator[Cann]:
    """`folder` may be a toolkit's own, the one above its `latest`, or the one above that."""
    for top in (folder, *(folder / name for name in _TOOLKITS)):
        for home in (top, top / "latest"):
            version = _field(home / f"{arch}-linux/ascend_toolkit_install.info", "version")
            scripts = [path / "set_env.sh" for path in (home, home.parent)]
            if version and (script := next(filter(Path.is_file, scripts), None)):
                roots = [home.parent, home.parent.parent, *_roots()]
                atb = next((r / "nnal/atb" for r in roots if (r / "nnal/atb").is_dir()), None)
                drivers = (_field(root / "driver/version.info", "version") for root in roots)
                nnal = _field(atb / "latest/version.info", "ascend-cann-atb") if atb else None
                yield Cann(
                    home=home,
                    version=version,
                    script=script,
                    nnal=nnal,
                    nnal_script=atb / "set_env.sh" if atb and nnal else None,
                    driver=next(filter(None, drivers), None),
                    ops=_ops(home, arch),
                )


def find(arch: str, folder: Path | None = None) -> Cann | None:
    """The toolkit in `folder`; or else the one that the user's shell has set up, or the usual."""
    chosen = (os.environ.get(name) for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"))
    places = [folder] if folder else [*(Path(path) for path in chosen if path), *_roots()]
    found = next((cann for place in places for cann in _toolkit(place, arch)), None)
    if folder and not found:
        raise HostError(
            f"{folder} holds no CANN toolkit for {arch}.",
            f"Name the folder with set_env.sh and {arch}-linux/ascend_toolkit_install.info.",
        )
    return found


def environment(cann: Cann, base: Mapping[str, str]) -> dict[str, str]:
    """`base` after the set_env.sh of the toolkit, of NNAL, and of the compiler for Triton."""
    scripts = {"FORGE_CANN": str(cann.script), "FORGE_NNAL": str(cann.nnal_script or "")}
    scripts["FORGE_IR"] = str(next(cann.home.glob("share/info/ascendnpu-ir/bin/set_env.sh"), ""))
    bash = shutil.which("bash", path=process.search_path()) or "bash"
    done = subprocess.run(
        [bash, "--norc", "-c", _SOURCE],
        env={**base, **scripts},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip()
        raise HostError(
            f"The set_env.sh of {cann.home} or of NNAL failed.\n{said}", "Install CANN again."
        )
    pairs = (os.fsdecode(item).partition("=") for item in done.stdout.split(b"\0") if item)
    return {name: value for name, _, value in pairs if name not in ("_", "PWD", "OLDPWD", "SHLVL")}
