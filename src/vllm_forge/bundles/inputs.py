"""Take the user's own files along to the machine or container that will build."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from vllm_forge.envs.own_packages import OwnPackages
from vllm_forge.sources.deps import Dep
from vllm_forge.sources.names import readable
from vllm_forge.sources.origin import Origin
from vllm_forge.sources.selection import RECORD, Record, Selection
from vllm_forge.sources.snapshot import Walk
from vllm_forge.store.digest import tree_files


def _keep_whole(copy: Path, is_project: bool) -> None:
    """List a snapshot's files, if its rules alone would choose otherwise on the other machine."""
    names, record = [name for name in tree_files(copy) if name != RECORD], Record.of(copy)
    again = Walk(copy, copy.name, Path(os.devnull), selection=Selection(copy, is_project))
    if (again.files, again.record) != (names, record):
        listed = record.model_copy(update={"files": tuple(names)})
        (copy / RECORD).write_text(listed.text, encoding="ascii")


@dataclass
class Inputs:
    """Options that name files, with those files copied under `root`."""

    root: Path
    prefix: str = ""
    """What stands for `root` in an option's value."""
    options: dict[str, list[str]] = field(default_factory=dict)

    def _copy(self, option: str, path: Path, name: str, before: str = "") -> None:
        number = sum(map(len, self.options.values()))
        copy = self.root / "inputs" / str(number) / readable(name)
        copy.parent.mkdir(parents=True)
        if path.is_dir():
            shutil.copytree(path, copy)
            _keep_whole(copy, is_project=option != "dep")
        else:
            shutil.copyfile(path, copy)
        value = f"{before}{self.prefix}{copy.relative_to(self.root)}"
        self.options.setdefault(option, []).append(value)

    def add_source(self, option: str, origin: Origin) -> None:
        """Without its history, so its release, from a tag or from --vllm, is written down."""
        if origin.snapshot:
            self._copy(option, origin.snapshot, origin.project)
            place = self.root / self.options[option][-1].removeprefix(self.prefix)
            stated = (place / "PKG-INFO").read_bytes() if (place / "PKG-INFO").is_file() else b""
            if origin.version and f"Version: {origin.version}".encode() not in stated.splitlines():
                (place / "PKG-INFO").write_text(
                    f"Metadata-Version: 2.1\nName: {origin.project}\nVersion: {origin.version}\n"
                )

    def add_patches(self, option: str, paths: Iterable[Path]) -> None:
        for path in paths:
            self._copy(option, path, path.name)

    def add_deps(self, deps: Iterable[Dep]) -> None:
        for dep in deps:
            if dep.path and dep.shipped:
                self._copy("dep", dep.shipped, dep.path.name, f"{dep.name}=")

    def add_packages(self, own: OwnPackages) -> None:
        for path in own.wheels:
            self._copy("with_", path, path.name)
        for text in own.requirements:
            self.options.setdefault("with_", []).append(text)
        if own.constraints:
            (self.root / "inputs").mkdir(exist_ok=True)
            (self.root / "inputs/constraints.txt").write_text("\n".join(own.constraints), "utf-8")
            self.options["constraint"] = [f"{self.prefix}inputs/constraints.txt"]
