"""The plugin's real source: what it pins, and its own build as far as it goes without CANN."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cann as stand_in
from support import tiny_vllm
from support.cann import ARCH
from support.listed import listed_stack
from uv import find_uv_bin

from vllm_forge import process
from vllm_forge.backends import common
from vllm_forge.backends.ascend import recipe, request
from vllm_forge.backends.ascend import schema as ascend
from vllm_forge.backends.ascend.compile import compile_cache, kernels
from vllm_forge.backends.ascend.releases import pins, plugin
from vllm_forge.commands.build import open_job
from vllm_forge.envs import python, uv
from vllm_forge.errors import BuildError, RequestError
from vllm_forge.matrix import catalog

pytestmark = pytest.mark.toolchain
PATCH = """--- a/vllm_ascend/added.py
+++ b/vllm_ascend/added.py
@@ -0,0 +1 @@
+ADDED = True
""".replace("a/vllm_ascend/added.py", "/dev/null")


@pytest.fixture
def fork(plugin_source):
    """A checkout with just the files that hold its pins."""
    names = ("CMakeLists.txt", "Dockerfile", "requirements.txt", "csrc/build_aclnn.sh")
    for name in (*names, "setup.py", "vllm_ascend/__init__.py"):
        Path("fork", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(plugin_source("0.23.0") / name, Path("fork", name))
    return Path("fork").absolute()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def own_deps(version):
    """Each third-party source as a folder that holds only its marker."""
    for name, pin in listed_stack(version).deps.items():
        stand_in.write(Path(name, pin.marker), name)
        yield f"{name}={name}"


@pytest.mark.parametrize("listed", ascend.stacks(), ids=lambda listed: listed.stack.plugin)
def test_a_listed_stack_is_what_its_source_pins(plugin_source, listed):
    tree, stack = plugin_source(listed.stack.vllm), listed.stack
    assert pins.read(tree) == stack
    assert pins.third_party(tree) == listed.deps
    for arch in ("x86_64", "aarch64"):
        locked = uv.pins(catalog.tested_lock("ascend", stack.plugin, arch).read_text())
        assert locked["torch"].version == stack.torch
        beside_cuda = stack.torch_npu.replace("post7", "post4")
        assert locked["torch-npu"].version == (beside_cuda if arch == "x86_64" else stack.torch_npu)
        assert all(catalog.python_lock(minor, arch).packages for minor in stack.pythons)


@given(
    st.dictionaries(
        st.from_regex(r"ascend[0-9a-z_]{1,6}", fullmatch=True),
        st.sets(st.from_regex(r"[a-z][a-z0-9_]{0,9}", fullmatch=True), min_size=1),
    ),
    st.booleans(),
)
def test_operators_are_read_in_both_of_upstreams_forms(wanted, as_array):
    script = 'if true; then\n    # CUSTOM_OPS="old"\n    # SOC_ARG="ascend310p"\n'
    for folder, names in wanted.items():
        array = (
            "CUSTOM_OPS_ARRAY=(\n" + "".join(f'   "{name}" # a (note)\n' for name in names) + ")"
        )
        listed = array if as_array else f'CUSTOM_OPS="{";".join(names)};"'
        script += f'elif true; then\n    {listed}\n    SOC_ARG="{folder}"\n'
    assert {k: set(v) for k, v in pins.operators(script + "fi\n").items()} == wanted


def test_a_checkout_without_its_submodule_gets_the_commit_that_it_names(fork, plugin_source):
    shutil.copy(plugin_source("0.23.0") / ".gitmodules", fork)
    assert pins.third_party(fork)["catlass"].commit.startswith("41bf90da")


def test_a_fork_saved_on_windows_pins_the_same(fork):
    clean = pins.read(fork)
    for path in filter(Path.is_file, fork.rglob("*")):
        path.write_text(path.read_text().rstrip("\n"), encoding="utf-8-sig", newline="\r\n")
    assert pins.read(fork) == clean
    assert (clean.plugin, clean.cann, clean.torch_npu) == ("0.23.0", "9.1.0", "2.10.0.post4")


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("requirements.txt", "torch-npu==2.10.0.post4", "torch-npu==2.9.0", "does not go with"),
        ("requirements.txt", "==2.10.0", "==2.11.0", "CMakeLists.txt demands 2.10.0"),
        ("requirements.txt", "torch==2.10.0", "torch", "does not pin"),
        ("requirements.txt", "einops", "ein ops", "Cannot read"),
        ("Dockerfile", "VLLM_TAG=v0.23.0", "VLLM_TAG=main", "in place of a version"),
        ("csrc/build_aclnn.sh", "SOC_ARG", "CHIP", "lists no operators"),
    ],
)
def test_a_fork_whose_pins_do_not_match_is_refused(fork, name, old, new, named):
    edit(fork / name, old, new)
    with pytest.raises(RequestError, match=named):
        pins.read(fork)


def test_a_fork_is_planned_by_its_own_pins(forge, fork, tmp_path):
    edit(fork / "Dockerfile", "cann:9.1.0", "cann:9.2.0")
    words = ("plan", "--target", "ascend-a3", "--json", "--cann")
    cann = stand_in.install(tmp_path / "Ascend", "9.2.0", ops="A3")
    first = json.loads(forge(*words, cann, "--plugin", fork).stdout)
    assert first["plugin"]["cann"] == "9.2.0"
    assert re.search(r"-plugin0\.23\.0\+p[0-9a-f]{8}$", first["path"])
    zipped = shutil.make_archive("fork", "zip", ".", "fork")
    named = json.loads(forge(*words, cann, "--plugin", zipped, "--local-version=acme.3").stdout)
    assert named["plugin"] == first["plugin"] | {"version": "0.23.0+acme.3"}
    assert forge(*words, cann, "--plugin", fork, "--vllm", "0.18.0").returncode == 2


def test_a_fork_with_a_stale_tag_takes_the_release_of_its_dockerfile(context, fork, capsys):
    git = ("git", "-C", fork, "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for words in ("init -q", "add .", "commit -qm fork", "tag v0.7.3"):
        subprocess.run([*git, *words.split()], check=True)
    ctx = context(target="ascend-a3", plugin=str(fork))
    chosen = plugin.identify(ctx, request.from_settings(ctx.settings, ctx.host))
    assert chosen.stack.plugin == str(chosen.origin.version) == "0.23.0"
    assert chosen.origin.revision.clean
    assert "vllm-ascend 0.7.3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "target", "soc_version", "folder", "count"),
    [
        ("0.23.0", "ascend-910b", "ascend910b1", "ascend910b", 39),
        ("0.23.0", "ascend-a3", "ascend910_9391", "ascend910_93", 42),
        ("0.23.0", "ascend-310p", "ascend310p1", "ascend310p", 4),
        ("0.23.0", "ascend-950", "ascend950dt_9582", "ascend950", 23),
        ("0.18.0", "ascend-910b", "ascend910b1", "ascend910b", 13),
        ("0.18.0", "ascend-a3", "ascend910_9391", "ascend910_93", 19),
    ],
)
def test_the_first_cmake_call(
    context, ascend_cache, tmp_path, monkeypatch, version, target, soc_version, folder, count
):
    listed = listed_stack(version)
    root = stand_in.install(
        tmp_path / "Ascend", listed.stack.cann, ops=ascend.targets()[target].ops_word
    )
    Path("added.patch").write_text(PATCH)
    options = {"cann": str(root), "dep": list(own_deps(version)), "plugin_patch": ["added.patch"]}
    ctx = context(cache=ascend_cache, target=target, vllm=version, jobs=3, **options)
    job = open_job(ctx)[1]
    sources = job.patch(job.fetch())
    # setup.py needs no more than these up to that call.
    venv = common.build_tools(ctx, python.provide(ctx, job.plan.python))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SOC_VERSION", "910b")
    users = {"CPLUS_INCLUDE_PATH": "/mine", "C_COMPILER": "gcc", "VLLM_BATCH_INVARIANT": "0"}
    for name, value in users.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COMPILE_CUSTOM_KERNELS", "0")
    with pytest.raises(BuildError, match="this CANN is a stand-in"):
        kernels.wheel(ctx, job.plan, sources, job.plan.kernels, venv, cuda_torch=True)

    call, home = stand_in.cmake_call(root), root / "cann"
    defines = dict(word[2:].split("=", 1) for word in call["argv"] if word.startswith("-D"))
    assert defines["ASCEND_COMPUTE_UNIT"].rstrip(";") == folder
    assert defines["CUSTOM_ASCEND_CANN_PACKAGE_PATH"] == str(home)
    operators = sorted(filter(None, defines["ASCEND_OP_NAME"].split(";")))
    assert (operators, len(operators)) == (list(job.plan.operators), count)
    env, tree = call["env"], Path(call["cwd"]).parents[1]
    assert (env["SOC_VERSION"], env["COMPILE_CUSTOM_KERNELS"]) == (soc_version, "1")
    assert users.items() <= env.items()
    assert (env["MAX_JOBS"], env["ATB_HOME_PATH"]) == ("3", "atb/cxx_abi_1")
    assert env["LD_LIBRARY_PATH"] == f"{home}/lib64:{home}/{ARCH}-linux/devlib"
    assert Path(shutil.which("python3", path=env["PATH"])).parent == venv.bin
    assert env["SETUPTOOLS_SCM_PRETEND_VERSION"].startswith(f"{version}+p")
    assert (tree / "vllm_ascend/added.py").is_file()
    assert "safe" in Path(env["GIT_CONFIG_GLOBAL"]).read_text()
    assert not (tmp_path / ".gitconfig").exists()
    for pin in listed.deps.values():
        if pin.place.endswith(".tar.gz"):
            with tarfile.open(tree / pin.place) as tar:
                assert any(name.partition("/")[2] == pin.marker for name in tar.getnames())
        else:
            assert (tree / pin.place / pin.marker).is_file()


def test_host_code_goes_through_the_compile_cache_and_device_code_does_not(
    context, warm, ascend_cache, tmp_path, capsys
):
    tools = common.build_tools(warm, python.provide(warm, python.choose(warm, ["3.12"])))
    ctx, calls = context(cache=ascend_cache, compile_cache="store"), tmp_path / "calls"
    device = tmp_path / "bisheng"
    stand_in.write(device, f'#!/bin/sh\necho "$CCACHE_DIR$*" >> {calls}\nexec gcc "$@"\n')
    lists = "cmake_minimum_required(VERSION 3.16)\nproject(p C CXX)\nadd_library(p host.cpp npu.c)"
    for hits in (0, 2):
        with ctx.store.scratch() as folder, compile_cache.variables(ctx, folder, "GCC") as caching:
            files = {"CMakeLists.txt": lists, "host.cpp": "int host;", "npu.c": "int npu;"}
            tiny_vllm.write(folder, files)
            env = process.environment(path=[tools.bin]) | caching
            configure = ["cmake", "-Bbuild", f"-DCMAKE_C_COMPILER={device}"]
            for argv in (configure, ["cmake", "--build", "build"]):
                subprocess.run(argv, env=env, cwd=folder, check=True)
        # The second file is CMake's own test of the compiler.
        assert f"compile cache: {hits} of 2 files found" in capsys.readouterr().err
    compiles = [line for line in calls.read_text().splitlines() if line.endswith("/npu.c")]
    assert [line[0] for line in compiles] == ["-", "-"]


def test_a_cuda_torch_is_found_without_its_own_config(warm, tmp_path):
    stand_in.write(Path("torch/share/cmake/Torch/TorchConfig.cmake"), 'message(FATAL_ERROR "CUDA")')
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(plugin NONE)\n"
        f"list(APPEND CMAKE_PREFIX_PATH {tmp_path}/torch/share/cmake)\n"
        'find_package(Torch REQUIRED)\nmessage(STATUS "${TORCH_INCLUDE_DIRS}")\n'
    )
    tools = common.build_tools(warm, python.provide(warm, python.choose(warm, ["3.12"])))
    env = {"PATH": str(tools.bin), "FORGE_TORCH_ROOT": str(tmp_path / "torch")}

    def configure(folder, **more):
        argv = [tools.bin / "cmake", "-GNinja", "-S.", f"-B{folder}"]
        return subprocess.run(argv, env=env | more, capture_output=True, text=True)

    assert "CUDA" in configure("plain").stderr
    assert (
        f"{tmp_path}/torch/include;" in configure("ours", Torch_ROOT=recipe.FOLDER / "torch").stdout
    )


def test_the_containerfile_runs_this_toolkit_on_the_users_files(forge, fork, tmp_path):
    patch = Path('my "own" $(patch).patch')
    patch.write_text(PATCH)
    words = ("--target", "ascend-310p", "--plugin", fork, "--plugin-patch", patch, "--json")
    made = json.loads(forge("containerfile", *words, "--python", "3.11").stdout)
    folder = Path(made["path"])
    assert shlex.split(made["command"])[-1] == str(folder)
    text = (folder / "Containerfile").read_text()
    assert "FROM quay.io/ascend/cann:9.1.0-310p-ubuntu22.04-py3.12 AS build" in text
    program, task, *options = json.loads(re.search(r'(?m)^ +(\[".*)$', text)[1])
    assert (task, "--kernels=source" in options) == ("build", True)

    for command in (
        ["venv", "-p", sys.executable, "venv"],
        ["pip", "install", "-p", "venv", re.search(r"toolkit/.*whl", text)[0]],
    ):
        subprocess.run([find_uv_bin(), "-q", *command], cwd=folder, check=True)
    cann = stand_in.install(tmp_path / "Ascend", ops="310p")
    argv = [program, "plan", *options, "--cann", cann, "--json"]
    inside = json.loads(subprocess.run(argv, cwd=folder, capture_output=True).stdout)
    outside = json.loads(forge("plan", *words, "--python", "3.11", "--cann", cann).stdout)
    assert inside["wheels"] == outside["wheels"]


def test_the_containerfile_of_a_listed_stack_starts_from_upstreams_build_image(forge):
    made = json.loads(forge("containerfile", "--target", "ascend-a3", "--json").stdout)
    assert made["image"] == "quay.io/ascend/manylinux:9.1.0-a3-manylinux_2_34-py3.12"
    assert forge("containerfile", "--target", "cpu-x86").returncode == 2
