"""manifest.json: what a result is, what it was made from, what it needs and what it passed.

The stored format is one for all back ends. Each fills the keys that apply to it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from vllm_forge.errors import RequestError, first_problem
from vllm_forge.store.digest import file_sha256
from vllm_forge.wheels.checks import Check

FILE_NAME = "manifest.json"
OneDnn = Literal["prebuilt", "source", "none"]
AbilityKind = Literal["family", "format", "feature"]
Dtype = Literal["float32", "float16", "bfloat16"]
Dtypes = dict[Dtype, Literal["native", "converted"]]
"""The dtypes that work, and whether the CPU computes in them or through float32."""


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class File(_Part):
    file: Annotated[str, StringConstraints(pattern=r"^[^/\x00]+$")]
    sha256: str

    @classmethod
    def of(cls, path: Path) -> File:
        return cls(file=path.name, sha256=file_sha256(path))


class Requires(_Part):
    cpu_flags: tuple[str, ...] = ()
    """Those of the least demanding variant."""
    glibc: str
    lock_glibc: str
    python: str
    """The Python that the lock is for. The wheel itself takes any that its tag allows."""
    cxx_compiler: bool
    chip: str | None = None
    cann: str | None = None


class Ability(_Part):
    """A family of models, a format of weights or a feature, and whether a variant runs it."""

    kind: AbilityKind
    title: str
    runs: bool
    dtypes: tuple[Dtype, ...]
    cpu_flags: tuple[str, ...]
    """What it needs of the CPU, beyond the flags of the variant."""
    reason: str | None
    """Why it does not run, or why it runs in only some dtypes."""

    @property
    def verdict(self) -> str:
        """For a cell of a table."""
        if not self.runs:
            return "no"
        dtypes = " or ".join(self.dtypes) if len(self.dtypes) < len(get_args(Dtype)) else "yes"
        return dtypes + (f", if the CPU has {', '.join(self.cpu_flags)}" if self.cpu_flags else "")


class VariantBuilt(_Part):
    name: str
    cpu_flags: tuple[str, ...]
    dtypes: Dtypes
    compiled_with: tuple[str, ...]
    """Instruction-set flags and capability macros. Upstream drops some if the compiler is old."""
    abilities: dict[str, Ability] = {}
    """Empty in a manifest that is older than this key."""
    tuning: tuple[str, ...] = ()
    """Which of the manifest's additions it has."""


class TuningAdded(_Part):
    title: str
    sha256: str


class Tuning(_Part):
    """Our additions for speed, by name."""

    added: dict[str, TuningAdded] = {}
    left_out: dict[str, str] = {}
    """Why each of these does not fit the source."""


class TorchUsed(_Part):
    version: str
    flavour: Literal["cpu", "cuda"]


class PatchApplied(_Part):
    name: str
    origin: Literal["forge", "user"]
    sha256: str
    project: Literal["vllm", "vllm-ascend"] = "vllm"
    pull_request: int | None = None
    commit: str | None = None


class PackagesAsked(_Part):
    """With --with and --constraint."""

    requirements: tuple[str, ...]
    wheels: tuple[File, ...]
    constraints: tuple[str, ...]


class DepBuilt(_Part):
    name: str
    commit: str | None
    """Of a source from git."""
    sha256: str | None
    """Of an archive, or of the folder that the user supplied."""


class GitState(_Part):
    commit: str
    clean: bool
    """Whether the source was that commit, with no file changed or added."""


class Claims(_Part):
    """What the plugin's own source and docs say that it runs on one chip. We have not tried it."""

    claimed_by: Literal["the plugin"] = "the plugin"
    formats: tuple[str, ...] | None
    """vLLM's names for the only quantised formats that it takes. None if they are not known."""
    dtypes: tuple[str, ...]
    models: dict[str, str] = {}
    """For each family: supported, experimental, untested, unmaintained or unsupported."""


class PluginBuilt(_Part):
    version: str
    kernels: Literal["source", "prebuilt"]
    soc_version: str
    torch_npu: str
    operators: tuple[str, ...]
    ai_cpu_operators: tuple[str, ...]
    git: GitState | None = None
    image: str | None = None
    """The CANN image that upstream serves this release from."""
    overrides: tuple[str, ...] = ()
    """Requirements that the lock follows in place of the wheels' own."""
    claims: Claims | None = None


class Manifest(_Part):
    schema_version: Literal[1] = 1
    forge_version: str
    target: str
    arch: str
    vllm: str
    version: str
    build_number: int | None
    wheels: Annotated[tuple[File, ...], Field(min_length=1)]
    lock: File
    own_packages: PackagesAsked | None = None
    variants: tuple[VariantBuilt, ...] = ()
    onednn: OneDnn | None = None
    tuning: Tuning | None = None
    plugin: PluginBuilt | None = None
    deps: tuple[DepBuilt, ...]
    left_out: dict[str, str] = {}
    links: dict[str, tuple[str, ...]] = {}
    """What upstream requires by its address, and the wheel leaves out. Each is an extra."""
    requires: Requires
    unresolved: tuple[str, ...] = ()
    inputs: dict[str, File]
    git: GitState | None = None
    toolchain: dict[str, str]
    torch: TorchUsed
    patches: tuple[PatchApplied, ...]
    auto: dict[str, str]
    timings: dict[str, float]
    checks: tuple[Check, ...]

    @property
    def private_wheels(self) -> tuple[File, ...]:
        return self.own_packages.wheels if self.own_packages else ()


def read(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    try:
        return Manifest.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError as error:
        results = sorted(str(found.parent) for found in folder.glob(f"*/{FILE_NAME}"))
        results += sorted(str(found.parent) for found in folder.glob(f"*/*/{FILE_NAME}"))
        raise RequestError(
            f"{folder} is not a result: it has no {FILE_NAME}.",
            f"Choose from: {', '.join(results)}." if results else "Name a result or a wheel.",
        ) from error
    except (OSError, ValueError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise RequestError(
            f"Cannot read {path}: {problem}.",
            "Restore the file. If a later vllm-forge wrote it, upgrade this one.",
        ) from error
