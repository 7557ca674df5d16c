"""The audit, on small real wheels with libraries from the real compiler."""

import json
import zipfile

import pytest
from support.wheels import TAG, library, make_wheel

from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks.audit import CpuAudit
from vllm_forge.wheels.wheel import open_wheel

pytestmark = pytest.mark.toolchain

KERNELS = "vllm/_C_AVX2.abi3.so"
PLAIN = '#include <stdio.h>\nint f() { return puts(""); }'
# GCC 15 calls a function of GCC 11's libstdc++ for this.
TOO_NEW = "#include <bits/functexcept.h>\nvoid f() { std::__throw_bad_array_new_length(); }"


@pytest.fixture
def wheel(tmp_path, tmp_path_factory, toolchain):
    def make(version="0.35.0+cpu.avx2", code=PLAIN, link=(), files=None, **options):
        compiled = library(toolchain, tmp_path, code, *link).read_bytes()
        content = {
            "vllm/__init__.py": "",
            "vllm/_version.py": "__version__ = version = '0.35.0'\n",
            KERNELS: compiled,
        } | (files or {})
        content = {k: compiled if v is ... else v for k, v in content.items() if v is not None}
        options = {"tag": TAG, "requires": ["torch==2.14.0"]} | options
        # A new folder each time: auditwheel remembers what it found at a path.
        return make_wheel(tmp_path_factory.mktemp("wheel"), "vllm", version, content, **options)

    return make


def failures(path, expected=()):
    done = CpuAudit(open_wheel(path), cpu.targets()["cpu-x86"], expected).checks()
    return {check.name: check.reason for check in done if check.status != "passed"}


def test_a_sound_wheel_passes(wheel, either):
    done = either("audit", wheel(), "--json")
    assert done.returncode == 0
    assert [check["status"] for check in json.loads(done.stdout)["checks"]] == ["passed"] * 4


@pytest.mark.parametrize(
    ("flaw", "check", "named"),
    [
        ({"code": TOO_NEW}, "tags", "bad_array_new_lengthv@GLIBCXX_3.4.29"),
        ({"tag": "cp311-abi3-linux_x86_64"}, "tags", "promises no system"),
        ({"tag": "cp311-abi3-manylinux_2_28_aarch64"}, "tags", "is for x86_64"),
        ({"inner_tag": "cp311-abi3-manylinux_2_34_x86_64"}, "tags", "differ in tags"),
        ({"files": {"vllm/x.cpython-312-x86_64-linux-gnu.so": ...}}, "tags", "one Python only"),
        ({"link": ["-Wl,--no-as-needed", "-latomic", "-lquadmath"]}, "tags", "libquadmath"),
        ({"link": ["-Wl,-rpath,/home/me/lib"]}, "elf", "/home/me/lib"),
        ({"files": {"vllm.libs/libgomp-1a2b.so.1": ...}}, "elf", "second copy"),
        ({"requires": ["torch==2.14.0+cpu"]}, "metadata", "main index cannot supply torch"),
        (
            {"requires": ["torch==2.14.0", "t @ https://example.invalid/t.whl"]},
            "metadata",
            "supply",
        ),
        ({"requires": ["torch>=2"]}, "metadata", "does not pin torch"),
        ({"files": {"vllm/_version.py": "__version__ = '0.35.0+cpu'"}}, "metadata", "plugins"),
        ({"files": {KERNELS: None}}, "contents", "promises the avx2 kernels"),
        ({"version": "0.35.0+cpu"}, "contents", "promises the avx512 kernels"),
        ({"files": {"vllm/_C.abi3.so": ...}}, "contents", "holds the avx512-amx kernels"),
        ({"files": {"vllm/_version.py": None}}, "contents", "_version.py"),
    ],
)
def test_each_flaw_fails_its_own_check(wheel, flaw, check, named):
    found = failures(wheel(**flaw))
    assert list(found) == [f"audit.{check}"]
    assert named in found[f"audit.{check}"]


def test_a_tag_that_claims_an_older_glibc_is_false(wheel):
    code = "#include <sys/random.h>\nlong f(char* to) { return getrandom(to, 1, 0); }"
    assert failures(wheel(code=code)) == {}
    found = failures(wheel(code=code, tag="cp311-abi3-manylinux2014_x86_64"))
    assert "getrandom@GLIBC_2.25" in found["audit.tags"]


def test_a_bundled_library_must_be_found(wheel, toolchain, tmp_path):
    bundled = library(toolchain, tmp_path, PLAIN, "-Wl,-soname,libb.so", name="libb.so")
    link, files = ["-Wl,--no-as-needed", bundled], {"vllm.libs/libb.so": bundled.read_bytes()}
    assert "cannot find the bundled libb.so" in failures(wheel(link=link, files=files))["audit.elf"]
    assert failures(wheel(link=[*link, "-Wl,-rpath,$ORIGIN/../vllm.libs"], files=files)) == {}


def test_a_library_that_is_cut_short(wheel):
    assert KERNELS in failures(wheel(files={KERNELS: b"\x7fELF\x02"}))["audit.elf"]


def test_a_file_that_upstream_ships_is_missed(wheel):
    assert "vllm/data.json" in failures(wheel(), ["vllm/data.json"])["audit.contents"]


def test_a_file_slipped_in_after_packing(wheel, forge):
    path = wheel()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("vllm/extra.py", "")
    done = forge("audit", path, "--json")
    assert done.returncode == 6
    assert "vllm/extra.py" in json.loads(done.stdout)["checks"][-1]["reason"]


def test_half_a_wheel(wheel, forge):
    path = wheel()
    path.write_bytes(path.read_bytes()[:1000])
    done = forge("audit", path)
    assert done.returncode == 6
    assert "not a whole wheel" in done.stderr
