"""Work that runs beside the compile, with real children."""

import os
import sys
import threading
from pathlib import Path

import pytest
from support.runs import until

from vllm_forge import process
from vllm_forge.background import in_background
from vllm_forge.context import Failure
from vllm_forge.errors import BuildError, CheckError, DownloadError

ENDLESS = "import os, time; os.symlink(str(os.getpid()), 'pid'); time.sleep(900)"


def run(ctx, code, error=BuildError):
    failure = Failure(error, "It failed.", "Try again.")
    ctx.run([sys.executable, "-c", code], failure, env=process.environment())


def fail(ctx, error):
    until(Path("pid").is_symlink, "the other child")
    run(ctx, "raise SystemExit('error: the real' + ' cause')", error)


def has_ended():
    try:
        os.kill(int(Path("pid").readlink().name), 0)
    except ProcessLookupError:
        return True
    return False


def test_both_run_at_once_and_their_lines_do_not_mix(context):
    ctx, both = context(), threading.Barrier(2, timeout=60)

    def work(own, word):
        for number in range(2):
            both.wait()
            run(own, f"print('{word}', {number})")

    with in_background(ctx, lambda own: work(own, "side")) as wait:
        work(ctx, "main")
        wait()
    lines = [line for line in ctx.log.path.read_text().splitlines() if line[0] != "$"]
    assert lines == ["main 0", "main 1", "side 0", "side 1"]


def test_a_failure_beside_the_main_work_stops_it_and_ends_the_log(context):
    ctx = context()
    with (
        pytest.raises(DownloadError, match="the real cause"),
        in_background(ctx, lambda own: fail(own, DownloadError)),
    ):
        run(ctx, ENDLESS)
    assert has_ended()
    assert ctx.log.path.read_text().endswith("the real cause\n")


def test_a_failure_of_the_main_work_stops_the_other_and_leaves_no_half_entry(context):
    ctx = context()
    with (
        pytest.raises(BuildError, match="the real cause"),
        in_background(ctx, lambda own: own.store.entry("venvs", 1, lambda _: run(own, ENDLESS))),
    ):
        fail(ctx, BuildError)
    assert has_ended()
    assert not ctx.store.place("venvs", 1).exists()


def test_a_bad_wheel_does_not_discard_what_was_installed_beside_it(context):
    ctx = context()
    with (
        pytest.raises(CheckError),
        ctx.store.discarding_on(CheckError),
        in_background(ctx, lambda own: own.store.entry("venvs", 1, lambda _: None)) as wait,
    ):
        ctx.store.entry("compiled", 1, lambda _: None)
        wait()
        raise CheckError("The wheel is bad.", "Correct it.")
    assert (ctx.store.has("venvs", 1), ctx.store.has("compiled", 1)) == (True, False)
