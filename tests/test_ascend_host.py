"""Finding CANN and the NPUs, and what follows from them for a request."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cann as stand_in
from support.cann import ARCH

from vllm_forge import process
from vllm_forge.backends.ascend import schema as ascend
from vllm_forge.backends.ascend.backend import BACKEND
from vllm_forge.backends.ascend.host import cann, npus
from vllm_forge.backends.ascend.host.hardware import Device
from vllm_forge.backends.ascend.releases import published, stacks
from vllm_forge.envs import uv
from vllm_forge.errors import HostError
from vllm_forge.installing.installation import Installation
from vllm_forge.serving import launch

A2 = ("--target", "ascend-910b")
OTHER_ARCH = "aarch64" if ARCH == "x86_64" else "x86_64"
without_cann = pytest.mark.skipif(cann.find(ARCH) is not None, reason="this host has CANN")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "Ascend"


def test_npu_smi_of_each_product():
    text = stand_in.table(
        (4, 0, "910B4", "0    / 0          26838/ 32768"),
        (1536, 0, "310P3", "1596 / 44280"),
        (1536, 1, "310P3", "16302/ 43693"),
        (0, 1, "Ascend910", "0    / 0          3195 / 65536"),
    )
    found = [(n.card, n.chip, n.name, n.memory_mib) for n in npus.parse(text)]
    assert found == [
        (4, 0, "910B4", 32768),
        (1536, 0, "310P3", 44280),
        (1536, 1, "310P3", 43693),
        (0, 1, "Ascend910", 65536),
    ]
    assert npus.parse(text.replace("\n", "\r\n")) == npus.parse(text)
    assert npus.parse(stand_in.TABLE_OF_A_950) == [
        npus.Npu(3, 0, "Ascend950PR", "OK", 131072, 5000)
    ]
    assert npus.parse("dcmi module initialize failed. ret is -8005") == []


@given(
    st.lists(
        st.tuples(
            st.integers(0, 99999),
            st.integers(0, 7),
            st.from_regex(r"[A-Za-z0-9_-]{1,12}", fullmatch=True),
            st.integers(0, 999999),
        )
    ),
    st.text(),
)
def test_npu_smi_rows_survive_any_banner(chips, banner):
    text = stand_in.table(*((card, chip, name, f"7/ {size}") for card, chip, name, size in chips))
    found = npus.parse(f"{banner}\n{text}")
    assert [(n.card, n.chip, n.name, n.memory_mib) for n in found] == chips


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("910B1", "ascend-910b"),
        ("910B4-1", "ascend-910b"),
        ("Ascend910", "ascend-a3"),
        ("310P3", "ascend-310p"),
        ("A2G3", "ascend-910b"),
        ("Ascend950DT", "ascend-950"),
        ("910B", None),
        ("910ProB", None),
    ],
)
def test_a_chip_fits_one_target(name, target):
    device = Device([npus.Npu(0, 0, name, "OK", 1)], None)
    fitting = [t.name for t in ascend.targets().values() if not device.wrong_chip(t)]
    assert fitting == ([target] if target else [])


@pytest.mark.parametrize(
    ("found", "fits"),
    [
        ("8.5.1", True),
        ("8.5.2.alpha001", True),
        ("8.5.0", False),
        ("8.5.RC1", False),
        ("9.0.0-beta.2", False),
        ("unknown", False),
    ],
)
def test_which_cann_fits(found, fits):
    assert stacks.cann_fits(found, "8.5.1") == fits


@given(st.text())
def test_a_version_file_of_any_text_is_read(text):
    assert cann.parse_info(f'{text}\n Version = "9.1.0" \r\n')["version"] == "9.1.0"


@pytest.mark.parametrize("layout", ["cann", "ascend-toolkit/latest"])
def test_cann_is_found_however_it_is_named(root, layout, monkeypatch):
    home = stand_in.install(root, layout=layout) / layout
    found = cann.find(ARCH, root)
    assert found.home == home
    assert found.versions == {"cann": "9.1.0", "nnal": "9.1.0", "driver": "25.3.rc1"}
    assert cann.find(ARCH, home) == cann.find(ARCH, root / layout.split("/")[0]) == found
    with monkeypatch.context() as changed:
        changed.setenv("ASCEND_HOME_PATH", str(home))
        assert cann.find(ARCH) == found
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.setenv("HOME", str(root.parent))
    assert cann.find(ARCH) == found
    with pytest.raises(HostError, match=f"no CANN toolkit for {OTHER_ARCH}"):
        cann.find(OTHER_ARCH, root)


def test_the_environment_comes_from_huaweis_scripts(tmp_path):
    found = cann.find(ARCH, stand_in.install(tmp_path / "a $(folder)"))
    stand_in.write(found.home / "share/info/ascendnpu-ir/bin/set_env.sh", "export IR=yes\n")
    env = cann.environment(found, process.environment())
    assert env["IR"] == "yes"
    assert env["PATH"].startswith(f"{found.home}/bin:")
    assert env["ATB_HOME_PATH"] == "atb/cxx_abi_1"
    assert all(name.isidentifier() for name in env)
    found.script.write_text("echo broken >&2; false")
    with pytest.raises(HostError, match="broken"):
        cann.environment(found, process.environment())


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--vllm", "0.6.6.post1"], "the vllm-ascend plugin replaces"),
        (["--plugin", "0.7.3"], "`--vllm 0.23.0`"),
        (["--cann", "7.0"], "`--vllm 0.23.0`"),
        (["--vllm", "0.23.0", "--cann", "8.5.1"], "`--vllm 0.18.0`"),
        (["--vllm", "0.20.0"], "`--vllm 0.18.0`"),
        (["--vllm", "0.18.0", "--plugin", "0.23.0"], "is for vLLM 0.23.0, not 0.18.0"),
        (["--vllm", "0.18.0", "--python", "3.12"], "`--vllm 0.23.0`"),
        (["--python", "3.13"], "3.10, 3.11, 3.12"),
        (["--kernels", "prebuilt", "--glibc", "2.28"], "`--vllm 0.18.0`"),
        (["--arch", "arm"], "aarch64, x86_64"),
        (["--isa", "avx2"], "--isa does not apply"),
        (["--kernels", "none"], "'source' or 'prebuilt'"),
        (["--plugin", "absent"], "neither a release"),
        (["--local-version", "mycpu"], "CPU build"),
        (["--kernels", "prebuilt", "--plugin", "."], "have to be compiled"),
        (["--kernels", "prebuilt", "--dep", "json=."], "builds no library"),
    ],
)
def test_a_set_that_does_not_match_exits_2_and_leaves_nothing(forge, words, named):
    done = forge("build", *A2, *words)
    assert done.returncode == 2
    assert named in done.stderr
    assert list(Path().iterdir()) == []


@without_cann
@pytest.mark.parametrize(
    "words",
    [
        ["--target", "ascend-310p"],
        ["--target", "ascend-a3", "--plugin", "0.23.0.post1"],
        [*A2, "--kernels", "source"],
    ],
)
def test_without_cann_or_a_wheel_it_exits_3_before_any_download(forge, words):
    done = forge("build", *words)
    assert done.returncode == 3
    assert "hiascend.com" in done.stderr
    assert "containerfile --target" in done.stderr
    assert list(Path().iterdir()) == []


@without_cann
def test_auto_says_that_it_takes_the_published_wheel(forge):
    done = forge("plan", *A2, "--arch", "aarch64", "--cann", "8.5.1", "--json")
    plan = json.loads(done.stdout)
    assert "kernels: prebuilt" in done.stderr
    assert plan["wheels"] == [
        "vllm-0.18.0+empty-py3-none-any.whl",
        "vllm_ascend-0.18.0-cp311-cp311-manylinux_2_24_aarch64.whl",
    ]
    assert plan["path"].endswith("dist/ascend-910b/0.18.0+empty-aarch64-prebuilt")
    assert list(Path().iterdir()) == []


def test_auto_compiles_where_cann_is(forge, root, monkeypatch):
    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(root, '910B3')}:{os.environ['PATH']}")
    words = ("plan", *A2, "--cann", stand_in.install(root))
    plan = json.loads(forge(*words, "--json").stdout)
    assert plan["auto"]["kernels"] == "source"
    assert [dep["name"] for dep in plan["deps"]] == ["abseil", "json", "makeself", "protobuf"]
    assert "cann 9.1.0, nnal 9.1.0, driver 25.3.rc1, NPU 910B3" in forge(*words).stdout
    foreign = json.loads(forge(*words, "--arch", OTHER_ARCH, "--json").stdout)
    assert foreign["auto"]["kernels"] == "prebuilt"


@pytest.mark.parametrize(("version", "nearest"), [("7.0.0", "0.23.0"), ("8.5.0", "0.18.0")])
def test_another_cann_on_the_host_is_refused_with_the_nearest_set(forge, root, version, nearest):
    done = forge("plan", *A2, "--cann", stand_in.install(root, version))
    assert done.returncode == 3
    assert f"`--vllm {nearest}`" in done.stderr


@pytest.mark.parametrize(
    ("version", "plugin"), [("8.5.2", "0.18.0"), ("9.1.0", "0.23.0"), ("9.2.1", "0.30.0rc2")]
)
def test_the_hosts_cann_picks_the_stack(forge, root, version, plugin):
    done = forge("plan", *A2, "--cann", stand_in.install(root, version), "--offline", "--json")
    assert json.loads(done.stdout)["plugin"]["version"] == plugin
    assert f"plugin: {plugin} (the newest" in done.stderr


@pytest.mark.parametrize(("ops", "named"), [(None, "has none"), ("310p", "the one for 310p")])
def test_cann_is_checked_whole_before_a_compile(forge, root, ops, named):
    done = forge("build", *A2, "--cann", stand_in.install(root, ops=ops))
    assert (done.returncode, named in done.stderr) == (3, True)
    assert f"bash Ascend-cann-910b-ops_9.1.0_linux-{ARCH}.run --install" in done.stderr
    assert not Path("cache").exists()


def test_the_kernels_of_an_ops_package_show_its_chip(forge, root):
    home = stand_in.install(root, ops=None) / "cann"
    (home / "opp/built-in/op_impl/ai_core/tbe/kernel/ascend910_93").mkdir(parents=True)
    assert forge("plan", "--target=ascend-a3", "--cann", root).returncode == 0
    assert "the one for A3" in forge("plan", *A2, "--cann", root).stderr


def test_a_950_needs_a_plugin_with_its_operators(forge):
    done = forge("plan", "--target=ascend-950", "--vllm=0.18.0")
    assert (done.returncode, "0.20.2rc1 and later" in done.stderr) == (2, True)


@pytest.mark.parametrize(("status", "used"), [(None, True), (503, False)])
def test_auto_takes_huaweis_index_if_it_answers(context, server, monkeypatch, status, used):
    stand_in.write(server.root / "torch-npu/index.html", "")
    server.faults = [status]
    monkeypatch.setattr(uv, "usual_index", lambda _: server.url)
    assert published.huaweis_index(context(ascend_index="auto")) == (server.url if used else None)
    assert published.huaweis_index(context(ascend_index="auto", offline=True)) == (
        server.url if used else None
    )
    assert len(server.requests) == 1


def test_a_server_gets_the_users_environment(context, root, monkeypatch):
    users = {"TASK_QUEUE_ENABLE": "1", "TP_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0"}
    users["LD_PRELOAD"] = "libm.so.6"
    for name, value in users.items():
        monkeypatch.setenv(name, value)
    ctx, venv = context(cann=str(stand_in.install(root))), uv.Venv(root / "env")
    env = BACKEND.server_environment(
        ctx, venv, (), launch.environment(ctx, Installation(venv, None))
    )
    assert (users.items() <= env.items(), "CXX" in env) == (True, "CXX" in os.environ)
    stand_in.write(venv.root / "vllm-forge/toolchain/bin/g++", "")
    venv.bin.mkdir()
    (venv.bin / "g++").symlink_to(venv.root / "vllm-forge/toolchain/bin/g++")
    with pytest.raises(HostError, match="holds a GCC"):
        BACKEND.server_environment(ctx, venv, (), {})


def test_a_cache_that_the_plugins_scripts_would_split_is_refused(forge, root, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", "a cache")
    done = forge("plan", *A2, "--cann", stand_in.install(root))
    assert (done.returncode, "VLLM_FORGE_CACHE" in done.stderr) == (3, True)


def test_where_an_npu_is_the_device_checks_are_required(forge, root, monkeypatch):
    monkeypatch.setenv("PATH", f"{stand_in.npu_smi(root, '910B3')}:{os.environ['PATH']}")
    words = ("--cann", stand_in.install(root, nnal=False), "--kernels", "prebuilt")
    done = forge("build", *A2, *words, "--require-smoke")
    assert done.returncode == 6
    assert "needs NNAL 9.1.0" in done.stderr
