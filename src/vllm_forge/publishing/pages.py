"""An index's pages: those of PEP 503 and 658 for installers, and one for people."""

from __future__ import annotations

import hashlib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_forge import backends
from vllm_forge.envs import uv
from vllm_forge.errors import RequestError
from vllm_forge.network.indexes import TORCH_CPU_INDEX
from vllm_forge.publishing.index_contents import Entry, Ledger, held
from vllm_forge.store.files import write
from vllm_forge.wheels import checks
from vllm_forge.wheels.wheel import read_wheel

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_OUR_HEAD = re.compile(
    rb'repository-version" content="1.0"><title>Links</title>|<title>vLLM wheels</title>'
)
_WHEEL = re.compile(r"([\w-][\w.-]*/){2}files/[^/]+\.whl")


def _is_ours(page: Path) -> bool:
    return page.is_file() and bool(_OUR_HEAD.search(page.read_bytes()))


def _listing(names: Iterable[str]) -> set[str]:
    """The pages for installers that lead to the wheels with these paths."""
    found = set()
    for name in names:
        subindex, _, file = name.rpartition("/files/")
        project = canonicalize_name(file.partition("-")[0])
        found |= {f"{subindex}/simple/index.html", f"{subindex}/simple/{project}/index.html"}
    return found


def refuse_others(root: Path, entries: Sequence[Entry]) -> None:
    """Before anything is written: no page of ours takes the place of someone else's."""
    for name in ("index.html", *sorted(_listing(n for entry in entries for n in entry.wheels))):
        if (root / name).exists() and not _is_ours(root / name):
            raise RequestError(
                f"{root / name} is a page that is not ours.", "Move it, or choose another --out."
            )


def remove_unlisted(root: Path, ledger: Ledger) -> None:
    """The pages and the metadata of withdrawn wheels. Their manifests and locks stay."""
    listed = {name for entry in held(root) for name in entry.wheels}
    gone = set(filter(_WHEEL.fullmatch, ledger.wheels)) - listed
    for name in gone:
        (root / f"{name}.metadata").unlink(missing_ok=True)
    for name in sorted(_listing(gone) - _listing(listed), key=len, reverse=True):
        if _is_ours(root / name):
            (root / name).unlink()
            with suppress(OSError):  # it holds someone else's file
                (root / name).parent.rmdir()


def _for_installers(root: Path, subindex: str, entries: Sequence[Entry]) -> None:
    projects: defaultdict[str, list[dict[str, str]]] = defaultdict(list)
    for name, file in sorted({n: f for entry in entries for n, f in entry.wheels.items()}.items()):
        wheel = read_wheel(root / name)
        inside = next(each for each in wheel.files if each.endswith(".dist-info/METADATA"))
        metadata = wheel.text(inside).encode()
        write(root / f"{name}.metadata", metadata)
        link = file.model_dump() | {"python": wheel.metadata.get("Requires-Python", "")}
        projects[wheel.name].append(link | {"metadata": hashlib.sha256(metadata).hexdigest()})
    page = _TEMPLATES.get_template("simple.html")
    for project, links in projects.items():
        write(
            root / subindex / "simple" / project / "index.html",
            page.render(projects=(), links=links),
        )
    write(root / subindex / "simple/index.html", page.render(projects=sorted(projects), links=()))


def _extra_indexes(entry: Entry) -> Iterator[str]:
    """Always the public ones: an address in our settings may hold a secret in any part."""
    path = entry.folder / "requirements.lock"
    lock = path.read_text(encoding="utf-8") if path.is_file() else ""
    if uv.has_cpu_torch(lock):
        yield from ("--extra-index-url", TORCH_CPU_INDEX)
    for vendor in uv.with_nightly(backends.for_result(entry.record).vendor_index(), lock):
        yield from ("--extra-index-url", vendor)


def _commands(entry: Entry, base: str) -> str:
    """Each pins its version: the main index has CUDA builds of the same name."""
    names = (parse_wheel_filename(wheel.file) for wheel in entry.record.wheels)
    pins = [f"{name}=={version}" for name, version, *_ in names]
    index, extra = f"{base}/{entry.subindex}/simple", list(_extra_indexes(entry))
    needs_lock = backends.for_result(entry.record).vendor_index()
    if not (needs_lock or entry.record.own_packages or entry.record.left_out.get("llguidance")):
        return shlex.join(["pip", "install", "--extra-index-url", index, *extra, *pins])
    install, lock = ["pip", "install", "--no-deps"], f"{base}/{entry.place}/requirements.lock"
    for wheel in entry.record.private_wheels:
        extra += ["--find-links", f"{base}/{entry.place}/{quote(wheel.file)}"]
    steps = (
        [*install, *extra, "--require-hashes", "-r", lock],
        [*install, "--index-url", index, *pins],
    )
    return "\n".join(map(shlex.join, steps))


def _for_people(entry: Entry, base: str) -> dict[str, Any]:
    record = entry.record
    return {
        "record": record,
        "place": entry.place,
        "wheels": entry.wheels,
        "commands": _commands(entry, base),
        "install": shlex.join(["vllm-forge", "install", f"{base}/{entry.place}"]),
        "tally": checks.tally(record.checks),
        "ran_models": any(c.name.startswith("models.") and c.cpu for c in record.checks),
    }


def write_all(root: Path, entries: Sequence[Entry], base_url: str | None) -> list[str]:
    """Returns the subindexes."""
    subindexes: defaultdict[str, list[Entry]] = defaultdict(list)
    newest_first = sorted(
        entries,
        key=lambda entry: parse_wheel_filename(entry.record.wheels[0].file)[1:3],
        reverse=True,
    )
    for entry in newest_first:
        subindexes[entry.subindex].append(entry)
    shown, order = [], backends.target_names().index
    for subindex, on_it in sorted(
        subindexes.items(), key=lambda item: (order(item[1][0].record.target), item[0])
    ):
        _for_installers(root, subindex, on_it)
        results = [_for_people(entry, (base_url or "INDEX").rstrip("/")) for entry in on_it]
        fits = backends.for_result(on_it[0].record).runs_on(on_it[0].record)
        shown.append({"name": subindex, "fits": fits, "results": results})
    if not (root / ".nojekyll").exists():
        write(root / ".nojekyll", "")  # GitHub Pages then serves the files as they are
    page = _TEMPLATES.get_template("index.html")
    write(root / "index.html", page.render(subindexes=shown, base_url=base_url))
    return sorted(subindexes)
