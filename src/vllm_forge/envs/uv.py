"""Virtual environments and hashed locks, through uv."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from uv import find_uv_bin

from vllm_forge import process
from vllm_forge.context import Context, Failure
from vllm_forge.envs import records
from vllm_forge.envs.own_wheels import OwnWheel
from vllm_forge.envs.python import Python
from vllm_forge.errors import DownloadError, HostError, RequestError
from vllm_forge.network import indexes
from vllm_forge.settings import FLAT, PREFIX, VENDOR_INDEXES, usual_index
from vllm_forge.store.digest import file_sha256
from vllm_forge.store.download import NETWORK_ADVICE, TIMEOUT

TORCH_FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
"""These are compiled against one another, so they come from one index."""

_CPU_LABEL = "+cpu"
_PIN = re.compile(
    r"^([A-Za-z0-9][\w.-]*)(?:===?([^\s;\\]+)| @ (\S+\.whl)).*(?:\n[ \t]+--hash=.*)*", re.MULTILINE
)
_NOT_INSTALLED = re.compile(r"Failed to install: \S+ \(([\w.-]+)==")
_NO_EXTRA = re.compile(r"The package `([\w.-]+) @ .* does not have an extra named (`.*`)")


@dataclass(frozen=True)
class Pin:
    version: str
    text: str
    url: str | None = None
    """Of a wheel that no index has."""

    @property
    def hashes(self) -> list[str]:
        return re.findall(r"--hash=sha256:(\w+)", self.text)


def version_at(url: str) -> str:
    """That of the wheel at this address."""
    return str(parse_wheel_filename(unquote(urlsplit(url).path.rpartition("/")[2]))[1])


def pins(lock: str) -> dict[str, Pin]:
    """The entries of a hashed requirements file, by package name."""
    found = _PIN.finditer(lock)
    return {
        canonicalize_name(m[1]): Pin(m[2] or version_at(m[3]), m[0] + "\n", m[3]) for m in found
    }


def pinned(wheel: Path) -> str:
    """The entry for a wheel that no index has."""
    name, version, *_ = parse_wheel_filename(wheel.name)
    return f"{name}=={version} \\\n    --hash=sha256:{file_sha256(wheel)}\n"


def without(lock: str, names: Collection[str]) -> str:
    for name in pins(lock).keys() & names:
        lock = re.sub(rf"(?m)^{re.escape(pins(lock)[name].text[:-1])}\n?", "", lock)
    return lock


def has_cpu_torch(lock: str) -> bool:
    """Whether it pins a build such as 2.14.0+cpu, which PyPI cannot have."""
    return any("+" in pin.version for name, pin in pins(lock).items() if name in TORCH_FAMILY)


@dataclass(frozen=True)
class Venv:
    root: Path

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def python(self) -> Path:
        return self.bin / "python"

    @property
    def site_packages(self) -> Path:
        """That of its own Python, if an earlier one has left another."""
        found = self.root.glob("lib/python3*/site-packages")
        return max(found, key=lambda site: (self.bin / site.parent.name).exists())


def _if_it_answers(
    ctx: Context, name: str, index: str, project: str, yes: str, no: str
) -> str | None:
    """The index that the setting `name` gives, where `auto` means `index`."""
    if ctx.store.bundle:
        return None
    if (given := getattr(ctx.settings, name)) != "auto":
        return None if given == "none" else str(given)
    if ctx.store.offline:
        ctx.chose(name, ctx.store.recall(name) or "none", "as when last online")
    elif name not in ctx.choices:
        import requests

        from vllm_forge.store.http import HEADERS

        try:
            requests.head(f"{index}/{project}/", headers=HEADERS, timeout=5).raise_for_status()
            ctx.chose(name, index, yes)
        except requests.RequestException:
            ctx.chose(name, "none", no)
        ctx.store.remember(name, ctx.choices[name])
    return None if ctx.choices[name] == "none" else ctx.choices[name]


def torch_index(ctx: Context) -> str | None:
    """The index of torch's CPU builds, or None to take torch from the main index."""
    no = "PyTorch's index does not answer; the main index's build brings 3 GB of CUDA"
    return _if_it_answers(
        ctx, "torch_index", indexes.TORCH_CPU_INDEX, "torch", "it has the CPU builds", no
    )


def vendor_index(ctx: Context, name: str) -> str | None:
    """That of a hardware maker; `name` is one of VENDOR_INDEXES."""
    index = usual_index(name)
    yes, no = "it has what the main index lacks", f"{index} does not answer"
    return _if_it_answers(ctx, name, index, VENDOR_INDEXES[name], yes, no)


def with_nightly(index: str | None, lock: str) -> list[str]:
    """A maker's index, and the one for dated builds below it if the lock has such a build."""
    is_dated = any("dev" in pin.version for pin in pins(lock).values())
    return [index, *[f"{index.rstrip('/')}/nightly"] * is_dated] if index else []


def _uv(ctx: Context, args: process.Argv, failure: Failure, **variables: str) -> list[str]:
    """Addresses travel in variables, where no process list shows their passwords."""
    kept = ("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_CONCURRENT_", "SSL_CLIENT_CERT")
    env = process.environment(network=True, prefixes=kept) | {
        "UV_CACHE_DIR": str(ctx.store.for_uv()),
        "UV_DEFAULT_INDEX": indexes.main_index(ctx.settings),
        "UV_HTTP_TIMEOUT": str(TIMEOUT[1]),
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    if ctx.store.offline:
        env["UV_OFFLINE"] = "1"
    return ctx.run([find_uv_bin(), *args], failure, env=env | variables, cwd=ctx.store.root)


def _from_bundle(ctx: Context) -> list[str]:
    bundle = ctx.store.bundle
    return ["--no-index", "--find-links", bundle.folder.as_uri()] if bundle else []


def _advice(ctx: Context) -> str:
    if ctx.store.bundle:
        return "Make the bundle again with this build's options."
    return "Run `env` with these options while online." if ctx.store.offline else NETWORK_ADVICE


def create(ctx: Context, python: Python, root: Path, *options: str) -> Venv:
    failure = Failure(HostError, f"{python.executable} cannot make a venv.", "Try --env conda.")
    _uv(ctx, ["venv", "--python", python.executable, *options, root], failure)
    return Venv(root)


def _index_variables(urls: Sequence[str]) -> dict[str, str]:
    """They are asked in this order. Hashes make "unsafe" safe: no index can swap a file."""
    *first, last = (url for url in urls if not url.startswith(FLAT))
    variables = {"UV_DEFAULT_INDEX": last, "UV_INDEX_STRATEGY": "unsafe-first-match"}
    variables |= {"UV_INDEX": " ".join(first)} if first else {}
    if flat := [url.removeprefix(FLAT) for url in urls if url.startswith(FLAT)]:
        variables["UV_FIND_LINKS"] = ",".join(flat)
    return variables


def install_lock(
    ctx: Context, python: Path, lock: str, label: str, *, options: process.Argv = ()
) -> None:
    """Install exactly the wheels of `lock`, each checked against its hash."""
    for name, pin in pins(lock).items():  # no index is asked for a private wheel
        for sha256 in ctx.store.private_wheels.keys() & pin.hashes:
            address = ctx.store.private_wheels[sha256].as_uri()
            lock = without(lock, [name]) + f"{name} @ {address} --hash=sha256:{sha256}\n"
    locked, main = pins(lock), indexes.main_index(ctx.settings)

    def install(text: str, hint: str, *urls: str | None) -> None:
        variables = {} if ctx.store.bundle else _index_variables([url for url in urls if url])
        failure = Failure(DownloadError, f"Could not install {label}.", _advice(ctx) + hint)
        with ctx.store.scratch() as scratch:
            (path := scratch / "lock.txt").write_text(text, encoding="utf-8")
            args: process.Argv = [
                *("pip", "install", "--python", python, "--require-hashes", "--no-deps"),
                *("--only-binary", ":all:", *options, *_from_bundle(ctx), "-r", path),
            ]
            _uv(ctx, args, failure, **variables)

    def install_torch(text: str) -> None:
        hint = " This lock needs VLLM_FORGE_TORCH_INDEX to offer torch's CPU builds."
        chosen = ctx.settings.torch_index
        index = {"auto": indexes.TORCH_CPU_INDEX, "none": None}.get(chosen, chosen)
        if chosen == "auto" and ctx.choices.get("torch_index") != index:
            # A company's main index may have these builds, where PyTorch's is out of reach.
            with suppress(DownloadError):
                return install(text, hint, main)
            ctx.log.mark_recovered()
        return install(text, hint, index, main)

    ctx.reporter.note(f"installing {label}")
    if has_cpu_torch(lock) and not ctx.store.bundle:
        # Apart from the rest, because both indexes may have one version with different bytes.
        install_torch("".join(locked.pop(name).text for name in TORCH_FAMILY if name in locked))
        lock = "".join(pin.text for pin in locked.values())
    vendors = [name for name, package in VENDOR_INDEXES.items() if package in locked]
    hints = (f" If the lock was made with {PREFIX}{n.upper()}, it needs that too." for n in vendors)
    if lock:
        others = (url for name in vendors for url in with_nightly(vendor_index(ctx, name), lock))
        install(lock, "".join(hints), main, *others)


def install_intact(
    ctx: Context, python: Path, site: Path, lock: str, label: str, options: process.Argv = ()
) -> None:
    """As `install_lock` into `site`, but what is damaged in uv's cache is fetched again."""
    try:
        install_lock(ctx, python, lock, label, options=options)
        damaged = sorted(records.damaged(site, pins(lock)))
    except DownloadError as error:
        if not (damaged := _NOT_INSTALLED.findall(error.message)):
            raise
    if damaged:
        ctx.reporter.warn(f"fetching {', '.join(damaged)} again: the cached copy is damaged")
        failure = Failure(HostError, "Could not clean uv's cache.", "Run `clean --max-size 0`.")
        _uv(ctx, ["cache", "clean", *damaged], failure)
        again = [f"--reinstall-package={name}" for name in damaged]
        install_lock(ctx, python, lock, label, options=[*options, *again])


def install_wheel(
    ctx: Context, python: Path, wheel: Path, failure: Failure, options: process.Argv = ()
) -> None:
    options = ("--no-deps", "--no-index", "--no-cache", "--link-mode", "copy", *options)
    _uv(ctx, ["pip", "install", "--python", python, *options, wheel], failure)


def locked_venv(
    ctx: Context, python: Python, lock: str, label: str, options: process.Argv = ()
) -> Venv:
    def make(folder: Path) -> None:
        venv = create(ctx, python, folder)
        install_intact(ctx, venv.python, venv.site_packages, lock, label, options)

    return Venv(ctx.store.entry("venvs", [python, lock, *options], make, environment=True))


@dataclass(frozen=True)
class Rules:
    """Departures from what the packages themselves ask for."""

    overrides: Sequence[str] = ()
    excluded: Sequence[str] = ()
    constraints: Sequence[str] = ()
    from_vendor: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each of a maker's indexes, the packages that come from it."""
    own: Sequence[OwnWheel] = ()
    """They meet every requirement on their names, and stay out of the lock."""


def _sources(routes: Mapping[str, tuple[str, Collection[str]]]) -> tuple[object, dict[str, str]]:
    """The [tool.uv] table that takes those packages, and no others, from each named index."""
    table: dict[str, Any] = {"index": [], "sources": {}}
    logins = {}
    for name, (url, packages) in routes.items():
        parts = urlsplit(url.removeprefix(FLAT))
        if parts.username:
            logins[f"UV_INDEX_{name.upper()}_USERNAME"] = unquote(parts.username)
            logins[f"UV_INDEX_{name.upper()}_PASSWORD"] = unquote(parts.password or "")
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        kind = "flat" if url.startswith(FLAT) else "simple"
        table["index"].append({"name": name, "url": bare, "explicit": True, "format": kind})
        table["sources"] |= {package: {"index": name} for package in packages}
    return table, logins


def _as_cpu_builds(lock: str, family: Collection[str]) -> str:
    """The same versions, without another build's hashes. Some CPU builds have no label."""
    lines = []
    for name, pin in pins(lock).items():
        public = f"{name}=={pin.version.partition('+')[0]}"
        lines.append(f"{public}{_CPU_LABEL}\n{public}\n" if name in family else pin.text)
    return "".join(lines)


def _blame_own_version(error: DownloadError, own: Mapping[str, str]) -> None:
    for name, wheel in own.items():
        if re.search(rf"depends? on {name}(\[.*?\])?[<>=!~]", " ".join(error.message.split())):
            raise RequestError(
                f"This result has {wheel}, and a dependency needs another version.\n"
                + error.message.partition("\n")[2],
                "Change that requirement in your source, or build a release that it accepts.",
            ) from error


def resolve(
    ctx: Context,
    requirements: Iterable[str],
    python: Python,
    platform: str,
    preferred: str = "",
    rules: Rules = Rules(),
) -> str:
    """A lock with hashes and no addresses. The pins of `preferred` stay wherever they fit."""
    dependencies, advice = sorted(requirements), _advice(ctx)
    names = {canonicalize_name(Requirement(text).name) for text in dependencies}
    routes: dict[str, tuple[str, Collection[str]]] = {}
    if (family := names.intersection(TORCH_FAMILY)) and (extra := torch_index(ctx)):
        routes["torch"] = extra, family
        preferred = _as_cpu_builds(preferred, family)
        advice += " If the torch index lacks this version, set VLLM_FORGE_TORCH_INDEX=none."
    routes |= {f"vendor{n}": route for n, route in enumerate(rules.from_vendor.items())}
    table, logins = _sources(routes)
    project = {"name": "lock", "version": "0", "dependencies": dependencies}
    files = {
        "pyproject.toml": tomli_w.dumps({"project": project, "tool": {"uv": table}}),
        "overrides.txt": "\n".join(rules.overrides),
        "excludes.txt": "\n".join(rules.excluded),
        "lock.txt": preferred,
    }
    own = {wheel.name: f"{wheel.name} {wheel.version}" for wheel in rules.own}
    with ctx.store.scratch() as scratch:
        stand_ins = (wheel.stand_in(scratch) for wheel in rules.own)
        files["constraints.txt"] = "\n".join([*rules.constraints, *stand_ins])
        for name, text in files.items():
            (scratch / name).write_text(text, encoding="utf-8")
        # Relative names, because uv splits the value of --overrides at spaces.
        args: process.Argv = [
            *("pip", "compile", "pyproject.toml", "--output-file", "lock.txt"),
            *("--overrides", "overrides.txt", "--excludes", "excludes.txt", "--directory", scratch),
            *("--constraints", "constraints.txt"),
            *("--no-header", "--no-annotate", "--only-binary", ":all:"),
            *("--python", python.executable, "--python-platform", platform),
            *_from_bundle(ctx),
        ]
        failure = Failure(DownloadError, "Could not resolve the dependencies.", advice)
        try:
            _uv(ctx, [*args, "--generate-hashes", "--quiet"], failure, **logins)
        except DownloadError as error:
            _blame_own_version(error, own)
            raise
        lock = (scratch / "lock.txt").read_text(encoding="utf-8")
        if own.keys() & pins(lock):  # --quiet hides uv's warnings, along with thousands of hashes
            for name, extra in _NO_EXTRA.findall("\n".join(_uv(ctx, args, failure, **logins))):
                wheel = own.get(name, name)
                ctx.reporter.warn(f"{wheel} has no extra {extra}, which a dependency asks for")
    return without(lock, own)
