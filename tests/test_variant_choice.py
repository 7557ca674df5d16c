"""The loader in the wheel. A namespace plays the CPU here; test_real_wheel.py has QEMU."""

import ctypes
import runpy
import shutil
import sys
from types import SimpleNamespace

import pytest
from support import tiny_vllm

from vllm_forge.backends.cpu import recipe
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.compile import probes, source_changes, tuning
from vllm_forge.sources.edits import NotFound

X86 = cpu.targets()["cpu-x86"]
ALL = ("_C_AVX2", "_C_AVX512", "_C")
TUNED = [tuning.tuned(variant, tuning.table()) for variant in X86.variants]
HASWELL = ["avx2", "f16c", "fma3"]
SKYLAKE = [*HASWELL, "avx512_f", "avx512_vl", "avx512_bw", "avx512_dq"]
ZEN4 = [*SKYLAKE, "avx512_bf16", "avx512_vnni"]


@pytest.fixture
def load(tmp_path, monkeypatch):
    def run(modules, capabilities):
        cpu = SimpleNamespace(get_capabilities=lambda: dict.fromkeys(capabilities, True))
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cpu=cpu))
        for module in modules:
            (tmp_path / f"{module}.abi3.so").touch()
        (tmp_path / "_cpu_variant.json").write_text(source_changes.variants_json(X86, TUNED))
        return runpy.run_path(shutil.copy(recipe.FOLDER / "python/_cpu_variant.py", tmp_path))

    return run


@pytest.mark.parametrize(
    ("modules", "cpu", "name"),
    [
        (ALL, HASWELL, "avx2"),
        (ALL, [*HASWELL, "avx512_f"], "avx2"),  # Xeon Phi
        (ALL, SKYLAKE, "avx512"),
        (ALL, ZEN4, "avx512-amx"),
        (ALL[:2], ZEN4, "avx512"),
        (ALL[:1], ZEN4, "avx2"),
    ],
)
def test_the_best_variant_present_is_chosen(load, modules, cpu, name):
    assert load(modules, cpu)["NAME"] == name


@pytest.mark.parametrize(
    ("modules", "cpu", "message"),
    [
        (ALL, ["sse2"], "lacks avx2, f16c.*No variant"),
        (ALL[2:], SKYLAKE, "lacks avx512_bf16, avx512_vnni.*--isa avx512"),
        ((), ZEN4, "no kernel library"),
    ],
)
def test_a_cpu_that_can_run_none_gets_a_message(load, modules, cpu, message):
    with pytest.raises(ImportError, match=message):
        load(modules, cpu)


def test_a_named_variant_never_falls_back(load, monkeypatch):
    monkeypatch.setenv("FORGE_CPU_VARIANT", "avx512")
    assert load(ALL, ZEN4)["FEATURES"] == {"avx512"}
    with pytest.raises(ImportError, match="lacks avx512f"):
        load(ALL, HASWELL)


@pytest.mark.parametrize(("modules", "has_amx"), [(ALL[:1], False), (ALL, True)])
@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    "question",
    [
        "torch.cpu._is_amx_tile_supported()",
        "torch.cpu._is_amx_of_next_year_supported( )",
        "(lambda ask: ask())(torch.cpu._is_amx_tile_supported)",
        "torch.cpu.get_capabilities().get('amx_tile', False)",
    ],
)
def test_a_probe_is_true_only_if_both_cpu_and_variant_are(
    load, monkeypatch, tmp_path, modules, has_amx, host, question
):
    variant = SimpleNamespace(**load(modules, [*ZEN4, *["amx_tile"] * host]))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(_cpu_variant=variant))
    cpu = sys.modules["torch"].cpu
    cpu._is_amx_tile_supported = cpu._is_amx_of_next_year_supported = lambda: host
    files = {"vllm/a.py": f"import torch\nslow = not {question}\n", "vllm/b.py": tiny_vllm.PLATFORM}
    probes.redirect(tiny_vllm.write(tmp_path, files), recipe.load().probes)
    assert runpy.run_path(tmp_path / "vllm/a.py")["slow"] == (not (host and has_amx))


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("from torch.cpu import _is_avx512_supported", r"x\.py imports _is_avx512_supported"),
        ("getattr(torch.cpu, '_is_avx512_supported')()", r"x\.py reaches"),
        ("torch.cpu.has_avx512()", "no module calls torch.cpu._is_"),
    ],
)
def test_a_probe_that_cannot_be_redirected_stops_the_build(tmp_path, code, named):
    with pytest.raises(NotFound, match=named):
        probes.redirect(tiny_vllm.write(tmp_path, {"vllm/x.py": code}), recipe.load().probes)


def test_a_tuned_wheel_refuses_a_cpu_without_fma(load):
    assert "products" in load(ALL, HASWELL)["TUNING"]
    with pytest.raises(ImportError, match=r"lacks fma, .* --tuning off"):
        load(ALL, ["avx2", "f16c"])


@pytest.mark.toolchain
def test_a_source_that_loads_another_variant_is_told_so(load, tmp_path, plain_library):
    variant = load(ALL, ZEN4)
    ctypes.CDLL(shutil.copy(plain_library, tmp_path / "_C_AVX2.abi3.so"))
    with pytest.raises(ImportError, match=r"loaded the avx2 kernels.*FORGE_CPU_VARIANT=avx2"):
        variant["load"]()
