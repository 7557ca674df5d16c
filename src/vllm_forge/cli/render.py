"""Each task's result as text for people. `--json` prints the same result as it is."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from itertools import groupby, starmap
from typing import Any

from vllm_forge import backends

Result = dict[str, Any]
_MOST_DIFFERENCES = 5


def _near(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative


def _row(label: str, text: object) -> str:
    return f"{label:<12} {text}"


def targets(result: Result) -> Iterator[str]:
    for target in result["targets"]:
        yield f"{target['name']}: {target['description']}"
        for label, text in backends.for_target(target["name"]).target_rows(target):
            yield f"  {label:<9} {text}"


def _left_out(result: Result) -> Iterator[str]:
    for name, loss in result["left_out"].items():
        yield _row("left out", f"{name} (lost: {loss})")


def plan(result: Result) -> Iterator[str]:
    for wheel in result["wheels"]:
        yield _row("wheel", wheel)
    yield _row("result", _near(result["path"]))
    yield from starmap(_row, backends.for_target(result["target"]).plan_rows(result))
    for dep in result["deps"]:
        yield _row("library", f"{dep['name']} from {dep['source']}")
    yield from _left_out(result)
    python = result["python"]
    missing = " (to be installed)" if python["env"] == "pyenv" and not python["executable"] else ""
    yield _row("python", f"{python['version']} from {python['env']}{missing}")
    yield _row("patches", ", ".join(result["patches"]) or "none")
    yield _row("jobs", result["jobs"])
    yield _row("checks", ", ".join(result["smoke"]))
    for part, items in groupby(result["downloads"], key=lambda item: item["part"]):
        size = sum(item["size"] for item in items if not item["cached"])
        yield _row("download", f"{part}: " + (f"{size / 1e6:.0f} MB" if size else "in the cache"))
    torch = result["torch"]
    others = ", vLLM's other dependencies" if "kernels" in result["smoke"] else ""
    yield _row(
        "install", f"cmake, ninja, torch {torch['version']} (index: {torch['index']}){others}"
    )


def env(result: Result) -> Iterator[str]:
    yield _row("python", result["python"]["executable"])
    if result["compiler"]:
        yield _row("compiler", result["compiler"])
    yield "Ready: `build` with the same options has nothing left to download."


def bundle(result: Result) -> Iterator[str]:
    for part in result["not_included"]:
        yield _row("not in it", part)
    yield f"{_near(result['path'])} ({result['size'] / 1e9:.1f} GB, for {result['arch']})"
    yield f"Unpack it with tar, and run {result['launcher']} build"


def lock(result: Result) -> Iterator[str]:
    yield _row("release", f"{result['vllm']}, torch {result['torch']}, as {result['recipe']}")
    yield from map(_near, result["files"])
    for step, pieces in result.get("changed", {}).items():
        yield f"`{step}` stands in for code that has changed since {result['seen']}:"
        yield from (f"  {piece}" for piece in pieces)


def containerfile(result: Result) -> Iterator[str]:
    yield _row("context", _near(result["path"]))
    yield _row("image", result["image"])
    yield _row("built with", result["engine"]) if result["engine"] else result["command"]


def checks(result: Result) -> Iterator[str]:
    """A line for each run of checks that share a group and an outcome."""

    def outcome(check: Result) -> tuple[str, ...]:
        return check["name"].rpartition(".")[0], check["status"], check["reason"], check["cpu"]

    several_cpus = len({check["cpu"] for check in result["checks"]} - {None}) > 1
    say_where = several_cpus or any(check["emulated"] for check in result["checks"])
    for (group, status, reason, cpu), members in groupby(result["checks"], key=outcome):
        parts = [check["name"].rpartition(".")[2] for check in members]
        name = f"{group}.{parts[0]}" if len(parts) == 1 else f"{group}: {', '.join(parts)}"
        where = f" on {cpu}" if cpu and say_where else ""
        yield _row(status.replace("_", " "), name + where + (f" ({reason})" if reason else ""))


def build(result: Result) -> Iterator[str]:
    yield from checks(result)
    yield from _left_out(result)
    for wheel in result["wheels"]:
        yield _near(f"{result['path']}/{wheel['file']}")
    if lacking := ", ".join(result["unresolved"]):
        yield f"This result will not install, because no configured index has {lacking}."
        yield backends.for_target(result["target"]).advice_for_unresolved(result["unresolved"])


def _short(value: str | None) -> str:
    return "none" if value is None else re.sub(r"\b([0-9a-f]{8})[0-9a-f]{32,}", r"\1", value)


def differences(result: Result) -> Iterator[str]:
    """On one screen."""
    for part, found in result.get("differences", {}).items():
        shown = [f"{name}: {_short(a)} -> {_short(b)}" for name, (a, b) in found.items()]
        shown.sort(key=lambda line: ".dist-info/" in line)
        if len(shown) > _MOST_DIFFERENCES:
            shown[_MOST_DIFFERENCES - 1 :] = [
                f"and {len(shown) - _MOST_DIFFERENCES + 1} more; see --json"
            ]
        for number, line in enumerate(shown or ["the same"]):
            yield _row("" if number else part, line)
    if answers := result.get("answers"):
        same = f"{answers['same_tokens']} of {answers['prompts']} have the same tokens"
        gap = f"log probabilities differ by up to {answers['largest_gap']:.2g}"
        yield _row(
            "answers", f"{'changed' if answers['changed'] else 'the same'}: {same}, and {gap}"
        )
    for name, row in result.get("speed", {}).items():
        rates = "{} -> {} tokens a second".format(*row["tokens_per_second"])
        ratio = f"B takes {row['time_ratio']:.2f} ± {row['noise']:.2f} times as long"
        yield _row(name, f"{rates}; {ratio}" + (", so it is slower" if row["slower"] else ""))


def compare(result: Result) -> Iterator[str]:
    yield from starmap(_row, zip("AB", result["compared"], strict=True))
    yield from differences(result)


def rebuild(result: Result) -> Iterator[str]:
    yield from differences(result)
    for wheel in result["wheels"]:
        yield f"{wheel['file']} has the same bytes: sha256 {wheel['sha256']}"


def clean(result: Result) -> Iterator[str]:
    for kind in sorted({item["kind"] for item in result["removed"]}):
        sizes = [item["bytes"] for item in result["removed"] if item["kind"] == kind]
        yield _row(kind, f"{sum(sizes) / 1e6:,.0f} MB in {len(sizes)}")
    if result["in_use"]:
        yield _row("in use", f"{len(result['in_use'])} spared")
    freed, left = (f"{result[key] / 1e9:.1f} GB" for key in ("freed_bytes", "size_bytes"))
    verb = "Would free" if result["dry_run"] else "Freed"
    yield f"{verb} {freed}, leaving {left} in {result['cache']}."


def host(result: Result) -> Iterator[str]:
    for note in result.get("host", ()):
        yield _row(note["name"], note["detail"])
        if note["fix"]:
            yield from (_row("", line) for line in f"{note['status']}: {note['fix']}".splitlines())


def doctor(result: Result) -> Iterator[str]:
    yield from host(result)
    yield f"For this host: {result['command']}" if result["command"] else "No target runs here."


def install(result: Result) -> Iterator[str]:
    prefix = shlex.quote(_near(result["prefix"]))
    if not result["version"]:
        yield f"{prefix} has the dependencies. Next: vllm-forge install PATH --prefix {prefix}"
        return
    held = f"vLLM {result['version']}" + "".join(f", with {name}" for name in result["extras"])
    yield f"{prefix} has {held}. Next: vllm-forge serve MODEL --prefix {prefix}"


def develop(result: Result) -> Iterator[str]:
    yield _row(
        "vLLM", f"{result['version']}, {result['build_type']}, from {_near(result['source'])}"
    )
    yield _row("clangd", _near(result["compile_commands"]))
    variables = (f"{name}={shlex.quote(text)}" for name, text in result["variables"].items())
    yield _row("run", " ".join([*variables, shlex.quote(_near(result["python"]))]))


def _gib(size: int) -> str:
    return f"{size / (1 << 30):,.2f} GiB"


def _sizes(result: Result) -> Iterator[str]:
    def mark(key: str) -> str:
        return " (an estimate)" if key in result["estimated"] else ""

    yield _row("kind", result["kind"])
    yield _row("dtype", f"{result['dtype']}, with the {result['kernels']} kernels")
    weights = _gib(result["weights_bytes"]) + mark("weights_bytes")
    weights += f" in {result['quantize']}" if result["quantize"] else ""
    yield _row("weights", f"{weights}, {result['parameters']:,} parameters")
    each = f"{result['kv_bytes_per_token']:,} bytes a token{mark('kv_bytes_per_token')}"
    yield _row("KV cache", f"{_gib(result['kv_cache_bytes'])}, at {each}")
    if result["users"] and result["fits"]:
        tokens = f"{result['tokens_per_user']:,} tokens each"
        yield _row("users", f"{result['users']:,} at once, with {tokens} (see --users)")
    yield _row(
        "context", f"{result['max_context']:,} of the model's {result['model_max_context']:,}"
    )
    yield _row("memory", f"about {_gib(result['peak_bytes'])} of {_gib(result['free_bytes'])} free")
    nodes = ", ".join(str(node["number"]) for node in result["nodes"])
    threads = f", with {result['threads']} threads in all" if result["threads"] else ""
    yield _row("workers", f"{result['tensor_parallel_size']}, on node {nodes}{threads}")
    code = "it has some; vLLM needs it unless it knows the architecture"
    yield _row("remote code", code if result["remote_code"] else "none")


def fit(result: Result) -> Iterator[str]:
    if result["dtype"]:
        yield from _sizes(result)
    if result["runs"] is False:
        yield f"It does not run. {result['reason']}"
    else:
        yield "It fits." if result["fits"] else "It does not fit."
        if modes := result["fits_with_quantize"]:
            yield f"It would fit with --quantize {' or '.join(modes)}, which costs some accuracy."
        yield from filter(None, [result["reason"]])


def serve(result: Result) -> Iterator[str]:
    yield f"Ready: {result['model']} at {result['url']}"


def probe(result: Result) -> Iterator[str]:
    yield from checks(result)
    speed = result["tokens_per_second"]
    measured = f"; {speed} tokens a second for one request" if speed else ""
    yield f"{result['model']!r} at {result['url']}: {', '.join(result['offers'])}{measured}"


def image(result: Result) -> Iterator[str]:
    yield _row("context", _near(result["path"]))
    yield f"Built {result['tag']}." if result["engine"] else f"Build it with: {result['command']}"
    yield f"Run it with: {result['run']}"


def explain(result: Result) -> Iterator[str]:
    for finding in result["findings"]:
        yield f"{finding['kind']}, line {finding['line_number']}"
        yield from (_row(f"  {part}", finding[part].strip()) for part in ("line", "cause", "fix"))
        yield from (_row("  evidence", seen) for seen in finding["evidence"])
    if not result["findings"]:
        yield "No error found. If the log is compressed or is not UTF-8, convert it first."


def matrix(result: Result) -> Iterator[str]:
    for job in result["include"]:
        yield f"{job['name']:<29} vLLM {job['vllm']} on {job['runner']}"


def newer(result: Result) -> Iterator[str]:
    found = result["vllm"]
    yield f"vLLM {found} is out." if found else f"Nothing is newer than {result['listed']}."
    yield from (
        f"{name} {version} is out." for name, version in result["plugins"].items() if version
    )


def backtest(result: Result) -> Iterator[str]:
    for row in result["releases"]:
        yield _row(row["status"], f"{row['vllm']} for {row['target']}, as {row['recipe']}")


def index(result: Result) -> Iterator[str]:
    yield from (_row("added", name) for name in result["added"])
    yield from (_row("index", name) for name in result["indexes"])
    yield _near(f"{result['path']}/index.html")


audit = smoke = checks
