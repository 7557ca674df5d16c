import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from vllm_forge import data, settings
from vllm_forge.envs import uv
from vllm_forge.errors import HostError, RequestError
from vllm_forge.host.cpu import Host
from vllm_forge.matrix import catalog, plan, request

X86 = catalog.targets()["cpu-x86"]
HASWELL, SKYLAKE, ZEN4 = (frozenset(variant.cpu_flags) for variant in X86.variants)


def planned(flags=HASWELL, changes=(), python="3.12", **options):
    chosen = settings.Settings(target="cpu-x86", **options)
    return plan.make(
        request.from_settings(chosen, Host("x86_64", "", flags, "2.36")), python, changes
    )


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
    ],
)
def test_the_name_says_what_a_result_is(options, folder):
    made = planned(**options)
    assert made.folder == folder
    assert plan.promised_variants(X86, Version(made.version)) == made.variants


def test_other_patches_give_another_version():
    versions = {planned(changes=c).version for c in ([], ["a"], ["b"], ["a", "b"], ["b", "a"])}
    assert len(versions) == 5


def test_an_edited_file_leaves_its_batch():
    whole = planned()
    edited = dataclasses.replace(whole, edited=frozenset({whole.batches[0][0]}))
    assert edited.batches == [whole.batches[0][1:], *whole.batches[1:]]


def test_native_never_falls_back():
    with pytest.raises(HostError, match="lacks avx2"):
        planned(isa="native", flags=frozenset({"sse2"}))


@given(st.text("av2x.-_+ 0A/é", max_size=8) | st.just("avx2.mine"))
def test_any_label_gives_a_normal_version_that_keeps_its_promise_or_is_refused(label):
    try:
        made = planned(local_version=label)
    except RequestError as error:
        assert label in error.message
    else:
        assert str(Version(made.version)) == made.version
        assert plan.promised_variants(X86, Version(made.version)) == X86.variants


@pytest.mark.parametrize("target", catalog.targets().values(), ids=catalog.targets())
def test_every_release_has_its_patches_and_locks(target):
    assert catalog.conda_lock(target.toolchain).packages
    for release in catalog.releases(target):
        for name in release.targets[target.name].patches:
            assert release.version in (data.PATCHES / name).read_text().partition("\n--- ")[0]
        for python in release.pythons:
            packages = catalog.python_lock(python, target.arch).packages
            assert any(p.name == "python" and p.version.startswith(python) for p in packages)
        pins = uv.pins(catalog.runtime_lock(release.version, target.arch).read_text())
        assert pins["torch"].version == release.torch
        assert all("--hash=sha256:" in pin.text for pin in pins.values())


def test_no_lock_holds_an_address():
    assert [path.name for path in data.LOCKS.glob("*.t*") if "://" in path.read_text()] == []
