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
from vllm_forge.diagnose import lines, rules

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
        assert {*rule.only_with, *rule.not_with} <= {*known.signs, *known.platforms}
        assert rule.platform in (None, *known.platforms)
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


def test_a_line_with_two_causes_names_both():
    found = kinds("RuntimeError: Failed to infer device type")
    assert found == ["cuda-wheel-on-non-cuda-host", "ascend-runtime-libs-missing"]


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
