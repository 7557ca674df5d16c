"""Run in a real installation: the cores and the memory that vLLM's own code gives each worker.

The argument lists hosts. Each has an imitated /sys, the variables from `serve`, and its CPUs.
"""

import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import torch
from vllm import _cpu_memory
from vllm.utils import cpu_resource_utils as resources
from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.v1.worker import cpu_worker


def workers(root, variables, allowed, cpus, count):
    def moved(path):
        return f"{root}{path}" if str(path).startswith("/sys/") else path

    config, exists = mock.MagicMock(kv_transfer_config=None), os.path.exists
    parallel, bind = config.parallel_config, mock.Mock()
    parallel.local_world_size, parallel.data_parallel_rank_local = count, 0
    parallel.assigned_physical_gpu_ids, config.cache_config.resolved_gpu_memory_utilization = (
        None,
        1,
    )
    resources.get_cgroup_memory_limit.cache_clear()
    _cpu_memory.NODES = Path(moved("/sys/devices/system/node"))
    _cpu_memory.CGROUP = Path(moved("/sys/fs/cgroup"))
    with (
        mock.patch.dict(os.environ, variables | {"LD_PRELOAD": "libiomp5.so"}),
        mock.patch.object(resources, "open", lambda path: Path(moved(path)).open(), create=True),
        mock.patch.object(os.path, "exists", lambda path: exists(moved(path))),
        mock.patch.multiple(
            resources,
            _get_cpu_list=lambda: [resources.LogicalCPUInfo(*each) for each in cpus],
            get_memory_affinity=lambda: list(range(8)),
        ),
        mock.patch.object(torch.ops._C, "init_cpu_memory_env", bind),
        mock.patch.object(cpu_worker.Worker, "__init__", lambda *_, **__: None),
        mock.patch.object(cpu_worker.CPUWorker, "parallel_config", parallel, create=True),
    ):
        manager = OMPProcessManager(config)
        for rank in range(count):
            with manager.configure_omp_envs(rank, rank):
                cores = list(map(int, re.findall(r"\d+", os.environ.get("KMP_AFFINITY", ""))))
                threads = int(os.environ["OMP_NUM_THREADS"])
            # OpenMP holds the worker's first thread to the first of its cores.
            with mock.patch.object(os, "sched_getaffinity", return_value=cores[:1] or allowed):
                cpu_worker.CPUWorker(config, rank, rank, "")
            nodes = bind.call_args.args[0]
            free = resources.get_memory_node_info(nodes[0]).available_memory
            yield {"cores": cores or allowed, "threads": threads, "nodes": nodes, "free": free}


print(json.dumps([list(workers(**host)) for host in json.loads(Path(sys.argv[1]).read_text())]))
