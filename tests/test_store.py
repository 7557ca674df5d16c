import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_forge.errors import DownloadError
from vllm_forge.store.download import download
from vllm_forge.store.sync import sync

BODY = bytes(range(256)) * 4096
SHA256 = hashlib.sha256(BODY).hexdigest()


def test_an_entry_is_made_once_even_by_rivals(context):
    made = []

    def make(folder):
        made.append(folder)
        time.sleep(0.2)
        (folder / "file").touch()

    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda _: os.listdir(context().store.entry("k", [1], make)), range(3))  # noqa: PTH208
    assert list(found) == [["file"]] * 3
    assert len(made) == 1


def test_a_half_made_entry_does_not_count(context):
    store = context().store
    store.place("k", [1]).mkdir(parents=True)
    (store.place("k", [1]) / "left by a killed run").touch()
    with pytest.raises(ZeroDivisionError):
        store.entry("k", [1], lambda _: 1 / 0)
    assert not store.has("k", [1])
    assert list(store.entry("k", [1], lambda _: None).iterdir()) == []


@pytest.fixture
def get(context, server):
    (server.root / "file").write_bytes(BODY)
    return lambda sha256=SHA256, url=server.url: download(
        context().store, "file", sha256, lambda: f"{url}/file", lambda done, total: None
    )


@pytest.mark.parametrize("resumes", [True, False])
def test_a_download_survives_a_503_and_a_dropped_connection(get, server, resumes):
    server.faults, server.resumes = [503, "drop"], resumes
    assert get().read_bytes() == BODY
    assert server.requests[-1] == ("/file", f"bytes={len(BODY) // 2}-")
    get()
    assert len(server.requests) == 3


def test_other_bytes_are_refused_and_not_kept(get, server, tmp_path):
    with pytest.raises(DownloadError, match=SHA256):
        get("0" * 64, server.protect("me", "s3cret"))
    assert list((tmp_path / "cache").rglob("file")) == []


def test_sync_touches_only_what_changed(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    for name in ("same", "edited", "removed"):
        (source / name).write_text("one")
    sync(source, target)
    (target / "generated").touch()
    for path in target.iterdir():
        os.utime(path, (1, 1))
    (source / "edited").write_text("two")
    os.utime(source / "edited", (1, 1))
    (source / "removed").unlink()
    (target / "left by a patch").touch()
    sync(source, target, keep=["generated"])
    untouched = {path.name: path.stat().st_mtime == 1 for path in target.iterdir()}
    assert untouched == {"same": True, "edited": False, "generated": True}
    assert (target / "edited").read_text() == "two"


@pytest.mark.parametrize("left", [BODY[:100], b"other bytes"], ids=["a start", "damaged"])
def test_a_download_goes_on_from_an_earlier_run(get, server, context, left):
    part = context().store.place("downloads", ["file", SHA256]).with_suffix(".part")
    part.parent.mkdir(parents=True)
    part.write_bytes(left)
    assert get().read_bytes() == BODY
    assert server.requests[0][1] == f"bytes={len(left)}-"


def test_an_entry_without_its_record_is_made_again(context):
    def make(folder):
        (folder / "file").write_text("right")

    folder = context().store.entry("locks", 1, make)
    (folder / "file").write_text("wrong")
    folder.with_suffix(".files").unlink()
    assert (context().store.entry("locks", 1, make) / "file").read_text() == "right"
