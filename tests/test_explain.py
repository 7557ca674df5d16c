import gzip
import io
import json
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st

from vllm_forge import diagnose
from vllm_forge.diagnose import evidence, lines, rules

FAILURES = tomli.loads(
    Path(__file__).with_name("data").joinpath("failures.toml").read_text("utf-8")
)
HEALTHY = """\
-- Performing Test HAVE_ERROR_H - Failed
CMake Warning at TorchConfig.cmake:22 (message): static library kineto_LIBRARY-NOTFOUND not found.
a.cpp:3:9: warning: unused variable 'error'
INFO [importing.py:68] Triton not installed or not compatible.
WARNING [worker.py:9] libiomp is not found in LD_PRELOAD. For best performance, ...
WARNING [x.py:1] ImportError: optional part
[W utils.cpp:66] Warning: numa_migrate_pages failed. errno: 1 (function init_cpu_threads_env)
INFO OMP threads binding of Process 7:
INFO \tOMP tid: 7, core 10
INFO \tOMP tid: 8, core 11
INFO \tVLLM_CPU_OMP_THREADS_BIND='0-7', auto_setup=False
INFO:     127.0.0.1:1 - "GET /favicon.ico HTTP/1.1" 404 Not Found
INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" 200 OK
"""


def kinds(text):
    return [finding.rule.kind for finding in diagnose.scan(io.StringIO(text))]


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, texts in FAILURES.items() for t in texts])
def test_each_kind_is_named_first_and_alone(kind, text):
    assert kinds(f"{HEALTHY}{text}\n{HEALTHY}")[0] == kind


def test_every_rule_has_an_example_and_is_quick_to_look_for():
    known = rules.load()
    assert {rule.kind for rule in known.rules} == set(FAILURES)
    assert all(pattern.words and rules.compiled(pattern.source) for pattern in rules.patterns())


def test_the_rules_name_only_signs_and_kinds_that_exist():
    known = rules.load()
    for rule in known.rules:
        assert {*rule.only_with, *rule.not_with} <= {*known.signs}
        assert rule.despite in (None, *known.signs)
        assert not rule.despite or all("(?P<name>" in pattern for pattern in rule.patterns)
        assert set(rule.hides) <= set(FAILURES)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"No module named 'a\.b", ["no module named", "a", "b"]),
        (r"lib(cuda|hip)\.so: cannot open", ["so", "cannot open"]),
        (r"\w+Tokenizer has packages? (not )?found here(?!x)", ["has", "found here"]),
    ],
)
def test_only_whole_words_are_looked_for(pattern, expected):
    assert [phrase.decode().strip() for phrase in rules.phrases(pattern)] == expected


def test_a_healthy_log_has_no_findings():
    assert kinds(HEALTHY) == []
    assert kinds(FAILURES["harmless"][0] + "\nINFO: Application startup complete.") == []


@pytest.mark.parametrize(
    ("line", "unsure"),
    [
        ("RuntimeError: Failed to infer device type", True),
        ("AttributeError: module 'vllm' has no attribute '__version__'", True),
        ("a.cpp:1:2: error: 'aclrtGetId' was not declared in this scope", True),
        ("ValueError: No available memory for the cache blocks.", True),
        ("ValueError: Model architectures ['A'] are not supported for now.", True),
        ('  File "torch/distributed/a.py", line 1, in f\nRuntimeError: EADDRINUSE', True),
        ("OSError: [Errno 98] Address already in use", False),
    ],
)
def test_a_line_with_several_causes_says_possibly(line, unsure):
    found = diagnose.first_error([line]).describe()
    assert found["possibly"] == unsure
    # `serve` shows only the fix, and a build shows the cause.
    assert {found[part].startswith("Possibly: ") for part in ("cause", "fix")} == {unsure}


def test_the_evidence_is_shown(forge):
    text = FAILURES["header-shadowed"][0]
    Path("log").write_text(text)
    probe = "line 1: Performing Test HAVE_ACLRT_GET_ID - Success"
    assert f"  evidence   {probe}\n" in forge("explain", "log").stdout
    (found,) = json.loads(forge("explain", "log", "--json").stdout)["findings"]
    assert (found["possibly"], found["evidence"]) == (True, [probe])
    assert diagnose.first_error(text.splitlines()).excerpt.endswith(probe)


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        ("-- Performing Test HAVE_ACLRT_GET_ID - Failed", "ascend-cann-too-old"),
        ("-- Performing Test HAVE_ACLRT_GET_ID_EX - Success", "ascend-cann-too-old"),
        ("Successfully installed vllm-ascend-0.9.0 my-vllm-1.0", "vllm-not-installed"),
        ("Requirement already satisfied: ray in /envs/vllm (from vllm)", "vllm-not-installed"),
    ],
)
def test_a_line_about_something_else_contradicts_nothing(other, kind):
    error = "a.cpp:1:2: error: 'aclrtGetId' was not declared"
    assert kinds(f"{other}\n{error if 'cann' in kind else 'bash: vllm: command not found'}") == [
        kind
    ]


@given(st.from_regex(r"[a-z]{2,6}(_[a-z]{2,6}){0,3}", fullmatch=True))
def test_a_name_is_found_however_a_tool_spells_it(name):
    for spelt in (f"HAVE_{name.upper()}", f"{name.replace('_', '-')}-1.0+cpu", f"{name}>=1"):
        assert evidence.presence(name, [(3, f"1 {spelt} 2")]) == [f"line 3: 1 {spelt} 2"]
        assert evidence.presence(f"{name}9", [(3, spelt)]) == []


@pytest.mark.parametrize(
    ("given", "shown", "unsure"),
    [
        ("non-default args: {'model': 'a', 'enforce_eager': True}", "already True", True),
        ("args: Namespace(model='a', enforce_eager=False)", "False", False),
        ("+ vllm serve a --enforce-eager --port 1", "already given", True),
        ("+ vllm serve a --no-enforce-eager", None, False),
    ],
)
def test_a_fix_that_the_arguments_already_follow_puts_its_cause_in_doubt(given, shown, unsure):
    (found,) = diagnose.scan(io.StringIO(f"{given}\nRuntimeError: error code is 107027"))
    assert found.evidence == ((f"line 1: --enforce-eager is {shown}",) if shown else ())
    assert found.rule.cause.startswith("Possibly: ") == unsure


@given(st.sampled_from(["float16", "bfloat16", "float32"]), st.integers(0, 2))
def test_an_argument_is_read_in_each_form(value, form):
    forms = [
        "--kv-cache-dtype auto --dtype {}",
        "kv_cache_dtype=auto, dtype=torch.{},",
        "'dtype': '{}'",
    ]
    seen = [(1, "--dtype half"), (2, forms[form].format(value))]
    ((shown, followed),) = evidence.arguments("Pass --dtype float16.", seen)
    assert shown.startswith("line 2: --dtype is ") and shown.endswith(value)
    assert followed == (value == "float16")


def test_the_cause_ranks_above_noise_and_what_follows_from_it():
    order = ("harmless", "python-error", "compile-error", "build-out-of-memory")
    assert kinds("\n".join(FAILURES[kind][0] for kind in order)) == [order[-1], "harmless"]


@given(st.integers(1, 3000), st.integers(0, 9000), st.sampled_from(["\n", "x", "\x1b[0m\n"]))
def test_a_match_is_found_wherever_the_blocks_end(block, before, filler):
    text = filler * before + "\n\x1b[1mIllegal\x1b[0m instruction\n" + filler * 50
    with mock.patch.object(lines, "_BLOCK", block + 500):
        (found,) = diagnose.scan(io.StringIO(text))
    assert (found.excerpt, found.number) == ("Illegal instruction", before * ("\n" in filler) + 2)


def test_a_line_copied_from_a_web_page():
    (found,) = diagnose.scan(io.StringIO("Illegal\xa0instruction\xa0 \n"))
    assert found.excerpt == "Illegal instruction"


@pytest.mark.parametrize("saved", ["plain", "windows", "rotated", "with a NUL", "latin-1"])
def test_a_log_as_people_save_it(either, saved):
    text = "é 1%\ré 2%\nget http://me:s3cret@host/ [SSL: CERTIFICATE_VERIFY_FAILED]\n"
    Path("日志").write_bytes(
        {
            "plain": text.encode(),
            "windows": text.replace("\n", "\r\n").encode("utf-8-sig"),
            "rotated": bytes(5000) + text.encode(),
            "with a NUL": b"a\0" + text.encode(),
            "latin-1": text.encode("latin-1"),
        }[saved]
    )
    with Path("日志").open("rb") as log:
        piped = subprocess.check_output([*either.command, "explain", "-", "--json"], stdin=log)
    (found,) = json.loads(piped)["findings"]
    assert (found["kind"], found["line_number"]) == ("tls-untrusted-ca", 2)
    assert "s3cret" not in found["line"]
    assert "VLLM_FORGE_CA_BUNDLE" in either("explain", "日志").stdout


@pytest.mark.parametrize(
    "content",
    ["a\r\nBus error\r\nb\r\n".encode("utf-16"), gzip.compress(b"Bus error" * 9, mtime=0)],
)
def test_what_is_not_text_is_named(forge, content):
    Path("log").write_bytes(content)
    done = forge("explain", "log")
    assert (done.returncode, "compressed or is not UTF-8" in done.stdout) == (0, True)
    assert forge("explain", "absent").returncode == forge("explain", ".").returncode == 2
