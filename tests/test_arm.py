"""Cross builds of a tiny vLLM with the real cross compiler, run under the real emulator."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from support import tiny_vllm
from support.sources import git
from support.wheels import library, make_wheel, repack

from vllm_forge.backends.cpu import recipe, request
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks.audit import VARIANTS_FILE, CpuAudit
from vllm_forge.backends.cpu.compile import source_changes
from vllm_forge.envs import emulator, python, uv
from vllm_forge.errors import BuildError, DownloadError
from vllm_forge.matrix.schema import GitPin
from vllm_forge.wheels import elf
from vllm_forge.wheels.wheel import open_wheel

pytestmark = pytest.mark.toolchain

ARM = cpu.targets()["cpu-aarch64"]
MARCH = "-march=armv8.2-a+dotprod+fp16"
KERNELS = "vllm/_C.abi3.so"


@pytest.fixture
def emulated(warm, tmp_path_factory):
    """Run Python code as an Arm CPU."""
    interpreter = python.provide(warm, python.choose(warm, ["3.12"]))

    def run(cpu, code, *arguments, target=ARM.platform):
        venv = uv.create(warm, interpreter, tmp_path_factory.mktemp("it's a venv"))
        emulator.prepare(warm, target, interpreter, cpu).take_over(venv)
        return subprocess.run([venv.python, "-c", code, *arguments], capture_output=True, text=True)

    return run


def failures(path):
    return {
        c.name: c.reason for c in CpuAudit(open_wheel(path), ARM).checks() if c.status != "passed"
    }


@pytest.mark.parametrize(
    ("isa", "march"),
    [("kunpeng-920", MARCH), ("graviton3", f"{MARCH}+bf16+i8mm")],
)
def test_the_variant_decides_the_flags(build, isa, march):
    folder, record = build(target=ARM.name, isa=isa, onednn="none")
    assert record.variants[0].compiled_with == (march,)
    assert record.wheels[0].file.endswith(".nodnnl-cp311-abi3-manylinux_2_28_aarch64.whl")
    assert (record.onednn, record.deps) == ("none", ())
    assert list(record.left_out)[:3] == ["libnuma", "tcmalloc", "onednn"]
    assert "dnnl_helper.cpp differs" in record.left_out["optional-onednn"]
    assert {each.arch for each in open_wheel(next(folder.glob("*.whl"))).libraries.values()} == {
        "aarch64"
    }


def test_a_wheel_that_holds_another_variant_than_its_version_says(build, tmp_path):
    folder, _ = build(target=ARM.name, isa="armv82", onednn="none")
    other = {VARIANTS_FILE: source_changes.variants_json(ARM, ARM.variants[-1:])}
    found = failures(
        repack(next(folder.glob("*.whl")), tmp_path, lambda files: files.update(other))
    )
    assert "holds the armv82-bf16-i8mm kernels" in found["audit.contents"]


def test_a_library_for_small_pages_fails_the_audit(arm_toolchain, tmp_path):
    compiled = library(arm_toolchain, tmp_path, "int f;", "-Wl,-z,max-page-size=4096")
    files = {"vllm/__init__.py": "", "vllm/_version.py": "", KERNELS: compiled.read_bytes()}
    wheel = make_wheel(tmp_path, "vllm", "0.35.0", files, tag="cp311-abi3-manylinux_2_28_aarch64")
    assert failures(wheel) == {
        "audit.elf": f"{KERNELS} is aligned to 4 KiB, so it does not load where pages are 64 KiB"
    }


def test_libraries_from_source_are_linked_in_hidden_and_built_once(build, emulated, tmp_path):
    """Each has a file that nothing calls, and that would not compile."""
    acl = tiny_vllm.write(tmp_path / "my acl", tiny_vllm.ACL)
    onednn = shutil.make_archive("dnn", "gztar", tiny_vllm.write(Path("dnn"), tiny_vllm.ONEDNN))
    options = {"target": ARM.name, "dep": [f"acl={acl}", f"onednn={onednn}"]}
    folder, record = build(isa="armv82", **options)
    assert (record.onednn, [dep.name for dep in record.deps]) == ("source", ["acl", "onednn"])
    assert {"acl", "onednn"} <= record.timings.keys()
    assert not (acl / "arm_compute_version.embed").exists()

    with zipfile.ZipFile(folder / record.wheels[0].file) as archive:
        kernels = Path(archive.extract(KERNELS, tmp_path))
    assert elf.exports(kernels) == {"attention", "product"}
    for source in (b"core/kernel.cpp", b"sve/kernel.cpp", b"sve2/kernel.c"):
        assert b"ArmCompute/" + source in kernels.read_bytes()
    assert bytes(build.ctx.store.root) not in kernels.read_bytes()
    torch = sorted(build.ctx.store.root.glob("torch/*/torch/lib/*.so"))
    code = (
        "import contextlib, ctypes, sys\n"
        "for path in sys.argv[2:]:\n"
        "    with contextlib.suppress(OSError): ctypes.CDLL(path)  # x86's are among them\n"
        "print(ctypes.CDLL(sys.argv[1]).product())"
    )
    assert emulated("neoverse-n1", code, kernels, *torch).stdout == "111\n"

    build(isa="armv82-bf16", **options)
    assert "arm_compute" not in build.ctx.log.path.read_text()


def test_a_symbol_that_no_text_shows_is_found_by_compiling_every_file(build, tmp_path):
    pasted = "#define JOIN(a, b) a##b\nint JOIN(mat, mul)() { return 7; }"
    files = tiny_vllm.ONEDNN | {"src/cpu/matmul.cpp": "", "src/cpu/rnn.cpp": pasted}
    acl, onednn = tiny_vllm.write(Path("acl"), tiny_vllm.ACL), tiny_vllm.write(Path("dnn"), files)
    folder, _ = build(target=ARM.name, isa="armv82", dep=[f"acl={acl}", f"onednn={onednn}"])
    assert "_Z6matmulv" not in open_wheel(next(folder.glob("*.whl"))).libraries[KERNELS].imports
    assert "src/cpu/rnn.cpp.o" in build.ctx.log.path.read_text()


def test_a_failed_trial_link_compiles_every_file_and_says_so(build, tmp_path, capsys):
    twice = {f"src/common/{name}.cpp": "int twin() { return 1; }" for name in ("one", "two")}
    files = tiny_vllm.ONEDNN | twice | {"src/cpu/rnn.cpp": ""}
    files["CMakeLists.txt"] += f"target_sources(dnnl PRIVATE {' '.join(twice)})\n"
    acl = tiny_vllm.write(Path("acl"), tiny_vllm.ACL | {"core/pooling.cpp": ""})
    onednn = tiny_vllm.write(Path("dnn"), files)
    folder, _ = build(target=ARM.name, isa="armv82", dep=[f"acl={acl}", f"onednn={onednn}"])
    assert "_Z6matmulv" not in open_wheel(next(folder.glob("*.whl"))).libraries[KERNELS].imports
    assert "a trial link of onednn has failed" in capsys.readouterr().err


def test_a_library_that_does_not_compile_is_named(build, tmp_path):
    acl = tiny_vllm.write(tmp_path / "acl", tiny_vllm.ACL | {"sve/kernel.cpp": "nonsense sve() {}"})
    onednn = tiny_vllm.write(tmp_path / "onednn", tiny_vllm.ONEDNN)
    with pytest.raises(BuildError, match=r"acl did not compile.\n.*kernel\.cpp:1:1: error"):
        build(target=ARM.name, isa="armv82", dep=[f"acl={acl}", f"onednn={onednn}"])


@pytest.mark.parametrize(
    ("variant", "cpu", "said"),
    [
        (0, "neoverse-n1", "chose armv82 ['neon']"),
        (0, "neoverse-n2", "chose armv82 ['neon']"),
        (2, "neoverse-n2", "chose armv82-bf16-i8mm ['bf16', 'i8mm', 'neon']"),
        (2, "neoverse-n1", "lacks bf16, i8mm, which the armv82-bf16-i8mm kernels"),
        (1, "neoverse-n1", "--isa armv82."),
        (0, "cortex-a72", "lacks asimddp, asimdhp, asimdrdm, atomics"),
    ],
)
def test_the_loader_asks_the_cpu(emulated, tmp_path, variant, cpu, said):
    held = source_changes.variants_json(ARM, [ARM.variants[variant]])
    tiny_vllm.write(tmp_path, {"torch.py": "", "_C.abi3.so": "", "_cpu_variant.json": held})
    shutil.copy(recipe.FOLDER / "python/_cpu_variant.py", tmp_path)
    done = emulated(cpu, "import _cpu_variant as v; print('chose', v.NAME, sorted(v.FEATURES))")
    assert said in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("cpu", "chosen"),
    [
        *((each.oldest_cpu, each.name) for each in ARM.variants[-1].companions),
        ("max,sve=off,sme=off", "armv82-bf16-i8mm"),
        ("max,sme=off,sve-max-vq=4", "armv82-bf16-i8mm"),
        ("max,sme=off,sve-default-vector-length=16", "sve128"),
    ],
)
def test_the_loader_takes_the_library_for_the_length_of_the_vectors(
    emulated, tmp_path, cpu, chosen
):
    held = ARM.all_variants[-3:]
    files = {f"{each.module}.abi3.so": "" for each in held} | {"torch.py": ""}
    tiny_vllm.write(
        tmp_path, files | {"_cpu_variant.json": source_changes.variants_json(ARM, held)}
    )
    shutil.copy(recipe.FOLDER / "python/_cpu_variant.py", tmp_path)
    assert emulated(cpu, "import _cpu_variant as v; print(v.NAME)").stdout == f"{chosen}\n"


@pytest.mark.usefixtures("tiny_index")
def test_a_source_that_has_sve_libraries_gets_them(forge, warm_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_FORGE_CACHE", str(warm_cache))
    source = tiny_vllm.fork(tmp_path / "fork")
    (source / "CMakeLists.txt").write_text(tiny_vllm.CMAKE + tiny_vllm.SVE)
    words = ("--target", ARM.name, "--isa=grace", "--onednn=none", "--smoke=audit", "--json")
    done = forge("build", "--source", source, *words)
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert record["version"].startswith("0.35.0+cpu.armv82bf16i8mm.nodnnl.p")
    assert "sve" not in record["requires"]["cpu_flags"]
    assert "-msve-vector-bits=256" in record["variants"][2]["compiled_with"]
    indexed = json.loads(forge("index", "dist", "--out", "site", "--json").stdout)
    assert indexed["indexes"] == ["cpu-aarch64/armv82-bf16-i8mm-nodnnl/simple"]
    wheel = Path(record["path"], record["wheels"][0]["file"])
    broken = repack(wheel, tmp_path, lambda files: files.pop("vllm/_C_SVE256.abi3.so"))
    assert "promises the sve256 kernels" in failures(broken)["audit.contents"]


def test_a_child_python_is_emulated_too_on_the_locks_glibc(emulated):
    inner = "import os; print(os.uname().machine, os.confstr('CS_GNU_LIBC_VERSION'))"
    outer = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    done = emulated("neoverse-n1", outer, inner, target=request.for_glibc(ARM, "2.28"))
    assert done.stdout == "aarch64 glibc 2.28\n"


@pytest.mark.parametrize("fault", ["compile", "fetch", "link"])
def test_auto_goes_on_without_libraries_that_fail(build, capsys, fault):
    broken = {
        "compile": {"src/cpu/matmul.cpp": "int matmul() { wrong }"},
        "link": {"include/oneapi/dnnl/dnnl.hpp": "#error a header that vLLM cannot use"},
    }
    pins = {}
    for name, files in (
        ("acl", tiny_vllm.ACL),
        ("onednn", tiny_vllm.ONEDNN | broken.get(fault, {})),
    ):
        folder = tiny_vllm.write(Path(name).absolute(), files)
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
            git(folder, *words)
        commit = "1" * 40 if fault == "fetch" else git(folder, "rev-parse", "HEAD")
        pins[name] = GitPin(git=folder.as_uri(), commit=commit, marker="CMakeLists.txt")
    folder, record = build(target=ARM.name, isa="armv82", pins=pins)
    assert (record.onednn, record.auto["onednn"], record.deps) == ("none", "none", ())
    assert ("nodnnl" in folder.name, "onednn" in record.left_out) == (True, True)
    assert "goes on without oneDNN" in capsys.readouterr().err
    with pytest.raises((BuildError, DownloadError)):
        build(target=ARM.name, isa="armv82", pins=pins, onednn="source")
