"""Which additions a build takes, and what it says of the others."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support import tiny_vllm

from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks import abilities
from vllm_forge.backends.cpu.compile import seen, tuning
from vllm_forge.cli.terminal import Plain
from vllm_forge.context import Context
from vllm_forge.errors import BuildError
from vllm_forge.matrix import catalog
from vllm_forge.sources import origin, tree
from vllm_forge.store.digest import tree_sha256
from vllm_forge.wheels import sbom

X86 = cpu.targets()["cpu-x86"]
FORMATS = ["quantized", "four-bit", "eight-bit", "formats", "quantize"]
PLAN = ("plan", "--target=cpu-x86", "--json")


@pytest.mark.parametrize(
    ("words", "label", "added"),
    [
        (["--isa=avx2"], "cpu.avx2", list(tuning.table())),
        (
            ["--isa=avx512", "--tuning=on"],
            "cpu.avx512",
            [
                "rounding",
                "products",
                *FORMATS,
                "sampling",
                "norms",
                "replay",
                "waiting",
                "features",
            ],
        ),
        (["--isa=avx512-amx", "--vllm=0.33.0"], "cpu.avx512amx", ["products", *FORMATS[:3]]),
        (["--tuning=off"], "cpu.stock", []),
        (["--tuning=off", "--isa=avx2", "--local-version=a.1"], "cpu.avx2.stock.a.1", []),
        (["--local-version=stock.2"], "cpu.stock.2", []),
        (
            ["--target=cpu-aarch64", "--onednn=none"],
            "cpu.armv82.nodnnl",
            [*FORMATS, "norms", "replay", "waiting", "features"],
        ),
    ],
)
def test_the_plan_names_the_additions_and_the_version_their_absence(forge, words, label, added):
    plan = json.loads(forge(*(w for w in PLAN if w[:8] not in "".join(words)), *words).stdout)
    assert (plan["version"].partition("+")[2], plan["tuning"]) == (label, added)


@pytest.mark.parametrize(
    "words",
    [
        [*PLAN, "--tuning=fast"],
        [*PLAN, "--tuning=on", "--local-version=stock"],
        ["plan", "--target=ascend-910b", "--tuning=off"],
    ],
)
def test_a_wrong_request_is_refused(forge, words):
    done = forge(*words)
    assert (done.returncode, "--tuning" in done.stderr) == (2, True), done.stderr


def test_the_table_names_real_variants_and_the_docs_name_each_row():
    known = {each.name for target in cpu.targets().values() for each in target.all_variants}
    page = (Path(__file__).parents[1] / "docs/tuning.md").read_text()
    for name, row in tuning.table().items():
        assert (set(row.variants or ()) <= known, f"| `{name}` |" in page) == (True, True)
    assert {row.tuning for row in abilities.table().values()} <= {None, *tuning.table()}


@pytest.fixture
def real_source(warm, tmp_path):
    """The parts of a listed release that the additions touch."""

    def copy(version):
        ctx = Context(warm.settings, Plain())
        whole = tree.unpacked(
            ctx, origin.released("vllm", catalog.release(version).source).fetch(ctx)
        )
        for part in (
            "csrc/cpu",
            "vllm/config",
            "vllm/v1/worker",
            "vllm/model_executor",
            "vllm/ir",
            "vllm/distributed",
        ):
            shutil.copytree(whole / part, tmp_path / "source" / part)
        own = {"vllm/envs.py": (whole / "vllm/envs.py").read_text()}
        return tiny_vllm.write(tmp_path / "source", own)

    return copy


@pytest.mark.toolchain
def test_a_changed_source_loses_only_what_stands_beside_the_change(real_source):
    source = real_source(cpu.releases(X86)[-1].version)
    for name, old, new in (
        ("csrc/cpu/cpu_attn_vec.hpp", "attention<TileGemm82", "attention<MyTile"),
        ("vllm/v1/worker/cpu_worker.py", "def init_device(", "def start_device("),
    ):
        (source / name).write_text((source / name).read_text().replace(old, new))
    before = tree_sha256(source / "vllm/config")
    left_out = tuning.attach(tuning.table(), source)
    assert list(left_out) == ["attention", "prefetch", "features"]
    assert left_out["prefetch"] == "it needs `attention`"
    assert "CPUWorker.init_device" in left_out["features"]
    assert tree_sha256(source / "vllm/config") == before  # its first edit is undone
    added = {path.name for path in source.glob("vllm/_cpu_*.py")}
    assert ("_cpu_products.py" in added, "_cpu_features.py" in added) == (True, False)


@pytest.mark.toolchain
def test_all_of_them_fit_the_oldest_listed_release(real_source):
    version = cpu.releases(X86)[0].version
    assert tuning.attach(tuning.offered(X86.variants, version), real_source(version)) == {}


@pytest.mark.toolchain
def test_auto_builds_with_what_fits_and_records_the_rest(build, capsys):
    folder, record = build()
    assert (list(record.tuning.added), record.variants[0].tuning) == (["fma"], ("fma",))
    assert "the source has no csrc/cpu/cpu_attn_impl.hpp" in record.tuning.left_out["attention"]
    assert "the tuning `attention` is left out" in capsys.readouterr().err
    assert ("fma" in record.requires.cpu_flags, "-mfma" in record.variants[0].compiled_with) == (
        True,
        True,
    )
    assert not record.variants[0].abilities["awq"].runs
    with zipfile.ZipFile(folder / record.wheels[0].file) as wheel:
        parts = wheel.read(next(name for name in wheel.namelist() if name.endswith(sbom.FILE)))
    assert record.tuning.added["fma"].sha256 in parts.decode()

    with pytest.raises(BuildError, match=r"The tuning `\S+` does not fit"):
        build(tuning="on")

    _, stock = build(tuning="off")
    assert (stock.version, stock.tuning.added, stock.tuning.left_out) == (
        "0.35.0+cpu.avx2.stock",
        {},
        {},
    )
    assert stock.requires.cpu_flags == X86.variants[0].cpu_flags
    assert "-mfma" not in stock.variants[0].compiled_with


@pytest.mark.toolchain
def test_auto_goes_on_without_an_addition_that_does_not_compile(build, monkeypatch):
    """The tiny torch has none of the headers that the kernel needs."""
    monkeypatch.setattr(seen, "changes", lambda *_: {})
    Path("layers.patch").write_text(
        "--- /dev/null\n+++ b/vllm/model_executor/layers/utils.py\n@@ -0,0 +1,2 @@\n"
        "+def dispatch_cpu_unquantized_gemm(layer: torch.nn.Module, remove_weight: bool):\n"
        "+    layer.cpu_linear(x, weight, bias)\n"
    )
    _, record = build(patch=["layers.patch"])
    assert record.tuning.left_out["products"] == "it does not compile with this source"
    assert record.variants[0].tuning == ("fma",)
