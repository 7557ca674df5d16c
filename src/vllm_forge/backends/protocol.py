"""What shared code asks of a back end. A new one has to supply only the abstract methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

from packaging.version import Version

from vllm_forge.bundles.inputs import Inputs
from vllm_forge.bundles.shipment import Shipment
from vllm_forge.context import Context
from vllm_forge.envs.uv import Venv
from vllm_forge.errors import ForgeError, RequestError
from vllm_forge.matrix.schema import Target
from vllm_forge.models.machine import Machine
from vllm_forge.models.placement import Placement
from vllm_forge.sources.origin import Origin
from vllm_forge.sources.tree import Source
from vllm_forge.wheels.artifact import Artifact
from vllm_forge.wheels.audit import Audit
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import Manifest
from vllm_forge.wheels.wheel import Wheel

Sources = Mapping[str, Source]
Rows = Iterable[tuple[str, object]]
"""Lines for people, each with its label."""


class Build(ABC):
    """A job in its environment. From here on, only `prepare_checks` downloads or installs."""

    lock: str
    libraries: Mapping[str, Callable[[], object]] = {}
    """What compiles each library that has a stage of its own before the wheels."""
    environment_summary = compile_summary = ""
    prepares_checks_meanwhile = False
    """Whether `prepare_checks` should run beside the compile, and not before it."""

    def prepare_checks(self, ctx: Context) -> None:
        """Install what `smoke` needs. `ctx` may be that of another thread."""
        return

    @abstractmethod
    def environments(self) -> dict[str, Any]:
        """What `env` prints."""

    def configure(self) -> object:
        """Take the build as far as it goes without compiling."""
        return None

    @abstractmethod
    def compile(self) -> list[Path]: ...

    def package(self, compiled: Sequence[Path]) -> list[Path]:
        return list(compiled)

    def audit(self, wheels: Sequence[Wheel]) -> list[Check]:
        return Audit(wheels[0]).checks()

    def smoke(self, wheels: Sequence[Wheel]) -> list[Check]:
        return []

    @abstractmethod
    def manifest(self, wheels: Sequence[Wheel], checks: Sequence[Check]) -> Manifest: ...


class Job(ABC):
    """One request, with everything decided that names or shapes its result."""

    folder: Path
    required: Sequence[str] = ()
    patch_count = 0
    origin: Origin | None = None
    """Of vLLM's source. `plan` gives `patch` this source alone, under the name "vllm"."""

    @abstractmethod
    def preview(self) -> dict[str, Any]:
        """What `plan` prints."""

    def preflight(self) -> None:
        """Stop now for what would otherwise stop the build late."""
        return

    @abstractmethod
    def fetch(self) -> Sources: ...

    def patch(self, fetched: Sources) -> Sources:
        return fetched

    @abstractmethod
    def environment(self, sources: Sources) -> Build: ...

    def fallback(self, error: ForgeError) -> Job | None:
        """The job to try instead, if what an `auto` chose may be the cause of `error`."""
        return None


@dataclass(frozen=True)
class Note:
    """A row of `doctor`."""

    name: str
    detail: str
    status: Literal["ok", "warning", "problem"] = "ok"
    fix: str | None = None


@dataclass(frozen=True)
class HostReport:
    notes: Sequence[Note] = ()
    build_options: Mapping[str, str] = field(default_factory=dict)
    """Those of the build that suits this host. Empty if this back end has none."""


class _Part(ABC):
    name: str

    @abstractmethod
    def targets(self) -> Mapping[str, Target]: ...

    def _lacks(self, task: str) -> NoReturn:
        raise RequestError(
            f"`{task}` does not work for the {self.name} targets.", "Choose another target."
        )


class Releases(_Part):
    """Which releases it builds, and listing new ones."""

    @abstractmethod
    def releases(self, target: str) -> list[str]:
        """The listed releases of vLLM, the oldest first."""

    def default_release(self, target: str) -> str:
        return self.releases(target)[-1]

    def newer_plugins(self, ctx: Context) -> dict[str, str | None]:
        """For each plugin that it needs, the newest release if that is not listed yet."""
        return {}

    def describe(self, ctx: Context, target: str) -> dict[str, Any]:
        """What `targets` prints beyond the keys that every target has."""
        return {}

    def target_rows(self, described: dict[str, Any]) -> Rows:
        return [("--vllm", ", ".join(described["releases"]))]

    def release_job(self, target: str, options: Mapping[str, str]) -> dict[str, Any]:
        """The `task`, the `required_checks` and any further options of a job that releases it."""
        return {"task": "build", "required_checks": self.targets()[target].required_checks}

    def list_release(self, ctx: Context) -> dict[str, Any] | None:
        """Write the files that list a release. None if the options are not for this back end."""
        return None

    def oldest_backtested(self) -> Version | None:
        """`backtest` tries the releases after this one. None if it does not cover this back end."""
        return None

    def backtest_job(self, ctx: Context) -> tuple[Job, str]:
        """A job for --vllm that has only the data of an earlier release, and that release."""
        self._lacks("backtest")


class Building(_Part):
    @abstractmethod
    def job(self, ctx: Context) -> Job:
        """Check the request, and decide all that shapes its result."""

    def plan_rows(self, plan: dict[str, Any]) -> Rows:
        return []

    def options_of(self, record: Manifest) -> tuple[dict[str, object], list[str]]:
        """Its own options that gave this result, and the words of the version that they leave."""
        self._lacks("rebuild")

    def shipment(self, ctx: Context, inputs: Inputs) -> Shipment:
        self._lacks("bundle")

    def develop(self, ctx: Context) -> dict[str, Any]:
        """Make or renew an environment that runs vLLM from the checkout in --source."""
        self._lacks("develop")

    def container(self, ctx: Context) -> dict[str, Any]:
        self._lacks("containerfile")


class Checking(_Part):
    def recognises(self, wheel: Wheel) -> bool:
        """Whether it should check this lone wheel."""
        return False

    def audit(self, artifact: Artifact, asked: str | None) -> list[Check]:
        """`asked` is the target; None for a lone wheel that has to say what it is for."""
        return Audit(artifact.wheels[0]).checks()

    def smoke(self, ctx: Context, artifact: Artifact) -> tuple[list[Check], Sequence[str]]:
        """The running checks, and the names of those that --require-smoke needs."""
        self._lacks("smoke")


class Hosts(_Part):
    installs_compiler = True
    """Whether `install` adds our GCC for a result that compiles while it runs."""

    def examine_host(self, ctx: Context) -> HostReport:
        return HostReport()

    def check_hardware(self, ctx: Context, record: Manifest) -> None:
        """Raise HostError unless the result can run on this host."""
        return

    def host_compiler(self, record: Manifest) -> Path | None:
        """The host's C++ compiler, if this result needs that one. Raises if the host has none."""
        return None

    def check_installed(self, ctx: Context, venv: Venv) -> None:
        """Raise unless the kernels of a new installation load."""
        return

    def machine(self, ctx: Context, installed: Manifest | None) -> Machine | None:
        """With the kernels that are installed, or else the best that this host could have."""
        return None

    def server_environment(
        self, ctx: Context, venv: Venv, placed: Placement | None, env: dict[str, str]
    ) -> dict[str, str]:
        """`env` with what the hardware needs. It may also hold this process to some cores."""
        return env

    def base_image(self, record: Manifest, system: str | None) -> str | None:
        """`system` is a name for --base, such as openeuler; None for the usual one."""
        return None

    def container_options(self, record: Manifest) -> list[str]:
        """What `docker run` needs to reach the hardware."""
        return []


class Publishing(_Part):
    def index_name(self, record: Manifest) -> str:
        """Wheels share an index only if an installer may take any of them for another."""
        return record.arch

    def runs_on(self, record: Manifest) -> list[str]:
        return [self.targets()[record.target].description]

    def vendor_index(self) -> str | None:
        """The public index that its locks need. Such a result installs only from its lock."""
        return None

    def advice_for_unresolved(self, unresolved: Sequence[str]) -> str:
        return "Build it again with an index that has that."


class Backend(Releases, Building, Checking, Hosts, Publishing):
    """One kind of hardware."""
