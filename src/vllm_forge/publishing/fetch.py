"""Take a result back out of an index, by its address or by its folder there."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from urllib.parse import quote

from vllm_forge.context import Context
from vllm_forge.errors import DownloadError, RequestError
from vllm_forge.publishing.index_contents import identity
from vllm_forge.redaction import learn, redact
from vllm_forge.store import download
from vllm_forge.wheels import manifest
from vllm_forge.wheels.manifest import File, Manifest

_PLACE = re.compile(r"(?P<subindex>.+)/results/[^/]+-(?P<identity>[0-9a-f]{12})")


def _manifest(ctx: Context, place: str, scratch: Path) -> Manifest:
    """Offline, as it was when it was last read."""
    path, key = scratch / manifest.FILE_NAME, ["manifest", redact(place)]
    if ctx.store.offline and (known := ctx.store.recall(key)):
        path.write_text(known, encoding="utf-8")
    else:
        ctx.store.need_network(place)
        download.transfer(path.name, f"{place}/{path.name}", path, lambda *_: None)
    record = manifest.read(scratch)
    ctx.store.remember(key, record.model_dump_json())
    return record


def result(ctx: Context, text: str) -> str:
    """A result folder for `text`. Anything that is not in an index is returned as it is."""
    is_remote = bool(re.match(r"https?://", text))
    place = learn(text) if is_remote else str(Path(text).expanduser().resolve())
    place = place.removesuffix(f"/{manifest.FILE_NAME}").rstrip("/")
    if not (found := _PLACE.fullmatch(place)) and is_remote:
        raise RequestError(
            f"{redact(text)} is not the address of a result in an index.",
            "The index's page shows that address. It ends in results/VERSION-HASH.",
        )
    if not found or not (is_remote or Path(found["subindex"], "files").is_dir()):
        return text
    with ctx.store.scratch() as scratch:
        record = _manifest(ctx, place, scratch) if is_remote else manifest.read(Path(place))
    if identity(record) != found["identity"]:
        raise DownloadError(
            f"The manifest at {redact(place)} does not match the hash in that address.",
            "Do not use it. Tell the owner of the index.",
        )

    def get(file: File, folder: str) -> Path:
        if not is_remote:
            return Path(folder, file.file)
        with ctx.reporter.bar(file.file, "bytes") as advance:
            url = f"{folder}/{quote(file.file)}"
            return download.download(ctx.store, file.file, file.sha256, lambda: url, advance)

    files = {file: get(file, f"{found['subindex']}/files") for file in record.wheels}
    files |= {file: get(file, place) for file in (record.lock, *record.private_wheels)}
    for file, path in files.items():
        if not path.is_file() or File.of(path) != file:
            raise DownloadError(
                f"{path} is missing, or is not the file that the manifest describes.",
                "It may have been withdrawn. Choose another result.",
            )

    def make(out: Path) -> None:
        (out / manifest.FILE_NAME).write_text(record.model_dump_json(indent=2), encoding="utf-8")
        for path in files.values():
            shutil.copyfile(path, out / path.name)

    return str(ctx.store.entry("fetched", record.model_dump(), make))
