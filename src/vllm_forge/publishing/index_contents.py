"""What an index holds, and adding results to it. Each target and variant has its own subindex."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from vllm_forge import backends
from vllm_forge.errors import RequestError, first_problem
from vllm_forge.store.digest import file_sha256, value_sha256
from vllm_forge.store.files import write
from vllm_forge.wheels import checks, manifest
from vllm_forge.wheels.manifest import Manifest

LEDGER = "index.json"


class Ledger(BaseModel):
    model_config = ConfigDict(extra="forbid")

    schema_version: Literal[1] = 1
    base_url: str | None = None
    wheels: dict[str, str] = {}
    """The sha256 of every wheel that was ever published, by its path, even if it is gone."""


def _slug(text: str) -> str:
    """A manifest's text must not choose where we write."""
    return re.sub(r"^\W|[^\w.-]", "-", text, flags=re.ASCII)[:80] or "-"


def identity(record: Manifest) -> str:
    return value_sha256([file.sha256 for file in (*record.wheels, record.lock)])[:12]


@dataclass(frozen=True)
class Entry:
    record: Manifest
    folder: Path
    """Where its manifest is."""

    @property
    def subindex(self) -> str:
        name = backends.for_result(self.record).index_name(self.record)
        return f"{_slug(self.record.target)}/{_slug(name)}"

    @property
    def place(self) -> str:
        """Of its manifest and its lock."""
        return f"{self.subindex}/results/{_slug(self.record.version)}-{identity(self.record)}"

    @property
    def wheels(self) -> dict[str, manifest.File]:
        return {f"{self.subindex}/files/{wheel.file}": wheel for wheel in self.record.wheels}


def read_ledger(root: Path) -> Ledger:
    try:
        ledger = Ledger.model_validate_json((root / LEDGER).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        if (root / "index.html").exists():
            raise RequestError(
                f"{root} has a page that is not ours.", "Choose another --out."
            ) from None
        return Ledger()
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise RequestError(
            f"Cannot read {root / LEDGER}: {problem}.",
            "Restore the file. If a later vllm-forge wrote it, upgrade this one.",
        ) from error
    if not ledger.model_fields_set >= {"schema_version", "wheels"}:
        raise RequestError(f"{root / LEDGER} is not ours.", "Choose another --out.")
    return ledger


def withdrawn(root: Path, ledger: Ledger) -> list[str]:
    return [name for name in ledger.wheels if not (root / name).is_file()]


def held(root: Path) -> Iterator[Entry]:
    for path in sorted(root.glob(f"*/*/results/*/{manifest.FILE_NAME}")):
        entry = Entry(manifest.read(path.parent), path.parent)
        if all((root / name).is_file() for name in entry.wheels):
            yield entry


def _claim(root: Path, ledger: Ledger, entries: Iterable[Entry]) -> None:
    for entry in entries:
        for name, wheel in entry.wheels.items():
            if name not in ledger.wheels and (root / name).exists():
                ledger.wheels[name] = file_sha256(root / name)
            if ledger.wheels.setdefault(name, wheel.sha256) != wheel.sha256:
                raise RequestError(
                    f"{name} already names other bytes than those in {entry.folder}, and people's "
                    "locks hold their hash.",
                    "Build it again with a new --build-number.",
                )


def add(root: Path, ledger: Ledger, offered: Sequence[Entry]) -> list[Entry]:
    """Returns those that are not withdrawn. If one would give a name other bytes, none is added."""
    gone, before = set(withdrawn(root, ledger)), set(ledger.wheels)
    _claim(root, ledger, offered)
    entries = [entry for entry in offered if gone.isdisjoint(entry.wheels)]
    for name in ledger.wheels.keys() - before.union(*(entry.wheels for entry in entries)):
        del ledger.wheels[name]  # it came only in a set with a withdrawn wheel
    for entry in entries:
        for name, wheel in entry.wheels.items():
            if not (root / name).is_file() or file_sha256(root / name) != wheel.sha256:
                write(root / name, entry.folder / wheel.file)
    # After the wheels, because one that it lists and that is not there counts as withdrawn.
    write(root / LEDGER, ledger.model_dump_json(indent=2) + "\n")
    for entry in entries:
        record, place = entry.record, root / entry.place
        write(place / "requirements.lock", entry.folder / record.lock.file)
        for wheel in record.private_wheels:
            write(place / wheel.file, entry.folder / wheel.file)
        if (place / manifest.FILE_NAME).exists():
            merged = checks.merge(manifest.read(place).checks, record.checks)
            record = record.model_copy(update={"checks": tuple(merged)})
        write(place / manifest.FILE_NAME, record.model_dump_json(indent=2) + "\n")
    return entries
