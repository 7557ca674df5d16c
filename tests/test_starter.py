"""One import for all processes, and each case in which it steps aside. vLLM is a small package."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.cann import write

from vllm_forge.serving.stages import Output
from vllm_forge.serving.starter import Starter

MAIN = """
import multiprocessing, os, resource, signal, sys
def main():
    {first}
    import vllm.entrypoints.cli.serve
    from vllm.v1.executor.multiproc_executor import engine
    resource.setrlimit(resource.RLIMIT_NOFILE, (321, 321))
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    os.environ["VLLM_LATE"] = sys.argv[1]
    {then}
    ours, theirs = multiprocessing.Pipe()
    (started := multiprocessing.get_context("spawn").Process(target=engine, args=[theirs])).start()
    theirs.close()
    print("found", ours.recv(), flush=True)
    started.join()
    sys.exit(started.exitcode)
"""
EXECUTOR = """
import json, multiprocessing, os, resource, signal, sys, threading, time
print("imported", flush=True)
EARLY = os.environ.get("VLLM_EARLY")
{more}
def worker(line):
    signal.raise_signal(signal.SIGUSR1)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    line.send([os.getppid(), os.environ["VLLM_LATE"], os.environ["VLLM_RANK"], EARLY, limit])
    line.recv()

def engine(line):
    found, lines = [], []
    for rank in "01":
        os.environ["VLLM_RANK"] = rank
        ours, theirs = multiprocessing.Pipe()
        started = multiprocessing.get_context("spawn").Process(target=worker, args=[theirs])
        started.start()
        theirs.close()
        parent, *rest = ours.recv()
        found.append([parent == os.getpid(), *rest])
        lines.append((started, ours))
    for started, ours in lines:
        started.kill()
        assert multiprocessing.connection.wait([started.sentinel], 60)
        started.join()
        assert started.exitcode == -9
    line.send(json.dumps(found))
    sys.exit(7)
"""
COMMAND = f"""#!{sys.executable}
from vllm.entrypoints.cli.main import main
if __name__ == "__main__":
    main()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns if a fork was asked, the count of imports, the workers' VLLM_EARLY and the output."""
    monkeypatch.chdir(tmp_path)

    def run(first="", then="", more="", later=None, may_fork=True):
        write(Path("site/vllm/entrypoints/cli/main.py"), MAIN.format(first=first, then=then))
        write(Path("site/vllm/entrypoints/cli/serve.py"), "")
        write(Path("site/vllm/v1/executor/multiproc_executor.py"), EXECUTOR.format(more=more))
        points = "[console_scripts]\nvllm = vllm.entrypoints.cli.main:main"
        write(Path("site/vllm-1.dist-info/entry_points.txt"), points)
        write(Path("site/vllm-1.dist-info/METADATA"), "Name: vllm\nVersion: 1")
        write(command := Path("vllm").absolute(), COMMAND)
        write(Path("ask.py"), "import sys, vllm.v1.executor.multiproc_executor\nint(sys.argv[1])")
        env, lines, reporter = {"PYTHONPATH": str(tmp_path / "site")}, [], mock.Mock()
        with Starter(reporter, Path(sys.executable), may_fork) as starter:
            if may_fork:
                starter.begin(env)
            assert not starter.ran(["ask.py", "no number"], env, 60)
            asked = starter.ran(["ask.py", "1"], env, 60)
            child = starter.serve([str(command), "x"], env | (later or {}), [1, 2], lines.append)
            assert child.process.wait(60) == 7, lines
        (found,) = (json.loads(line[6:]) for line in lines if line.startswith("found "))
        early = found[0][3]
        assert found == [[True, "x", rank, early, 321] for rank in "01"]
        said = " ".join([*lines, str(reporter.note.call_args_list)])
        return asked, lines.count("imported"), early, said

    return run


def test_the_question_the_engine_and_the_workers_share_one_import(start):
    asked, imports, _, said = start(later={"VLLM_NEW": "1"})
    assert (asked, imports, "anew" in said) == (True, 1, False)


def test_a_device_gets_vllms_own_start(start):
    assert start(may_fork=False)[:2] == (False, 4)


@pytest.mark.parametrize(
    ("change", "imports", "early", "why"),
    [
        ({"first": "os.environ['VLLM_EARLY'] = 'a'"}, 4, "a", "before its imports"),
        ({"then": "os.environ['VLLM_EARLY'] = 'b'"}, 4, "b", "another VLLM_EARLY"),
        ({"later": {"VLLM_EARLY": "c"}}, 5, "c", "another VLLM_EARLY"),
        ({"later": {"OMP_NUM_THREADS": "1"}}, 1, None, ""),
        ({"then": "os.environ['GOMP_CPU_AFFINITY'] = '0'"}, 4, None, "another GOMP_CPU_AFFINITY"),
        ({"then": "os.environ['OMP_NUM_THREADS'] = '1'"}, 4, None, "another OMP_NUM_THREADS"),
        ({"then": "os.umask(0o77)"}, 4, None, "other cores or rights"),
        (
            {"more": "threading.Thread(target=time.sleep, args=[99], daemon=True).start()"},
            4,
            None,
            "starts a thread",
        ),
    ],
)
def test_what_a_fork_would_miss_gets_a_new_interpreter(start, change, imports, early, why):
    _, *found, said = start(**change)
    assert (found, why in said) == ([imports, early], True), said


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_routine_lines_only_with_a_fault(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    output, routine, warning = Output(), "(Worker pid=1) INFO a", "(Worker pid=1) WARNING b"
    for line in (routine, warning):
        output.relay(line)
    assert capsys.readouterr().err.splitlines() == [routine] * (not is_terminal) + [warning]
    output.relay("ERROR c")
    assert capsys.readouterr().err.splitlines() == [routine] * is_terminal + ["ERROR c"]
