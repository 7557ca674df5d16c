"""An archive gives the whole source, or a refusal that names the cause."""

import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.sources import FILES, GBK, content, given_as

from vllm_forge.errors import RequestError
from vllm_forge.sources import archive, snapshot

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


def tar_bytes():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, text in FILES.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def zip_bytes(files=FILES, method=zipfile.ZIP_DEFLATED, **fields):
    """`fields` go into the list of files, as another program would have written them."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        for name, text in files.items():
            zipped.writestr(item := zipfile.ZipInfo(name), text, method)
            for field, value in fields.items():
                setattr(item, field, value)
    return buffer.getvalue()


def flipped(data, at, mask=1):
    changed = bytearray(data)
    changed[at] ^= mask
    return bytes(changed)


TAR = tar_bytes()
GZ = gzip.compress(TAR, mtime=0)
DAMAGED = "cut off, damaged"
BAD = {
    "gzip checksum": (flipped(GZ, -6), "CRC check failed"),
    "gzip length": (flipped(GZ, -2), "Incorrect length"),
    "gzip without its end": (GZ[:-8], DAMAGED),
    "gzip cut early": (GZ[:30], DAMAGED),
    "gzip of no tar": (gzip.compress(b"text" * 500), "not a tar or zip archive"),
    "bz2 without its end": (bz2.compress(TAR + bytes(1 << 20))[:-4], DAMAGED),
    "xz without its end": (lzma.compress(TAR)[:-4], DAMAGED),
    "tar cut between files": (TAR[:3072], "ends a tar archive is missing"),
    "tar cut in a header": (TAR[:3100], DAMAGED),
    "tar with a damaged header": (flipped(TAR, 3072), "more data after"),
    "two tars in one": (TAR * 2, "more data after"),
    "zip checksum": (zip_bytes(CRC=1), "Bad CRC-32"),
    "zip cut": (zip_bytes()[:-30], DAMAGED),
    "zip encrypted": (zip_bytes(flag_bits=1), "setup.py.* is encrypted"),
    "zip Deflate64": (zip_bytes(compress_type=9), "method is not supported"),
    "zip with a file for a folder": (zip_bytes(FILES | {"setup.py/a": ""}), "Not a directory"),
    "zip with a long name": (zip_bytes({"a" * 300: ""}), "name too long"),
    "zstd": (b"\x28\xb5\x2f\xfd" + bytes(20), "not a tar or zip archive"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused_with_its_cause(taken, case):
    data, cause = BAD[case]
    Path("given").write_bytes(data)
    with pytest.raises(RequestError, match=f"Cannot unpack .*given: .*{cause}"):
        taken("given")


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zip", "stored zip"])
@pytest.mark.slow
def test_any_cut_or_changed_byte_gives_the_whole_source_or_a_refusal(tmp_path, kind):
    methods = {"zip": zipfile.ZIP_DEFLATED, "stored zip": zipfile.ZIP_STORED}
    data = zip_bytes(method=methods[kind]) if kind in methods else COMPRESSORS[kind](TAR)
    masks = random.Random(0)
    changed = [flipped(data, at, masks.randrange(1, 256)) for at in range(len(data))]
    for each in (data, *changed, *(data[:end] for end in range(0, len(data), 3))):
        Path("given").write_bytes(each)
        (entry := tmp_path / "entry").mkdir()
        try:
            archive.unpack(Path("given"), entry / "tree")
            snapshot.Walk(entry / "tree", "given", tmp_path)  # no checksum covers a zip's modes
        except RequestError:
            assert each != data
        else:
            assert content(entry / "tree") == FILES
        shutil.rmtree(entry)


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_an_archive_from_a_parallel_compressor_is_whole(taken, kind):
    Path("given").write_bytes(b"".join(map(COMPRESSORS[kind], (TAR[:2048], TAR[2048:]))))
    assert content(taken("given")) == FILES


@pytest.mark.parametrize(
    "words",
    [
        "cpu-x86 --source cut.tar.gz",
        "cpu-aarch64 --onednn source --dep acl=cut.tar.gz",
        "ascend-910b --plugin cut.tar.gz",
        "cpu-x86 --bundle cut.tar.gz",
    ],
)
def test_every_option_refuses_a_cut_archive_as_a_bad_request(forge, words):
    Path("cut.tar.gz").write_bytes(GZ[:30])
    task = ["containerfile"] if "--plugin" in words else ["plan", "--offline"]  # needs no CANN
    done = forge(*task, "--target", *words.split())
    assert (done.returncode, DAMAGED in done.stderr) == (2, True), done.stderr


def test_a_zip_from_windows_powershell_has_its_folders(taken):
    files = {"top\\" + name.replace("/", "\\"): text for name, text in FILES.items()}
    Path("given").write_bytes(zip_bytes(files, create_system=0))
    assert content(taken("given")) == FILES


@pytest.mark.parametrize("name", ["源码", GBK], ids=["utf-8", "gbk"])
def test_a_name_in_a_zip_keeps_its_bytes(taken, name):
    stand_in = "x" * len(raw := os.fsencode(name))
    data = zip_bytes(FILES | {f"docs/{stand_in}": "text"})
    Path("given").write_bytes(data.replace(stand_in.encode(), raw))
    assert content(taken("given")) == FILES | {f"docs/{name}": "text"}


def test_a_zip_keeps_what_is_executable(taken, small_fork):
    (small_fork / "setup.py").chmod(0o755)
    assert (taken(given_as("zip", small_fork)) / "setup.py").stat().st_mode & 0o100
