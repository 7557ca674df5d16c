import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from vllm_forge import data, settings
from vllm_forge.backends.cpu import plan, request
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.envs import uv
from vllm_forge.errors import HostError, RequestError
from vllm_forge.host.cpu import Host, parse_cpuinfo
from vllm_forge.matrix import catalog
from vllm_forge.sources import tree

X86 = cpu.targets()["cpu-x86"]
HASWELL, SKYLAKE, ZEN4 = (frozenset(variant.cpu_flags) for variant in X86.variants)
ARM = {"target": "cpu-aarch64", "onednn": "source"}
_, KUNPENG_920 = parse_cpuinfo(
    "Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm "
    "jscvt fcma dcpop asimddp asimdfhm"
)


def planned(flags=HASWELL, changes=(), python="3.12", arch="x86_64", **options):
    chosen = settings.Settings(**{"target": "cpu-x86", "vllm": "0.35.0"} | options)
    asked = request.from_settings(chosen, Host(arch, "", flags, "2.36"))
    return plan.make(asked, python, asked.onednn, changes)


@pytest.mark.parametrize(
    ("options", "folder"),
    [
        ({}, "0.35.0+cpu-x86_64"),
        ({"vllm": "v0.35"}, "0.35.0+cpu-x86_64"),
        ({"isa": "avx512-amx"}, "0.35.0+cpu.avx512amx-x86_64"),
        ({"isa": "native"}, "0.35.0+cpu.avx2-x86_64"),
        ({"isa": "native", "flags": SKYLAKE}, "0.35.0+cpu.avx512-x86_64"),
        ({"isa": "native", "flags": ZEN4}, "0.35.0+cpu.avx512amx-x86_64"),
        ({"local_version": "Acme-03", "changes": ["a"]}, "0.35.0+cpu.acme.3-x86_64"),
        ({"build_number": 2, "python": "3.11"}, "0.35.0+cpu-2-x86_64-py311"),
        ({"glibc": "2.28"}, "0.35.0+cpu-x86_64-glibc228"),
        ({"glibc": "2.30"}, "0.35.0+cpu-x86_64-glibc228"),
        ({"glibc": "2.41"}, "0.35.0+cpu-x86_64"),
        (ARM, "0.35.0+cpu.armv82-aarch64"),
        (ARM | {"isa": "kunpeng-920", "onednn": "none"}, "0.35.0+cpu.armv82.nodnnl-aarch64"),
        (ARM | {"isa": "armv82-bf16"}, "0.35.0+cpu.armv82bf16-aarch64"),
        (ARM | {"isa": "graviton3"}, "0.35.0+cpu.armv82bf16i8mm-aarch64"),
        (
            ARM | {"isa": "native", "arch": "aarch64", "flags": KUNPENG_920},
            "0.35.0+cpu.armv82-aarch64",
        ),
    ],
)
def test_the_name_says_what_a_result_is(options, folder):
    made = planned(**options)
    assert made.folder == folder
    promised = plan.promised_variants(made.target, Version(made.version))
    assert [each.name for each in promised] == [each.name for each in made.variants]
    assert plan.promises_onednn(Version(made.version)) == (made.onednn != "none")


def test_a_result_names_what_it_goes_without():
    assert planned().left_out == {}
    assert "structured outputs" in planned(glibc="2.28").left_out["llguidance"]
    assert list(planned(**ARM | {"onednn": "none"}).left_out) == ["libnuma", "tcmalloc", "onednn"]


def test_other_patches_give_another_version():
    versions = {planned(changes=c).version for c in ([], ["a"], ["b"], ["a", "b"], ["b", "a"])}
    assert len(versions) == 5


def test_native_never_falls_back():
    with pytest.raises(HostError, match="lacks avx2"):
        planned(isa="native", flags=frozenset({"sse2"}))
    with pytest.raises(HostError, match="is x86_64, not aarch64"):
        planned(**ARM, isa="native")
    with pytest.raises(HostError, match="lacks asimddp"):
        planned(**ARM, isa="native", arch="aarch64", flags=KUNPENG_920 - {"asimddp"})


@given(st.text("02.389 x٢", max_size=5) | st.integers(0, 99).map("2.{}".format))
def test_a_lock_is_never_for_a_newer_glibc_than_the_one_asked_for(glibc):
    try:
        assert Version(planned(glibc=glibc).platform.lock_glibc) <= Version(glibc)
    except RequestError as error:
        assert "2.28" in error.advice


@given(st.text("av2x.-_+ 0A/é", max_size=8) | st.just("avx2.mine"))
def test_any_label_gives_a_normal_version_that_keeps_its_promise_or_is_refused(label):
    try:
        made = planned(local_version=label)
    except RequestError as error:
        assert label in error.message
    else:
        assert str(Version(made.version)) == made.version
        assert plan.promised_variants(X86, Version(made.version)) == X86.variants


@pytest.mark.parametrize("target", cpu.targets().values(), ids=cpu.targets())
def test_every_release_has_its_patches_and_locks(target):
    emulation = target.platform.emulation
    for name in (
        *target.platform.toolchains.values(),
        *emulation.qemu.values(),
        *emulation.systems.values(),
    ):
        assert catalog.conda_lock(name).packages
    for release in cpu.releases(target):
        assert tree.series([], release.targets[target.name].patches)
        for python in release.pythons:
            packages = catalog.python_lock(python, target.platform.arch).packages
            assert any(p.name == "python" and p.version.startswith(python) for p in packages)
        pins = uv.pins(
            catalog.tested_lock("runtime", release.version, target.platform.arch).read_text()
        )
        assert pins["torch"].version == release.torch
        assert all("--hash=sha256:" in pin.text for pin in pins.values())


def test_no_lock_holds_an_address():
    assert [path.name for path in data.LOCKS.glob("*.t*") if "://" in path.read_text()] == []
