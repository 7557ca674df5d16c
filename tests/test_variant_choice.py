"""The loader in the wheel. A namespace plays the CPU here; test_real_wheel.py has QEMU."""

import runpy
import shutil
import sys
from types import SimpleNamespace

import pytest

from vllm_forge.backends.cpu import additions, recipe
from vllm_forge.errors import BuildError
from vllm_forge.matrix import catalog

X86 = catalog.targets()["cpu-x86"]
ALL = ("_C_AVX2", "_C_AVX512", "_C")
HASWELL = ["avx2", "f16c"]
SKYLAKE = [*HASWELL, "avx512_f", "avx512_vl", "avx512_bw", "avx512_dq"]
ZEN4 = [*SKYLAKE, "avx512_bf16", "avx512_vnni"]


@pytest.fixture
def load(tmp_path, monkeypatch):
    def run(modules, capabilities):
        cpu = SimpleNamespace(get_capabilities=lambda: dict.fromkeys(capabilities, True))
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cpu=cpu))
        for module in modules:
            (tmp_path / f"{module}.abi3.so").touch()
        (tmp_path / "_cpu_variant.json").write_text(additions.variants_json(X86, X86.variants))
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


@pytest.mark.parametrize("features", [set(), {"amx"}])
@pytest.mark.parametrize("host", [False, True])
def test_a_probe_is_true_only_if_both_cpu_and_variant_are(monkeypatch, features, host):
    cpu = SimpleNamespace(_is_amx_tile_supported=lambda: host)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cpu=cpu))
    variant = SimpleNamespace(FEATURES=features)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(_cpu_variant=variant))
    code, names = "import torch\nslow = not torch.cpu._is_amx_tile_supported()\n", {}
    exec(additions.ask_the_variant(code, recipe.load().probes, "x.py"), names)
    assert names["slow"] == (not (host and features))


def test_a_probe_that_cannot_be_redirected_stops_the_build():
    with pytest.raises(BuildError, match=r"x\.py"):
        additions.ask_the_variant("torch.cpu._is_avx512_supported()", recipe.load().probes, "x.py")
