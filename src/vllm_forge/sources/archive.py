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

_ZIP_UTF8 = 0x800
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, struct.error),
    *(EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError),
)
_NOT_THE_HOSTS = (
    *(None, errno.EEXIST, errno.EINVAL, errno.EISDIR),
    *(errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR),
)
"""gzip and bz2 report damage as an OSError without a number. The others come of members' names."""
_NO_LINKS = "Pack it again with the real files in place of links, as `tar -h` does."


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


def _untar(archive: Path, folder: Path, max_gib: int) -> None:
    with tarfile.open(archive) as tar:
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


def _unzip(archive: Path, folder: Path, max_gib: int) -> None:
    """zipfile itself would drop modes, and write a link as a file that holds the target's name."""
    links = {}
    with zipfile.ZipFile(archive) as zipped:
        items = zipped.infolist()
        _refuse_if_huge(archive, (item.file_size for item in items), max_gib)
        _correct_names(items)
        for item in items:
            if not item.filename or b"PK\1\2" in item.comment:  # a wrong length hides members
                raise zipfile.BadZipFile("its list of files is wrong")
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
    try:
        (_untar if tarfile.is_tarfile(archive) else _unzip)(archive, folder, max_gib)
    except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError) as error:
        cause = f"{error.tarinfo.name} is a link to {error.tarinfo.linkname}, outside the archive"
        raise _refusal(archive, cause, _NO_LINKS) from error
    except tarfile.FilterError as error:
        raise _refusal(archive, str(error), "Pack it again without that file.") from error
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in _NOT_THE_HOSTS:
            raise
        cause = f"it is cut off, damaged, or not a tar or zip archive that we can read ({error})"
        raise _refusal(archive, cause, "Get it again, or unpack it and name the folder.") from error


def is_from_git(archive: Path) -> bool:
    """`git archive` writes the commit as a comment, and packs only what git tracks."""
    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            comment = zipped.comment.decode("latin-1")
    else:
        with tarfile.open(archive) as tar:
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
