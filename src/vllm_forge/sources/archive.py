"""Unpack an archive from anywhere: whole, within its own folder, and within limits."""

from __future__ import annotations

import errno
import lzma
import os
import re
import shutil
import stat
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from vllm_forge.errors import RequestError
from vllm_forge.sources.names import readable

# Earlier ones have no `data` filter, or one that refuses a link such as docs/a -> ../b.
# Later ones get security fixes sooner than the backport does.
if (3, 10, 13) <= sys.version_info < (3, 11) or sys.version_info >= (3, 11, 5):
    import tarfile
else:
    from backports import tarfile  # type: ignore[import-untyped, no-redef]

MAX_FILES = 200_000
MAX_SOURCE_GIB = 4

_KINDS = {
    b"\x1f\x8b": "gz",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "xz",
    b"\x5d\0\0": "xz",  # the older .lzma
    b"PK\3\4": "zip",
    b"PK\7\x08": "split zip",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"7z\xbc\xaf": "7z",
    b"Rar!\x1a": "RAR",
}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_OTHER_ZIP_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, struct.error),
    *(EOFError, KeyError, NotImplementedError, OSError, OverflowError, RecursionError, ValueError),
)
_NOT_THE_HOSTS = (
    *(None, errno.EEXIST, errno.EINVAL, errno.EISDIR),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR),
)
"""gzip and bz2 report damage as an OSError without a number. The others come of members' names."""
_UNPACK_IT = "Unpack it yourself, and name the folder."
_NO_LINKS = "Pack it again with the real files in place of links, as `tar -h` does."


def _kind(path: Path) -> str | None:
    """By its first bytes, so that an archive that is cut off is still known for one."""
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        known = (kind for start, kind in _KINDS.items() if head.startswith(start))
        other = "tar" if head[257:262] == b"ustar" else "zip" if zipfile.is_zipfile(path) else None
        return next(known, other)
    return "tar"


def is_archive(path: Path) -> bool:
    return _kind(path) is not None


def _refusal(archive: Path, cause: str, advice: str) -> RequestError:
    return RequestError(readable(f"Cannot unpack {archive}: {cause}."), advice)


def _refuse_if_huge(archive: Path, sizes: Iterable[int], max_gib: int) -> None:
    """By its headers, before anything is written."""
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if count > MAX_FILES or total > max_gib << 30:
            raise RequestError(
                f"{readable(archive)} unpacks to more than {max_gib} GiB or {MAX_FILES:,} files.",
                "Leave build output and environments out of it, and check where it came from.",
            )


def _untar(archive: Path, kind: str, folder: Path, max_gib: int) -> None:
    with tarfile.open(archive, f"r:{kind}") as tar:  # type: ignore[call-overload]
        _refuse_if_huge(archive, (member.size for member in tar), max_gib)
        end = tar.offset
        tar.extractall(folder, filter="data")
        # tarfile takes a missing or damaged header for the end, and stops before the checksum.
        tar.fileobj.seek(end)
        padding = 0
        while block := tar.fileobj.read(1 << 20):
            padding += len(block)
            _refuse_if_huge(archive, [padding], max_gib)
            if block.strip(b"\0"):
                raise tarfile.ReadError("there is more data after the last file that can be read")
        if padding < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("the mark that ends a tar archive is missing")


def _correct_names(items: list[zipfile.ZipInfo]) -> None:
    """zipfile reads a name without the UTF-8 flag as CP437. We keep its bytes, as tar does."""
    backslashes = not any("/" in item.filename for item in items)  # from Windows PowerShell
    for item in items:
        if not item.flag_bits & _ZIP_UTF8 and item.filename == item.orig_filename:
            item.filename = os.fsdecode(item.filename.encode("cp437"))
        if backslashes and item.create_system == 0:
            item.filename = item.filename.replace("\\", "/")


def _check_member(archive: Path, item: zipfile.ZipInfo) -> None:
    if item.flag_bits & _ZIP_ENCRYPTED:
        raise _refusal(archive, f"{item.filename} in it is encrypted", _UNPACK_IT)
    if (method := item.compress_type) not in _ZIP_METHODS:
        name = _OTHER_ZIP_METHODS.get(method, f"method {method}")
        cause = f"{item.filename} in it is compressed with {name}, which we cannot read"
        raise _refusal(archive, cause, _UNPACK_IT)
    if not item.filename or b"PK\1\2" in item.comment:  # a wrong length hides the next members
        raise zipfile.BadZipFile("its list of files is wrong")


def _unzip(archive: Path, folder: Path, max_gib: int) -> None:
    """zipfile itself would drop modes, and write a link as a file that holds the target's name."""
    links = {}
    with zipfile.ZipFile(archive) as zipped:
        items = zipped.infolist()
        _refuse_if_huge(archive, (item.file_size for item in items), max_gib)
        _correct_names(items)
        for item in items:
            _check_member(archive, item)
            if item.is_dir():
                zipped.read(item)  # which compares its name with the other copy of that name
            path, mode = Path(zipped.extract(item, folder)), item.external_attr >> 16
            if stat.S_ISLNK(mode):
                links[path] = os.fsdecode(path.read_bytes())
            elif stat.S_ISREG(mode) and mode & stat.S_IXUSR:
                path.chmod(0o755)
    for path, target in links.items():  # last, so that nothing is written through one
        path.unlink()
        path.symlink_to(target)
    for path, target in links.items():
        if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            cause = f"{path.relative_to(folder)} is a link to {target}, outside the archive"
            raise _refusal(archive, cause, _NO_LINKS)


def _extract(archive: Path, folder: Path, max_gib: int) -> None:
    kind = _kind(archive) or "tar"
    try:
        if kind == "zip":
            _unzip(archive, folder, max_gib)
        elif kind in ("tar", "gz", "bz2", "xz"):
            _untar(archive, kind, folder, max_gib)
        else:
            raise _refusal(archive, f"it is a {kind} archive, which we cannot read", _UNPACK_IT)
    except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError) as error:
        cause = f"{error.tarinfo.name} is a link to {error.tarinfo.linkname}, outside the archive"
        raise _refusal(archive, cause, _NO_LINKS) from error
    except tarfile.FilterError as error:
        raise _refusal(archive, str(error), "Pack it again without that file.") from error
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in _NOT_THE_HOSTS:
            raise
        what = "zip" if kind == "zip" else "tar"
        cause = f"it is cut off, damaged or not a {what} archive ({error})"
        raise _refusal(archive, cause, "Download or make the archive again.") from error


def is_from_git(archive: Path) -> bool:
    """`git archive` writes the commit as a comment, and packs only what git tracks."""
    if _kind(archive) == "zip":
        with zipfile.ZipFile(archive) as zipped:
            comment = zipped.comment.decode("latin-1")
    else:
        with tarfile.open(archive, f"r:{_kind(archive) or 'tar'}") as tar:  # type: ignore[call-overload]
            comment = tar.pax_headers.get("comment", "")
    return bool(re.fullmatch(r"[0-9a-f]{40,64}", comment))


def unpack(archive: Path, tree: Path, max_gib: int = MAX_SOURCE_GIB, marker: str = "") -> None:
    """Unpack into `tree`. Nothing is written outside its parent.

    A single top folder is dropped, unless it is part of `marker`, a file that the tree must have.
    """
    unpacked = tree.with_name("unpacked")
    unpacked.mkdir()
    _extract(archive, unpacked, max_gib)
    # macOS adds a hidden file beside each folder of a tar, and a folder of them to a zip.
    tops = [path for path in unpacked.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    single = len(tops) == 1 and not tops[0].is_symlink() and tops[0].is_dir()
    (tops[0] if single and not (unpacked / marker).is_file() else unpacked).rename(tree)
    shutil.rmtree(unpacked, ignore_errors=True)
