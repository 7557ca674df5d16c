"""The extra `rust-frontend`: the program vllm-rs, as upstream has built it for its own wheel."""

from __future__ import annotations

import zipfile
from pathlib import Path

from packaging.utils import parse_wheel_filename
from wheel.wheelfile import WheelFile

from vllm_forge.context import Context
from vllm_forge.errors import RequestError
from vllm_forge.sources import listing

NAME, PACKAGE = "rust-frontend", "vllm-rs-prebuilt"
_PROGRAM = "vllm/vllm-rs"


def published(ctx: Context, release: str, arch: str) -> Path:
    files = [
        each
        for each in listing.published(ctx, "vllm", release)[1]
        if each.file.endswith(f"{arch}.whl")
    ]
    if not files:
        raise RequestError(
            f"The index has no wheel of vLLM {release} for {arch}.", f"Leave out --extra {NAME}."
        )
    return listing.fetch(ctx, "vllm", files[0])


def wheel(ctx: Context, release: str, arch: str) -> Path:
    """With that program alone, so that it is installed, checked and removed like any package."""
    theirs = published(ctx, release, arch)
    tag = "py3-none-" + min(each.platform for each in parse_wheel_filename(theirs.name)[3])
    stem = f"vllm_rs_prebuilt-{release}"
    about = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {release}\n"
    about += f"Summary: Not built from source, but taken from {theirs.name}\n"

    def make(out: Path) -> None:
        with zipfile.ZipFile(theirs) as archive:
            if _PROGRAM not in archive.namelist():
                raise RequestError(
                    f"{theirs.name} has no {_PROGRAM}.", f"Leave out --extra {NAME}."
                )
            files = {_PROGRAM: archive.read(_PROGRAM)}
        files[f"{stem}.dist-info/METADATA"] = about.encode()
        files[f"{stem}.dist-info/WHEEL"] = (
            f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
        )
        path = out / f"{stem}-{tag}.whl"
        with WheelFile(path, "w") as draft:  # it writes RECORD with today's date
            for name, content in files.items():
                draft.writestr(name, content, zipfile.ZIP_STORED)
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = (0o100755 if name == _PROGRAM else 0o100644) << 16
                archive.writestr(member, content)

    path = next(ctx.store.entry("wheels", [_PROGRAM, theirs], make).glob("*.whl"))
    ctx.store.offer([path])
    return path
