"""The result folder: wheels, manifest, lock, JUnit report and checksums."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from xml.etree import ElementTree

from vllm_forge.errors import RequestError
from vllm_forge.host.resources import nearest_existing
from vllm_forge.store import files, locks
from vllm_forge.store.cache import Store
from vllm_forge.wheels import checks, manifest
from vllm_forge.wheels.checks import Check
from vllm_forge.wheels.manifest import Manifest

LOCK_NAME = "requirements.lock"
JUNIT_NAME = "junit.xml"
SUMS_NAME = "SHA256SUMS"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def describe_lock(lock: str) -> manifest.File:
    return manifest.File(file=LOCK_NAME, sha256=hashlib.sha256(lock.encode()).hexdigest())


def junit(name: str, results: Sequence[Check]) -> str:
    statuses = [check.status for check in results]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(statuses)),
        failures=str(statuses.count("failed")),
        skipped=str(statuses.count("not_run")),
    )
    for check in results:
        title = f"{check.name} [{check.cpu}]" if check.cpu else check.name
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
        if check.status != "passed":
            kind = "failure" if check.status == "failed" else "skipped"
            ElementTree.SubElement(case, kind, message=check.reason or "")
    ElementTree.indent(root)
    return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode")) + "\n"


def _write_reports(folder: Path, record: Manifest) -> None:
    reports = {
        JUNIT_NAME: junit(f"{record.target} {record.version}", record.checks),
        manifest.FILE_NAME: record.model_dump_json(indent=2) + "\n",
    }
    sums = {
        file.file: file.sha256 for file in (*record.wheels, *record.private_wheels, record.lock)
    }
    sums |= {name: hashlib.sha256(text.encode()).hexdigest() for name, text in reports.items()}
    reports[SUMS_NAME] = "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(sums.items()))
    for name, text in reports.items():
        files.write(folder / name, text)


def _lock_beside(store: Store, folder: Path) -> AbstractContextManager[None]:
    """Not in the cache, so that it also holds against a run on another machine."""
    lock = folder.with_name(f".publishing-{folder.name}.lock")
    return locks.temporary(lock, lambda: store.say_waiting(folder))


def _is_result(folder: Path) -> bool:
    """Many programs write a manifest.json. A damaged one of ours has our reports beside it."""
    with suppress(RequestError):
        return bool(manifest.read(folder))
    return all((folder / name).is_file() for name in (manifest.FILE_NAME, JUNIT_NAME, SUMS_NAME))


def check_destination(folder: Path) -> None:
    """Refuse, before any work, a place that publishing could not or should not write."""
    parent = nearest_existing(folder.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise RequestError(f"Cannot write a result under {parent}.", "Choose another --out.")
    if folder.exists() and not _is_result(folder):
        raise RequestError(
            f"{folder} exists and is not a result.", "Move it away, or choose another --out."
        )


@contextmanager
def _replacing(store: Store, folder: Path) -> Iterator[Path]:
    """The place for a new result, which takes that of `folder` when the block ends."""
    scratch = folder.with_name(f".publishing-{folder.name}")
    new, old = scratch / "new", scratch / "old"

    def tidy() -> None:
        if old.exists() and not folder.exists():
            old.rename(folder)
        if old.exists() and new.exists():  # so what is in `folder` did not come from `old`
            raise RequestError(
                f"A run that was killed left the earlier {folder} in {old}.",
                f"Take what you need from there, and delete {scratch}.",
            )
        shutil.rmtree(scratch, ignore_errors=True)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with _lock_beside(store, folder):
        try:
            tidy()  # after a run that was killed
            new.mkdir(parents=True)
            yield new
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            tidy()


def _carry_over(source: str, target: str) -> None:
    """As the same file if possible, since a program may still be writing to it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def publish(
    store: Store, folder: Path, record: Manifest, wheels: Sequence[Path], lock: str
) -> Manifest:
    """Put the result in place, whole or not at all. Files that we did not write there stay."""
    folder = folder.resolve()  # a link to the result stays a link
    wheels = [*wheels, *(store.private_wheels[file.sha256] for file in record.private_wheels)]
    with _replacing(store, folder) as new:
        check_destination(folder)
        ours = [LOCK_NAME, JUNIT_NAME, SUMS_NAME, manifest.FILE_NAME, *(w.name for w in wheels)]
        with suppress(RequestError):  # an unreadable manifest is simply replaced
            earlier = manifest.read(folder)
            ours += [replaced.file for replaced in earlier.wheels]
            if (earlier.wheels, earlier.lock) == (record.wheels, record.lock):
                merged = checks.merge(earlier.checks, record.checks)
                record = record.model_copy(update={"checks": tuple(merged)})
        for wheel in wheels:
            shutil.copyfile(wheel, new / wheel.name)
        (new / LOCK_NAME).write_text(lock, encoding="utf-8")
        _write_reports(new, record)
        for written in (*(w.name for w in wheels), LOCK_NAME, JUNIT_NAME, manifest.FILE_NAME):
            with (new / written).open("rb") as file:
                os.fsync(file.fileno())  # or a power cut could leave a result of empty files
        if folder.exists():
            shutil.copytree(
                folder,
                new,
                symlinks=True,
                ignore=lambda parent, _: ours if parent == str(folder) else [],
                copy_function=_carry_over,
                dirs_exist_ok=True,
            )
    return record


def earlier_checks(folder: Path, wheels: Sequence[Path]) -> Sequence[Check]:
    """Those of the result in `folder`, if it holds these very wheels."""
    with suppress(RequestError):
        if (earlier := manifest.read(folder)).wheels == tuple(map(manifest.File.of, wheels)):
            return earlier.checks
    return ()


def add_checks(store: Store, folder: Path, more: Sequence[Check]) -> Manifest:
    folder = folder.resolve()
    # A machine that has the result mounted by itself sees only the inner lock, and cannot publish.
    with (
        _lock_beside(store, folder) if os.access(folder.parent, os.W_OK) else nullcontext(),
        locks.temporary(folder / ".checking.lock", lambda: store.say_waiting(folder)),
    ):
        record = manifest.read(folder)
        record = record.model_copy(update={"checks": tuple(checks.merge(record.checks, more))})
        _write_reports(folder, record)
    return record
