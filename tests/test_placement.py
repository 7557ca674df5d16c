"""Workers, threads and memory on hosts with several nodes, a quota or a small /dev/shm."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.hosts import system
from support.models import LLAMA_8B
from test_fit import GIB, SMOL, fitted, machine

from vllm_forge.backends.cpu.host import variables
from vllm_forge.errors import RequestError
from vllm_forge.host import numa
from vllm_forge.host.numa import Node
from vllm_forge.models.fit import Overrides

MIB, BIND = 1 << 20, "VLLM_CPU_OMP_THREADS_BIND"


def host(sizes, cores=16, **changes):
    nodes = [
        Node(n, tuple(range(n * cores, (n + 1) * cores)), size * GIB)
        for n, size in enumerate(sizes)
    ]
    return replace(machine(*sizes, native=("bfloat16",)), nodes=nodes, **changes)


def test_threads_take_one_cpu_of_each_core(tmp_path):
    system(tmp_path, {0: "0-1,4-5", 1: "2-3,6-7", 2: ""}, free_kib=4, cores=4)
    assert numa.nodes(range(1, 8), tmp_path) == [Node(0, (1, 4), 4096), Node(1, (2, 3), 4096)]
    assert numa.nodes([2, 3], tmp_path) == [Node(1, (2, 3), 4096)]


def test_nodes_that_list_the_same_cores_are_one(tmp_path):
    system(tmp_path, dict.fromkeys(range(8), "0-3"), free_kib=1945600, cores=4)
    (node,) = numa.nodes(range(4), tmp_path)
    found = fitted(SMOL, replace(machine(15), nodes=[node]))
    assert (round(found.free_bytes / GIB, 1), variables(found.placement)) == (
        14.8,
        {BIND: "0,1,2,3"},
    )


@pytest.mark.parametrize(
    ("here", "threads", "workers", "each"),
    [
        (host([64] * 8), None, 8, 15),
        (host([64] * 8, quota=4), None, 1, 4),
        (host([64] * 8, quota=40), None, 4, 10),
        (host([64] * 8), 16, 1, 16),
        (host([12] * 8, quota=4), None, 2, 2),
        (host([64] * 2, shared_memory=64 * MIB), None, 1, 15),
        (host([64] * 8, shared_memory=700 * MIB), None, 4, 15),
    ],
)
def test_no_more_workers_than_the_host_can_feed(here, threads, workers, each):
    found = fitted(LLAMA_8B, here, Overrides(threads=threads))
    assert (found.fits, len(found.placement.nodes), found.placement.threads) == (
        True,
        workers,
        each,
    )


def test_workers_that_dev_shm_cannot_hold_do_not_fit():
    small = host([12, 12], shared_memory=64 * MIB)
    assert not fitted(LLAMA_8B, small).fits
    assert not fitted(SMOL, small, Overrides(stages=2)).fits
    assert variables(fitted(SMOL, small).placement)["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"


@pytest.mark.parametrize(
    ("overrides", "bound"),
    [(Overrides(workers=2), "0|1"), (Overrides(stages=2, replicas=2), "0|1|0|1")],
)
def test_workers_share_one_node(overrides, bound):
    found = fitted(SMOL, machine(24), overrides)
    assert (found.fits, found.free_bytes, variables(found.placement)) == (
        True,
        24 * GIB,
        {BIND: bound},
    )


@pytest.mark.parametrize("overrides", [Overrides(threads=3), Overrides(threads=1, workers=2)])
def test_threads_that_cannot_be_given_are_refused(overrides):
    with pytest.raises(RequestError, match="--threads"):
        fitted(SMOL, machine(24), overrides)


@given(
    st.lists(st.integers(0, 200), min_size=1, max_size=16),
    st.integers(1, 64),
    st.none() | st.floats(0.1, 300),
    st.sampled_from([0, 64, 400, 1024, 4096]),
    st.integers(4, 400),
    st.sampled_from([SMOL, LLAMA_8B]),
)
def test_what_fits_meets_all_that_vllm_needs(sizes, cores, quota, shm_mib, limit_gib, config):
    here = host(sizes, cores, quota=quota, shared_memory=shm_mib * MIB, free=limit_gib * GIB)
    found = fitted(config, here)
    assert found.fits or min(max(sizes), limit_gib) < 24
    placed, count = found.placement, len(found.placement.nodes)
    taken = [core for node in placed.nodes for core in node.cores]
    assert len(set(taken)) == len(taken)
    assert len({node.number for node in placed.nodes}) == count <= 8
    assert all(set(node.cores) <= set(here.nodes[node.number].cores) for node in placed.nodes)
    assert 1 <= count * placed.threads <= max(1, quota or count * cores)
    if count > 1:
        assert placed.is_bound
        assert {len(node.cores) for node in placed.nodes} == {placed.threads}
        assert shm_mib >= 160 + 240 + 4 * count * placed.threads
    assert (shm_mib < 400) == ("VLLM_ENABLE_V1_MULTIPROCESSING" in variables(placed))
    if found.fits:
        assert found.peak_bytes <= limit_gib * GIB
        assert all(found.peak_bytes / count <= sizes[node.number] * GIB for node in placed.nodes)
