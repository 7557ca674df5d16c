import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_forge.backends import common
from vllm_forge.backends.cpu import schema as cpu
from vllm_forge.backends.cpu.checks import running
from vllm_forge.errors import CheckError
from vllm_forge.host import resources
from vllm_forge.host.cpu import Host, parse_cpuinfo
from vllm_forge.host.resources import GIB, MIB
from vllm_forge.smoke import levels

X86 = cpu.targets()["cpu-x86"]


@given(st.lists(st.frozensets(st.sampled_from(["avx2", "f16c", "avx512f"])), min_size=1), st.text())
def test_only_flags_of_every_core_count(cores, noise):
    noise = "".join(f"#{line}\n" for line in noise.splitlines())
    text = "".join(f"model name\t: A  CPU: 1\n{noise}flags\t\t: {' '.join(c)}\n\n" for c in cores)
    assert parse_cpuinfo(text) == ("A CPU: 1", frozenset.intersection(*cores))


def test_arm_cpus_are_told_apart():
    text = "processor\t: 0\nFeatures\t: fp asimd\nCPU implementer\t: 0x48\nCPU part\t: 0xd01\n"
    assert parse_cpuinfo(text) == ("Arm implementer 0x48, part 0xd01", {"fp", "asimd"})


@pytest.mark.parametrize(
    ("files", "quota", "headroom"),
    [
        ({}, None, None),
        ({"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, None, None),
        (
            {
                "a/cpu.max": "150000 100000",
                "a/b/cpu.max": "400000 100000",
                "a/memory.max": "1000",
                "a/memory.current": "700",
                "a/memory.stat": "anon 400\ninactive_file 200\nactive_file 100",
            },
            1.5,
            600,
        ),
        (  # version 1 in a container, where the group's own folder is the top one
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "900",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
            0.5,
            150,
        ),
    ],
)
def test_cgroup_limits(tmp_path, files, quota, headroom):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n0::/a/b\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (resources.cpu_quota(tmp_path), resources.cgroup_headroom(tmp_path)) == (quota, headroom)


@pytest.mark.parametrize(("cores", "gib", "jobs"), [(64, 16, 6), (2, 64, 2), (8, 1, 1)])
def test_jobs_are_capped_by_memory(context, monkeypatch, cores, gib, jobs):
    monkeypatch.setattr(resources, "cores", lambda: cores)
    monkeypatch.setattr(resources, "free_memory", lambda: gib * GIB)
    ctx = context()
    assert (common.jobs(ctx, 2560), ctx.choices["jobs"]) == (jobs, str(jobs))
    assert common.jobs(context(jobs="99"), 2560) == 99


@pytest.fixture
def roomy(context, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 16 * GIB)
    ctx = context(require_smoke=True)
    ctx.host = Host("x86_64", "Haswell", frozenset({"avx2", "f16c"}), "2.36")
    return ctx


def test_small_shared_memory_is_worked_around(roomy, monkeypatch):
    monkeypatch.setattr(resources, "free_shared_memory", lambda: 64 * MIB)
    scope = running.scope(roomy, X86.platform, X86.variants)
    assert scope.small_shared_memory
    assert scope.blocked == {}


def test_a_host_limit_blocks_its_level_and_the_later_ones(roomy, monkeypatch):
    scope = running.scope(roomy, X86.platform, X86.variants[1:])
    assert list(scope.blocked) == ["generate", "serve"]
    with pytest.raises(CheckError, match="this CPU lacks avx512f"):
        levels.refuse_if_out_of_reach(
            scope, running.required(roomy, X86, scope, X86.variants[1:], True)
        )
    monkeypatch.setattr(resources, "free_memory", lambda: 3 * GIB)
    assert list(running.scope(roomy, X86.platform, X86.variants).blocked) == ["serve"]
    roomy.host = Host("x86_64", "Haswell", roomy.host.flags, "2.28")
    assert "glibc 2.31" in running.scope(roomy, X86.platform, X86.variants).blocked["kernels"]
