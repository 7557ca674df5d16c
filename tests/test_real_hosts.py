"""What vLLM's own code makes of our placement, on imitated hosts."""

import itertools
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from conftest import ROOT
from support.cann import write
from support.hosts import system
from support.models import LLAMA_8B
from test_fit import GIB, SMOL, fitted, machine

from vllm_forge.backends.cpu import host
from vllm_forge.envs.uv import Venv
from vllm_forge.host import numa

pytestmark = pytest.mark.result
CORES = 4


@pytest.fixture
def imitate(context, real_prefix):
    numbers = itertools.count()

    def make(cpulists, quota=None, config=LLAMA_8B):
        """The last node has the most memory."""
        root = Path(f"host{next(numbers)}").absolute()
        owners = {c: n for n in reversed(cpulists) for c in numa.parse_list(cpulists[n])}
        system(root / "sys/devices/system", cpulists, 12 << 20, len(owners))
        nodes = numa.nodes(owners, root / "sys/devices/system")
        nodes[-1] = replace(nodes[-1], free=nodes[-1].free + GIB)
        here = replace(machine(999, native=("bfloat16",)), nodes=nodes, quota=quota)
        placed, allowed = fitted(config, here).placement, list(owners)
        with (
            mock.patch.object(numa, "nodes", lambda: nodes),
            mock.patch.object(os, "sched_setaffinity") as held,
        ):
            variables = host.server_environment(context(), Venv(real_prefix), placed, {})
        given = {"root": str(root), "variables": variables, "count": len(placed.nodes)}
        given["allowed"] = held.call_args.args[1] if held.called else sorted(allowed)
        return placed, given | {"cpus": [(cpu, cpu, node) for cpu, node in sorted(owners.items())]}

    return make


def test_each_worker_gets_its_own_cores_and_the_memory_that_fit_counted(imitate, real_prefix):
    def apart(count):
        return {n: f"{n * CORES}-{(n + 1) * CORES - 1}" for n in range(count)}

    cases = itertools.product((2, 4, 8), (None, 4), (LLAMA_8B, SMOL))
    hosts = [imitate(apart(count), quota, config) for count, quota, config in cases]
    hosts += [imitate(dict.fromkeys(range(8), "0-3")), imitate(apart(1)), imitate(apart(1))]
    old = ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat")
    for (_, given), names, start in zip(
        hosts[-2:],
        (("memory.max", "memory.current", "memory.stat"), old),
        ("", "total_"),
        strict=True,
    ):
        for name, text in zip(
            names,
            (900, 899, f"anon 299\n{start}active_file 200\n{start}inactive_file 400"),
            strict=True,
        ):
            write(Path(given["root"], "sys/fs/cgroup", name), str(text))
    Path("hosts.json").write_text(json.dumps([given for _, given in hosts]))
    argv = [real_prefix / "bin/python", "-B", ROOT / "tests/support/binding.py", "hosts.json"]
    *found, divided, version_2, version_1 = json.loads(
        subprocess.check_output(argv).splitlines()[-1]
    )

    assert {len(workers) for workers in found} == {1, 2, 4, 8}
    for (placed, _), workers in zip(hosts, found, strict=False):
        for node, worker in zip(placed.nodes, workers, strict=True):
            assert (worker["nodes"], worker["threads"]) == ([node.number], placed.threads)
            assert {core // CORES for core in worker["cores"]} == {node.number}
    assert [(each["nodes"], each["free"]) for each in divided] == [(list(range(8)), 96 * GIB)]
    assert version_2[0]["free"] == version_1[0]["free"] == 601
