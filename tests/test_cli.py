"""The command-line contract, through both entry points."""

import json
import os
import pty
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from support.listed import NEWEST

X86 = ("--target", "cpu-x86")
ARM = ("--target", "cpu-aarch64", "--onednn", "source")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["build"], "cpu-x86"),
        (["build", "--target", "cuda"], "cpu-x86"),
        (["build", *X86, "--isa", "sse2"], "avx512-amx"),
        (["build", *ARM, "--isa", "all"], "kunpeng-920"),
        (["build", *ARM, "--emulate", "Haswell"], "neoverse-n1"),
        (["build", *ARM, "--dep", "blas=."], "acl=PATH, onednn=PATH"),
        (["build", *ARM, "--dep", "acl=."], "not the source of acl"),
        (["build", *ARM, "--dep", "acl=.", "--dep", "acl=."], "twice"),
        (["build", *ARM[:3], "none", "--dep", "acl=."], "no use for --dep"),
        (["build", *X86, "--onednn", "none"], "auto, prebuilt"),
        (["build", *X86, "--glibc", "2.17"], "2.28"),
        (["build", *X86, "--kernels", "source"], "does not apply"),
        (["build", *X86, "--arch", "aarch64"], "x86_64"),
        (["build", *X86, "--python", "3.9"], "3.11, 3.12, 3.13"),
        (["build", *X86, "--env", "poetry"], "'pyenv', 'conda' or 'system'"),
        (["build", *X86, "--smoke", "all"], "'models' or 'upstream'"),
        (["build", *X86, "--vllm", "latest"], "0.35.0"),
        (["build", *X86, "--vllm", "0.6.6.post1"], "too old"),
        (["build", *X86, "--jobs", "abc"], "integer"),
        (["build", *X86, "--jobs", "0"], "greater than or equal to 1"),
        (["build", *X86, "--jobs"], "--jobs"),
        (["build", *X86, "--isa", "avx2", "--isa", "avx512"], "twice"),
        (["build", *X86, "--isa", "avx2", "--isa=avx512"], "twice"),
        (["build", *X86, "--patch", "absent.patch"], "absent.patch"),
        (["build", *X86, "--model", "./absent"], "config.json"),
        (["build", *X86, "--out", os.devnull], "--out"),
        (["build", *X86, "--tagret", "x"], "--target, --vllm"),
        (["build", *X86, "--dry"], "--dry"),
        (["--dry", "build", *X86], "--dry"),
        (["build", *X86, "targets"], "targets"),
        (["build", *X86, "--", "x"], "--"),
        (["build", "-t", "cpu-x86"], "-t"),
        (["biuld"], "build"),
        (["audit"], "PATH"),
        (["audit", "absent.whl"], "absent.whl"),
        (["smoke", "."], "manifest.json"),
    ],
)
def test_a_wrong_request_exits_2_names_the_choices_and_leaves_nothing(either, words, named):
    done = either(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("error: ") == 1
    assert named in done.stderr
    assert "Traceback" not in done.stderr
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("words", [["build", "--target", "cuda"], ["build", "--nonsense"]])
def test_json_holds_the_error(either, words):
    done = either(*words, "--json")
    assert done.returncode == 2
    assert json.loads(done.stdout)["error"]["kind"] == "request"


def test_debug_shows_the_traceback(either):
    done = either("build", "--target", "cuda", "--debug")
    assert done.returncode == 2
    assert "Traceback" in done.stderr


@pytest.mark.parametrize("words", [["audit", "--help"], ["--help", "audit"]])
def test_help_describes_a_task_and_does_not_run_it(either, words):
    done = either(*words)
    assert done.returncode == 0
    assert "A result folder or a wheel." in done.stdout


def test_list_names_every_task(either):
    listed = either("--list").stdout.split()
    assert {"targets", "plan", "env", "build", "containerfile", "audit", "smoke"} <= set(listed)


def test_targets(either):
    rows = {row["name"]: row for row in json.loads(either("targets", "--json").stdout)["targets"]}
    assert rows["cpu-x86"]["isa"] == ["all", "avx2", "avx512", "avx512-amx", "native"]
    assert rows["ascend-310p"]["kernels"] == ["auto", "source", "prebuilt"]
    assert "manylinux_2_28_x86_64" in either("targets").stdout


def test_plan_needs_no_network_and_writes_nothing(either, server, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.url)
    monkeypatch.setenv("VLLM_FORGE_CONDA_CHANNEL", server.url)
    words = ("plan", *X86, "--isa=avx2", "--python", "3.13", "--env", "conda")
    plan = json.loads(either(*words, "--build-number", "2", "--json").stdout)
    assert plan["wheels"] == [f"vllm-{NEWEST}+cpu.avx2-2-cp311-abi3-manylinux_2_28_x86_64.whl"]
    assert plan["path"] == str(Path(f"dist/cpu-x86/{NEWEST}+cpu.avx2-2-x86_64-py313").absolute())
    assert {item["part"] for item in plan["downloads"]} == {"source", "toolchain", "python"}
    assert "toolchain: " in either(*words).stdout
    assert server.requests == []
    assert list(Path().iterdir()) == [server.root.relative_to(Path.cwd())]


def test_the_plan_of_a_cross_build(forge):
    words = ("plan", *ARM, "--isa", "graviton4", "--glibc", "2.28")
    plan = json.loads(forge(*words, "--json").stdout)
    name = f"vllm-{NEWEST}+cpu.armv82bf16i8mm-cp311-abi3-manylinux_2_28_aarch64.whl"
    assert (plan["wheels"], plan["auto"]["emulate"]) == ([name], "neoverse-n2")
    assert plan["variants"] == ["armv82-bf16-i8mm", "sve128", "sve256"]
    assert plan["smoke"] == ["audit", "kernels", "generate"]
    assert [dep["name"] for dep in plan["deps"]] == ["acl", "onednn"]
    assert "emulator" in {item["part"] for item in plan["downloads"]}
    assert "llguidance (lost: " in forge(*words).stdout
    assert list(Path().iterdir()) == []


def test_a_release_that_the_index_lacks_exits_4(either, server, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.protect("me", "s3cret"))
    done = either("build", *X86)
    assert done.returncode == 4
    assert f"does not have vllm-{NEWEST}.tar.gz" in done.stderr
    assert "s3cret" not in done.stderr


def test_a_required_check_out_of_reach_exits_6_before_any_download(either):
    done = either("build", *X86, "--smoke", "kernels", "--require-smoke")
    assert done.returncode == 6
    assert list(Path().iterdir()) == []


def test_a_cache_that_cannot_be_written_exits_3(either, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_CACHE", f"{os.devnull}/cache")
    done = either("env", *X86)
    assert done.returncode == 3
    assert "VLLM_FORGE_CACHE" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_exits_130(either, monkeypatch, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        monkeypatch.setenv("VLLM_FORGE_INDEX_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        child = subprocess.Popen(
            [*either.command, "build", *X86, "--json"],
            stdout=subprocess.PIPE,
            # A background job inherits "ignore Ctrl-C" from its shell.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        with silent.accept()[0]:
            child.send_signal(number)
            output, _ = child.communicate(timeout=60)
    assert child.returncode == 130
    assert json.loads(output)["error"]["kind"] == "interrupted"


def test_only_a_terminal_gets_a_live_display(forge, server, monkeypatch):
    monkeypatch.setenv("VLLM_FORGE_INDEX_URL", server.url)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b" not in forge("env", *X86).stderr
    ours, theirs = pty.openpty()
    subprocess.run([*forge.command, "env", *X86], stderr=theirs, check=False)
    os.close(theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "\x1b[" in shown
    assert "fetch" in shown
