"""Which of a log's lines is the root error, however the log was written down."""

import io
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_forge import diagnose

FAILURES = tomli.loads(
    Path(__file__).with_name("data").joinpath("failures.toml").read_text("utf-8")
)
PREFIXES = [
    "",
    "      ",
    "2026-03-04T05:06:07.1234567Z ",
    "build\tRun tests\t2026-03-04T05:06:07.1234567Z ",
    "[2026-03-04T05:06:07.123Z] ",
    "#12 34.56 ",
    "34.56 ",
    "vllm-1  | ",
    "vllm-1  | 2026-03-04T05:06:07.123456789Z ",
    "[pod/vllm-0/server] ",
    "2026-03-04T05:06:07.123456789+08:00 stderr F ",
    "Mar 04 05:06:07 node1 vllm[812]: ",
    "[rank3]: ",
    "(EngineCore_DP0 pid=41) ",
    "\x1b[1;36m(VllmWorker rank=0 pid=41)\x1b[0;0m ",
    "(RayWorkerWrapper pid=41, ip=10.0.0.2) ",
    "#7 1.5 (EngineCore pid=4) (Worker_TP0 pid=5) ",
]
LOGGED = "(Worker pid=5) ERROR 03-04 05:06:07 [executor.py:94] "
NOISE = [
    "Collecting numpy",
    "[3/9] Building CXX object CMakeFiles/_C.dir/error.cpp.o",
    "-- Performing Test HAVE_ERRNO - Failed",
    "a.cpp:3:9: warning: unused variable 'error'",
    "WARNING 03-04 05:06:07 [a.py:1] ImportError: libGL.so.1: cannot open shared object file",
    "INFO 03-04 05:06:07 [a.py:1] Received request: 'why No space left on device?'",
    '   12 |   puts("Illegal instruction");',
    '    raise OSError("Address already in use")',
    "+ grep 'Bus error' old.log",
    "Loading:  10%|#   | 1/9 [00:01<00:08]\rLoading:  20%|##  | 2/9 [00:02<00:07]",
    "",
]
TRACE = 'Traceback (most recent call last):\n  File "/v/a.py", line 3, in f\n    g()\n'
CAUSED = "\n\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
STARTED = "INFO:     Application startup complete.\n"
DIED = "RuntimeError: Engine core initialization failed. See root cause above.\n"
ASCEND = "INFO Platform plugin ascend is activated\n"
CPU = "INFO Automatically detected platform cpu.\n"
IN_USE = "OSError: [Errno 98] Address already in use\n"

EXAMPLES = st.sampled_from([text for texts in FAILURES.values() for text in texts])
seeded = settings(derandomize=True, deadline=None, max_examples=300)


def scan(text):
    return diagnose.scan(io.StringIO(text))


def root(text):
    found = scan(text)[0]
    return found.rule.kind, found.number, found.line


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


@seeded
@given(
    EXAMPLES,
    st.sampled_from(PREFIXES),
    st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    st.lists(st.sampled_from(NOISE), max_size=5),
    st.lists(st.sampled_from(NOISE), max_size=5),
)
def test_prefixes_line_ends_and_noise_change_nothing(example, prefix, ending, before, after):
    kind, number, line = root(example)
    text = prefixed(prefix, "\n".join([*before, "start", example, "", "end", *after]))
    assert root(text.replace("\n", ending)) == (kind, number + len(before) + 1, line)


@seeded
@given(st.lists(st.sampled_from(NOISE)), st.sampled_from(PREFIXES))
def test_noise_alone_has_no_findings(noise, prefix):
    assert scan(prefixed(prefix, "\n".join(noise))) == []


@seeded
@given(st.lists(st.sampled_from([*NOISE, TRACE, CAUSED, STARTED]) | st.text(max_size=9)), st.data())
def test_a_log_with_an_error_line_always_has_a_finding(others, data):
    line = data.draw(st.sampled_from(PREFIXES) | st.text(max_size=9)) + "ERROR: odd"
    others.insert(data.draw(st.integers(0, len(others))), line)
    assert scan("\n".join(others))


@pytest.mark.parametrize("prefix", [*PREFIXES, LOGGED])
@pytest.mark.parametrize("link", [CAUSED, DURING])
def test_a_wrapper_with_a_rule_does_not_outrank_a_cause_without_one(prefix, link):
    text = prefixed(prefix, f"{TRACE}KeyError: 'odd'{link}{TRACE}MemoryError: no room") + DIED
    assert root(text) == ("python-error", 4, "KeyError: 'odd'")
    assert "not known" in scan(text)[0].rule.cause


def test_a_chain_that_python_really_printed():
    code = "try:\n import absent_one\nexcept ImportError as e:\n raise OSError('Bus error') from e"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert root(said)[::2] == (
        "python-package-missing",
        "ModuleNotFoundError: No module named 'absent_one'",
    )


def test_the_lines_of_two_workers_are_read_apart():
    first = prefixed("(W pid=1) ", f"{TRACE}StopIteration{DURING}{TRACE}KeyError: 'odd'")
    second = prefixed("(W pid=2) ", "INFO 03-04 05:06:07 [a.py:1] Starting to load model\n" * 11)
    both = zip(first.splitlines(True), second.splitlines(True), strict=False)
    assert root("".join(map("".join, both)))[2] == "KeyError: 'odd'"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (
            "pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
            "  Value error, Odd. [type=value_error]\n    For further information visit the docs",
            "Value error, Odd. [type=value_error]",
        ),
        ("error: Failed to read `a`\n  cause: Failed to parse\n  cause: odd", "cause: odd"),
        ("\u00d7 Failed to read `a`\n├─▶ Failed to parse\n╰─▶ odd", "╰─▶ odd"),
        ("CMake Error at a.cmake:3 (message):\n  Odd", "CMake Error at a.cmake:3 (message): Odd"),
        (f"{TRACE}AssertionError\nProcess Worker-1:", "AssertionError, at: g()"),
        (f"{TRACE}a.b.TooFew: odd\nmake: *** [all] Error 2", "a.b.TooFew: odd"),
        (
            f"subprocess.CalledProcessError: Command 'a' returned non-zero exit status 1.{CAUSED}"
            f"RuntimeError: Error raised in subprocess:\n{TRACE}KeyError: 'odd'",
            "KeyError: 'odd'",
        ),
        (
            "error: subprocess-exited-with-error\n  fatal: bad revision\n  FAILED: a.o\n"
            "  a.cpp:1:2: error: odd\nSuccessfully built b\nERROR: Failed building wheel for vllm",
            "a.cpp:1:2: error: odd",
        ),
        (
            "RuntimeError: call failed\nEZ9999: Inner Error!\nEZ9999: [PID: 3] odd size",
            "RuntimeError: call failed EZ9999: [PID: 3] odd size",
        ),
        ("FAILED: a.o\n/my files/a.cpp:1:2: error: odd", "/my files/a.cpp:1:2: error: odd"),
        ("Loading:  10%|#   | 1/9 [00:01<00:08]KeyError: 'odd'", "KeyError: 'odd'"),
        (f"INFO 03-04 05:06:07 [a.py:1] Up {LOGGED}KeyError: 'odd'", "KeyError: 'odd'"),
        (f"{TRACE}KeyError: 'odd'\n\n{TRACE}{IN_USE}", "KeyError: 'odd'"),
    ],
)
def test_an_unknown_error_is_shown_by_its_most_telling_line(text, line):
    (found,) = scan(text)
    assert (found.rule.level, found.line) == ("symptom", line)


@pytest.mark.parametrize(
    "passed",
    [
        f"{TRACE}{IN_USE}{STARTED}",
        f"{TRACE}{IN_USE}INFO 03-04 05:06:07 [a.py:1] Starting to load model a\n",
        "fatal: unable to access 'https://github.com/a/b/'\nSuccessfully installed a-1\n",
        "ERROR 03-04 05:06:07 [a.py:1] Network is unreachable, retrying 1 of 2\n",
        f"Exception ignored in: <function f>\n{TRACE}{IN_USE}\n",
        "get_mempolicy: Operation not permitted\n",
        prefixed("WARNING 03-04 05:06:07 [a.py:1] ", TRACE + IN_USE),
        "WARNING Failed to import from vllm._C: ImportError('libcuda.so.1: cannot open it')\n",
    ],
)
def test_what_the_run_got_over_is_not_the_cause(passed):
    assert [found.line for found in scan(f"{passed}{TRACE}KeyError: 'odd'")] == ["KeyError: 'odd'"]
    assert {found.rule.level for found in scan(passed)} <= {"remark"}


def test_an_old_warning_does_not_explain_a_later_install():
    warning = "WARNING: Retrying after connection broken by 'ProxyError()'\n"
    error = "ERROR: No matching distribution found for a"
    assert root(warning + error)[0] == "proxy-failed"
    assert root(f"{warning}Successfully installed b-1\n{error}")[0] == "version-not-on-index"


def test_a_failed_request_is_named_unless_something_worse_follows():
    failed = f'{STARTED}{IN_USE}INFO:     10.0.0.2:4 - "POST /v1/completions HTTP/1.1" 200 OK\n'
    assert root(failed)[0] == "port-in-use"
    assert root(f"{failed}KeyError: 'odd'")[0] == "python-error"


def test_a_crash_counts_after_start_up_and_after_a_restart():
    crash = f"{TRACE}TypeError: 'function' object is not subscriptable\n{DIED}"
    for text in (STARTED + crash, STARTED + crash + STARTED):
        assert root(ASCEND + text)[0] == "ascend-triton-conflict"


@pytest.mark.parametrize(
    ("error", "on_ascend", "elsewhere"),
    [
        ("TypeError: 'function' object is not subscriptable", "triton-conflict", "python-error"),
        (
            "RuntimeError: Failed to infer device type",
            "runtime-libs-missing",
            "cuda-wheel-on-non-cuda-host",
        ),
    ],
)
def test_a_rule_fires_only_on_its_platform(error, on_ascend, elsewhere):
    assert [found.rule.kind for found in scan(f"{error}\n{ASCEND}")] == [f"ascend-{on_ascend}"]
    for other in (CPU, TRACE):
        assert [found.rule.kind for found in scan(other + error)] == [elsewhere]


def test_a_traceback_that_is_cut_off_is_not_called_free_of_errors():
    assert root(TRACE)[:2] == ("possible-error", 1)


@pytest.mark.parametrize("ending", ["\n", "\r", " "])
@pytest.mark.parametrize("after", [0, 9000])
def test_a_long_log_is_not_held_in_memory(ending, after):
    line = f"copying a file from one folder to another, which goes well{ending}"
    log = io.StringIO(line * 100_000 + f"Bus error{ending}" + line * after)
    scan("Bus error")  # which loads the rules
    tracemalloc.start()
    try:
        (found,) = diagnose.scan(log)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.number, "Bus error" in found.line) == (100_001 if ending == "\n" else 1, True)
    assert peak < 4 << 20


FILES = {
    "/src/vllm/.venv/lib/python3.12/site-packages/vllm_ascend/a.py": "vllm_ascend",
    "/code/vllm/vllm/v1/a.py": "vllm",
    "/v/site-packages/vllm-0.10.1.cpu-py3.12.egg/vllm/a.py": "vllm",
    "torch/_dynamo/a.py": "torch",
    "D:\\v\\Lib\\site-packages\\trl\\a.py": "trl",
    "/home/me/run.py": "/home/me/run.py",
    "/v/site-packages/torch/nn/modules/module.py": None,
    "/envs/vllm/lib/python3.12/json/decoder.py": None,
    "dataclasses.py": None,
    "<frozen importlib._bootstrap>": None,
}


@seeded
@given(st.lists(st.sampled_from(list(FILES)), min_size=1, max_size=6), st.sampled_from(PREFIXES))
def test_the_package_that_failed_and_its_caller_are_named(files, prefix):
    frames = "".join(f'  File "{file}", line 3, in f\n' for file in files)
    (found,) = scan(prefixed(prefix, f"{TRACE}StopIteration\n\n{frames}KeyError: 'odd'"))
    named = [(number, FILES[file]) for number, file in enumerate(files, 6) if FILES[file]]
    names = ", called from ".join([*dict.fromkeys(name for _, name in reversed(named))][:2])
    expected = (f"line {number}: the code that failed is in {names}" for number, _ in named[-1:])
    assert found.evidence == tuple(expected)


@pytest.mark.parametrize(
    ("package", "kind"),
    [("vllm_ascend", "ascend-vllm-version-skew"), ("verl", "vllm-api-mismatch")],
)
def test_the_plugin_is_blamed_only_for_its_own_import(package, kind):
    frame = f'  File "/v/site-packages/{package}/a.py", line 3, in <module>\n'
    assert root(f"{ASCEND}{frame}ImportError: No module named 'vllm.a'")[0] == kind


@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'a.b'",
        "AssertionError",
        "AttributeError: 'NoneType' object has no attribute 'a'",
        "TypeError: unsupported operand type(s) for +: 'int' and 'str'",
    ],
)
def test_an_error_that_could_mean_anything_gets_no_cause(error):
    assert root(ASCEND + TRACE.replace("/v/", "/v/vllm/") + error)[0] == "python-error"


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        ("make: *** [all] Error 127", "system-command-missing"),
        ("building\n" * 9 + "make: *** [all] Error 2", "tool-error"),
        ("ERROR: odd", "tool-error"),
        (f"{TRACE}KeyError: 'odd'", "python-error"),
    ],
)
def test_a_shells_complaint_is_the_cause_only_if_the_run_stopped_there(after, kind):
    assert root(f"/bin/sh: 1: odd: not found\n{after}")[0] == kind


def test_a_known_error_is_shown_after_a_cause_that_is_known_only_in_general():
    found = scan(f"{TRACE}NameError: name 'a' is not defined{DURING}{TRACE}{IN_USE}")
    assert [each.rule.kind for each in found] == ["source-bug", "port-in-use"]


@pytest.mark.parametrize("line", ["tool: cannot do it", "Unable to start", "the request timed out"])
def test_a_complaint_without_the_word_error_is_shown(line):
    assert root(f"start\n{line}")[:2] == ("possible-error", 2)
