"""What each variant of a wheel can run, read from the wheel itself."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from functools import cache
from typing import get_args

from vllm_forge import data
from vllm_forge.backends.cpu.schema import Variant
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Data, DataFile
from vllm_forge.wheels.manifest import Ability, AbilityKind, Dtype
from vllm_forge.wheels.wheel import Wheel

FOLDER = data.MATRIX / "checks"
DTYPES: tuple[Dtype, ...] = get_args(Dtype)
_REFUSALS = re.compile(
    r"def _get_standalone_cpu_model_runner_unsupported_features\(.*?\n    def ", re.DOTALL
)
_CONFIG = "vllm/config/vllm.py"


class Conditions(Data):
    """A row of abilities.toml, which explains the fields."""

    kind: AbilityKind
    title: str
    operators: tuple[str, ...] = ()
    usually_with: str | None = None
    enabled_by: str | None = None
    tuning: str | None = None
    only_tuned: bool = False
    tuned_dtypes: tuple[Dtype, ...] = ()
    features: tuple[str, ...] = ()
    refused_as: str | None = None
    lacking: str | None = None
    cpu_flags: tuple[str, ...] = ()
    dtypes: tuple[Dtype, ...] = DTYPES
    other_dtypes: str | None = None


class _Table(DataFile):
    abilities: dict[str, Conditions]


@cache
def table() -> dict[str, Conditions]:
    return catalog.read(FOLDER / "abilities.toml", _Table).abilities


def _ability(row: Conditions, variant: Variant, missing: Sequence[str], refused: bool) -> Ability:
    has_feature = not row.features or set(row.features) & set(variant.features)
    is_tuned = row.tuning in variant.tuning
    runs = is_tuned or bool(has_feature and not (missing or refused or row.only_tuned))
    dtypes = row.tuned_dtypes if is_tuned and row.tuned_dtypes else row.dtypes
    lacking = row.lacking or f"its kernel library has no {' or '.join(missing)}"
    return Ability(
        kind=row.kind,
        title=row.title,
        runs=runs,
        dtypes=dtypes if runs else (),
        cpu_flags=row.cpu_flags if runs and not is_tuned else (),
        reason=row.other_dtypes if runs else lacking,
    )


def of(wheel: Wheel, variant: Variant) -> dict[str, Ability]:
    start = f"vllm/{variant.module}."
    name = min(name for name in wheel.files if name.startswith(start) and name.endswith(".so"))
    with zipfile.ZipFile(wheel.path) as archive:
        library = archive.read(name)
    found = _REFUSALS.search(wheel.text(_CONFIG)) if _CONFIG in wheel.files else None
    refusals = found[0] if found else ""

    def ability(row: Conditions) -> Ability:
        # A library holds the schema of each operator that it registers, as a C string. Reading that
        # works for a variant that this host cannot load.
        missing = [name for name in row.operators if b"\0%s(" % name.encode() not in library]
        return _ability(row, variant, missing, f'"{row.refused_as}"' in refusals)

    return {key: ability(row) for key, row in table().items()}


def usual(variant: Variant, has_onednn: bool = True) -> dict[str, Ability]:
    """Without a wheel to read: what this variant has in the listed releases."""
    held = {None, *variant.features, *["onednn"] * has_onednn}
    return {
        key: _ability(
            row, variant, () if row.usually_with in held else row.operators, bool(row.refused_as)
        )
        for key, row in table().items()
    }
