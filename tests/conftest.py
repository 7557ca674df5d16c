import dataclasses
import functools
import io
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import invoke
import pytest
from hypothesis import settings as hypothesis_settings
from support import installs, results, tiny_vllm
from support.listed import listed_stack
from support.loopback import Server
from support.sources import FILES, PIN
from support.wheels import library

from vllm_forge import pipeline, redaction, settings
from vllm_forge.backends.cpu import request
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.backends.cpu.schema import Steering
from vllm_forge.cli import program
from vllm_forge.cli.terminal import Plain
from vllm_forge.context import Context
from vllm_forge.envs import toolchain as toolchains
from vllm_forge.matrix import catalog
from vllm_forge.matrix.schema import Archive
from vllm_forge.sources import deps, listing, origin, tree
from vllm_forge.store.download import download

ROOT = Path(__file__).resolve().parents[1]
REAL_RESULT = Path(os.environ.get("FORGE_TEST_RESULT", "")).absolute()
# Read before the tests hide the user's settings from the code under test.
USERS = settings.load({"ascend_index": "none"})
MIRRORS = {
    name: os.environ[name]
    for name in ("VLLM_FORGE_INDEX_URL", "VLLM_FORGE_CONDA_CHANNEL")
    if name in os.environ
}

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "toolchain" in marks and "quick" not in marks:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty working folder and cache, and no reaching for PyTorch's index or Huawei's."""
    for name in list(os.environ):
        if name.startswith((settings.PREFIX, "GITHUB_")) and name not in MIRRORS:
            monkeypatch.delenv(name)
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_FORGE_TORCH_INDEX", "none")
    monkeypatch.setenv("VLLM_FORGE_ASCEND_INDEX", "none")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def users_cache(monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(USERS.cache))


@pytest.fixture
def context():
    return lambda **flags: Context(settings.load(flags), Plain())


def sharing_downloads(cache, *more):
    """A cache of the tests' own, which shares its downloads, and `more`, with the user's."""
    for shared in ("downloads", "uv", *more):
        (USERS.cache / shared).mkdir(parents=True, exist_ok=True)
        (cache / shared).symlink_to(USERS.cache / shared)
    return cache


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory):
    """One for each worker. All use the same unpacked compilers, so no test may harm those."""
    return sharing_downloads(tmp_path_factory.mktemp("warm cache"), "conda")


@pytest.fixture(scope="session")
def other_cache(tmp_path_factory):
    """As on another machine: deeper, and reached through a link."""
    folder = tmp_path_factory.mktemp("other")
    (folder / "deeper/cache").mkdir(parents=True)
    (folder / "link").symlink_to(sharing_downloads(folder / "deeper/cache"))
    return folder / "link"


@pytest.fixture(scope="session")
def ascend_cache(tmp_path_factory):
    """Without a space in its path, which the plugin's scripts cannot take."""
    return sharing_downloads(tmp_path_factory.mktemp("ascend"), "conda")


@pytest.fixture(scope="session")
def plugin_source(ascend_cache):
    """The real source of a listed plugin release."""
    ctx = Context(USERS.model_copy(update={"cache": ascend_cache}), Plain())

    def get(version):
        pinned = listed_stack(version).source
        source = tree.Source(listing.fetch(ctx, "vllm-ascend", pinned), pinned.sha256)
        return tree.prepare(ctx, source, []).path

    return get


@pytest.fixture(scope="session")
def warm(warm_cache):
    return Context(USERS.model_copy(update={"cache": warm_cache}), Plain())


@pytest.fixture(scope="session")
def toolchain(warm):
    return toolchains.prepare(warm, catalog.platforms()["x86_64"])


@pytest.fixture(scope="session")
def arm_toolchain(warm):
    return toolchains.prepare(warm, catalog.platforms()["aarch64"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, toolchain, arm_toolchain):
    """A tiny vLLM's source, and a password-protected index of it and of torch."""
    folder = tmp_path_factory.mktemp("tiny")
    with Server(folder / "served") as server:
        file = tiny_vllm.source_archive(folder)
        source = Archive(file=file.name, sha256=server.offer("cpu", "vllm", file), size=1)
        for each in (toolchain, arm_toolchain):
            server.offer("cpu", "torch", tiny_vllm.torch_wheel(folder, each))
        yield source, server.protect("me", "s3cret/@") + "/cpu"


@pytest.fixture
def tiny_index(tiny, monkeypatch):
    """The command line takes the tiny torch."""
    monkeypatch.setenv("VLLM_FORGE_TORCH_INDEX", tiny[1])


@pytest.fixture
def build(context, warm_cache, tiny):
    """Run the pipeline on the tiny vLLM."""
    source, index = tiny

    def run(pins=None, **options):
        defaults = {"target": "cpu-x86", "isa": "avx2", "smoke": "audit", "jobs": 1}
        defaults["vllm"] = "0.35.0"  # the tiny archive's
        ctx = run.ctx = context(cache=warm_cache, torch_index=index, **defaults | options)
        url = f"{index}/vllm/{source.file}"
        download(ctx.store, source.file, source.sha256, lambda: url, lambda *_: None)
        asked = request.from_settings(ctx.settings, ctx.host)
        pins = pins or asked.release.targets[asked.target.name].deps
        steering = Steering(patches=(), deps=pins)
        changes = {"source": source, "targets": {asked.target.name: steering}}
        asked = dataclasses.replace(asked, release=asked.release.model_copy(update=changes))
        return pipeline.build(ctx, CpuJob(ctx, asked))

    return run


@pytest.fixture(scope="session")
def plain_library(tmp_path_factory, toolchain):
    return library(toolchain, tmp_path_factory.mktemp("library"), "int f() { return 1; }")


@pytest.fixture
def make_result(context, plain_library):
    def run(version="0.35.0+cpu.avx2", out="dist", **options):
        return results.publish(context().store, out, plain_library.read_bytes(), version, **options)

    return run


@pytest.fixture
def small_fork(tmp_path):
    tiny_vllm.write(tmp_path / "fork", FILES)
    return tmp_path / "fork"


@pytest.fixture(params=["--source", "--plugin", "--dep"])
def taken(request, context):
    """The folder that a build reads."""

    def run(given):
        ctx = context()
        if request.param == "--dep":
            if str(given).startswith("file:"):
                pytest.skip("--dep takes no URL")
            return deps.fetch(ctx, deps.locate(ctx, "acl", PIN, Path(given).absolute())).path
        project = "vllm" if request.param == "--source" else "vllm-ascend"
        found = origin.own(ctx, project, str(given), request.param)
        return tree.prepare(ctx, found.fetch(ctx), []).path

    return run


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "served") as running:
        yield running


def runner(*command):
    def run(*words):
        return subprocess.run([*command, *map(str, words)], capture_output=True, text=True)

    run.command = command
    return run


def in_this_process(main, *command):
    """Much quicker than `runner`. Its `command` is for a test that needs a real process."""

    def run(*words):
        argv, out, err = list(map(str, (*command, *words))), io.StringIO(), io.StringIO()
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch.multiple(sys, argv=argv, dont_write_bytecode=sys.dont_write_bytecode),
            mock.patch.object(signal, "signal"),
            mock.patch.object(redaction, "_known", frozenset()),
            mock.patch.object(catalog, "_bundled_locks", None),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        return subprocess.CompletedProcess(argv, ended.value.code, out.getvalue(), err.getvalue())

    run.command = command
    return run


@pytest.fixture
def forge():
    return in_this_process(program.main, Path(sys.executable).with_name("vllm-forge"))


@pytest.fixture
def forge_process(forge):
    """For a hub's client, which reads its variables only when it is imported."""
    return runner(*forge.command)


@pytest.fixture(params=["vllm-forge", "invoke"])
def either(request, forge):
    """Each of the two entry points."""
    if request.param == "invoke":
        command = Path(sys.executable).with_name("invoke"), "--search-root", ROOT
        return in_this_process(invoke.Program().run, *command)
    return forge


@pytest.fixture(scope="session")
def real_prefix(tmp_path_factory):
    """An installation of the real result, with the extra for speech."""
    prefix = tmp_path_factory.mktemp("real") / "vllm-env"
    env = os.environ | {"VLLM_FORGE_CACHE": str(USERS.cache), "VLLM_FORGE_TORCH_INDEX": "none"}
    words = ("install", REAL_RESULT, "--prefix", prefix, "--extra", "audio")
    subprocess.run([sys.executable, "-m", "vllm_forge", *words], env=env, check=True)
    yield prefix
    shutil.rmtree(prefix)


@pytest.fixture
def small_result(server, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"{server.url}/simple")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return functools.partial(installs.result, server)


@pytest.fixture
def install(forge):
    def run(result, *words, code=0):
        done = forge("install", result, *words)
        assert done.returncode == code, done.stderr
        if code == 0:
            assert subprocess.check_output([installs.PREFIX / "bin/vllm"]) == b"served\n"
        return done.stderr

    return run
