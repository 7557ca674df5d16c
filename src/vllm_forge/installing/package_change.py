"""What has to leave an environment, and what can stay, when it moves to other packages."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vllm_forge.context import Context
from vllm_forge.envs import records
from vllm_forge.errors import RequestError
from vllm_forge.installing import removal, users_packages
from vllm_forge.installing.users_packages import Package
from vllm_forge.wheels.wheel import Wheel


@dataclass
class PackageChange:
    ctx: Context
    python: str
    locked: Mapping[str, str]
    """The version of each dependency that is wanted."""
    wheels: Sequence[Wheel]
    ours: Collection[str]
    """What we may have installed so far, as NAME==VERSION."""
    finished: bool
    """Whether the last installation was finished, so that what stays need not be read."""
    same_wheels: Collection[str] = ()
    """Those of `wheels` that the last installation had too."""
    _dates: dict[Path, int] = field(default_factory=dict)

    @property
    def _site(self) -> Path:
        return self.ctx.settings.prefix / f"lib/python{self.python}/site-packages"

    def _is_ours(self, name: str, info: Path) -> bool:
        return f"{name}=={records.version_of(info)}" in self.ours

    @cached_property
    def theirs(self) -> dict[str, Path]:
        """The user's packages. vLLM's own wheels are never among them."""
        found = users_packages.find(self._site, self.ours)
        return {n: info for n, info in found.items() if n not in {w.name for w in self.wheels}}

    def staying(self) -> set[str]:
        found = records.installed(self._site)
        fitting = set(self.same_wheels) & found.keys()
        for name in self.locked.keys() & found.keys():
            if removal.is_same(records.version_of(found[name]), self.locked[name]):
                fitting.add(name)
        if not self.finished:
            fitting -= records.damaged(self._site, fitting).keys()
        needed = users_packages.dependencies(self.theirs, self._site, self.python)
        needed -= {*self.locked, *(wheel.name for wheel in self.wheels)}
        return fitting | self.theirs.keys() | needed

    def refuse_conflicts(
        self, staying: Collection[str], coming: Mapping[str, Package], extras: Collection[str]
    ) -> None:
        """With the user's packages. `coming` are the dependencies that will be installed."""
        for site in self.ctx.settings.prefix.glob("lib/python3*/site-packages"):
            infos = records.installed(site).items()
            left = sorted(name for name, info in infos if not self._is_ours(name, info))
            if left and site != self._site and self.finished:
                raise RequestError(
                    f"This result needs Python {self.python}, which would not see the packages "
                    f"that you installed for {site.parent.name}: {', '.join(left)}.",
                    "Nothing was changed. Uninstall them, or choose another --prefix.",
                )
        if self.theirs:
            held = users_packages.read(records.installed(self._site))
            future = {name: held[name] for name in held.keys() & staying} | dict(coming)
            for wheel in self.wheels:
                needs = wheel.metadata.get_all("Requires-Dist", ())
                future[wheel.name] = Package(str(wheel.version), needs, extras)
            users_packages.refuse_conflicts(self._site, self.theirs, future, self.python)

    def leaving(self, staying: Collection[str]) -> dict[Path, dict[str, Path]]:
        """The dist-info folder of each package, for each site-packages."""
        wanted = {*self.locked, *(wheel.name for wheel in self.wheels)}
        return {
            site: {
                name: info
                for name, info in records.installed(site).items()
                if (name in wanted or self._is_ours(name, info))
                and not (site == self._site and name in staying)
            }
            for site in self.ctx.settings.prefix.glob("lib/python3*/site-packages")
        }

    def take_out(self, staying: Collection[str]) -> None:
        prefix = self.ctx.settings.prefix
        for site, infos in self.leaving(staying).items():
            altered = [path for paths in records.damaged(site, infos).values() for path in paths]
            spared: set[Path] = set()
            if site == self._site:
                spared = self._bytecode_to_keep(infos, set(altered))
                if infos.keys() - {wheel.name for wheel in self.wheels}:  # two may ship one file
                    others = (i for name, i in records.installed(site).items() if name not in infos)
                    spared.update(path for info in others for path in records.files_of(info))
            elif (link := prefix / "bin" / site.parent.name).is_symlink():
                link.unlink()
            removal.take_out(self.ctx, prefix, list(infos.values()), altered, spared)

    def _bytecode_to_keep(self, infos: Mapping[str, Path], altered: Collection[Path]) -> set[Path]:
        """Compiling vLLM's modules is most of the time that its wheel takes to install."""
        for wheel in (wheel for wheel in self.wheels if wheel.name in infos):
            for path in records.also_in(infos[wheel.name], wheel.path):
                if path.suffix == ".py" and path not in altered:
                    self._dates[path] = path.stat().st_mtime_ns
        tag = "cpython-" + self.python.replace(".", "")
        return {path.parent / f"__pycache__/{path.stem}.{tag}.pyc" for path in self._dates}

    def restore_dates(self) -> None:
        """Once the wheels are in. Python uses bytecode only if its module has the same date."""
        for path, date in self._dates.items():
            os.utime(path, ns=(date, date))
