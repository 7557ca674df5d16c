"""Settings: flags, then VLLM_FORGE_* variables, then vllm-forge.toml, then a --mirror."""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, cast
from urllib.parse import urlsplit

import tomli
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)

from vllm_forge import data, redaction
from vllm_forge.errors import RequestError

FILE_NAME = "vllm-forge.toml"
PREFIX = "VLLM_FORGE_"
FLAT = "flat+"
"""Marks a torch index that is one page of links."""
REPEATABLE = (
    "patch",
    "plugin_patch",
    "dep",
    "extra",
    "pr",
    "plugin_pr",
    "with_",
    "constraint",
    "fail_on",
)
VENDOR_INDEXES = {"ascend_index": "torch-npu"}
"""Each setting for a hardware maker's index, with the package by which a lock shows its need."""
_SERVICE_LINK = re.compile(
    r"VLLM(_\w+)?_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)

Level = Literal["audit", "kernels", "generate", "serve", "models", "upstream"]
Provider = Literal["pyenv", "conda", "system"]


def _url(value: str) -> str:
    redaction.refuse_raw_login(value)
    return _shown_url(value)


def _shown_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("Input should be an http or https address")
    return value


def _proxy(value: str) -> str:
    redaction.refuse_raw_login(value)
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https", "socks5", "socks5h") or not parts.hostname:
        raise ValueError("Input should be an http, https, socks5 or socks5h address")
    return value


def _torch_index(value: str) -> str:
    _vendor_index(value.removeprefix(FLAT) if "://" in value else value)
    return value


def _vendor_index(value: str) -> str:
    if value not in ("auto", "none") and "://" not in value:
        raise ValueError("Input should be 'auto', 'none' or an http or https address")
    return _url(value) if "://" in value else value


def _repository(value: str) -> str:
    """As a URL. A folder becomes one."""
    if not re.match(r"(https?|ssh|git|file)://|\w[\w.-]*@[\w.-]+:", value):
        return _user_path(Path(value)).as_uri()
    redaction.refuse_raw_login(value)
    return value


def _pull_request(value: object) -> str:
    if not (found := re.fullmatch(r"#?([1-9][0-9]{0,8}(@[0-9a-f]{7,40})?)", str(value).lower())):
        raise ValueError("Input should be a number, or NUMBER@COMMIT")
    return found[1]


def _user_path(path: Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def _compile_cache(value: str) -> str:
    """ccache's address of a store, with any attributes after `|`. A folder becomes one."""
    address, bar, attributes = value.partition("|")
    if not re.match(r"[\w+]+:", address):
        address = _user_path(Path(address)).as_uri()
    parts = urlsplit(address)
    served = parts.scheme in ("redis", "http") and parts.hostname
    if not (served or address.startswith("file:/")) or re.search(r"\s", address + attributes):
        raise ValueError("Input should be a folder, or a redis or http address without spaces")
    return address + bar + attributes


def _amount(units: Mapping[str, int], example: str) -> BeforeValidator:
    """A number needs its unit: read as seconds or bytes, a bare 20 would empty the cache."""

    def parse(value: object) -> int | None:
        if value is None or str(value) == "0":
            return None if value is None else 0
        found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]+)", str(value).strip().lower())
        if not found or found[2] not in units:
            raise ValueError(f"Input should be a number and a unit, such as {example}")
        return round(float(found[1]) * units[found[2]])

    return BeforeValidator(parse)


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vllm-forge"


Url = Annotated[str, AfterValidator(_url)]
Repository = Annotated[str, AfterValidator(_repository)]
PullRequest = Annotated[str, BeforeValidator(_pull_request)]
UserPath = Annotated[Path, AfterValidator(_user_path)]
_SECONDS = {"h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}
_BYTES = {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
Seconds = Annotated[int | None, _amount(_SECONDS, "12h, 30d or 2w")]
Bytes = Annotated[int | None, _amount(_BYTES, "500MB or 20GiB")]
PositiveInt = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=1, le=65535)]


_SOURCES = "plan env build bundle containerfile"
_BUILDS = "plan env build bundle"
_CHECKS = "plan env build smoke"
_MODELS = "fit serve"


@dataclass(frozen=True)
class Flag:
    """Makes a setting an option of these tasks. With `backend`, only its targets take it."""

    tasks: str
    help: str
    backend: str | None = None


def _option(tasks: str, help: str, default: object = None, backend: str | None = None) -> Any:
    return Field(default, json_schema_extra={"tasks": tasks, "help": help, "backend": backend})


class Settings(BaseModel):
    """Every option, declared once: the tasks and their `--help` are made from this."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, hide_input_in_errors=True
    )

    schema_version: Literal[1] = 1

    target: str | None = _option(
        f"{_SOURCES} audit matrix backtest doctor", "What to build for; `targets` lists them."
    )
    vllm: str | None = _option(
        f"{_SOURCES} lock matrix backtest develop",
        "The vLLM release, or main. A build defaults to the newest listed.",
    )
    source: str | None = _option(
        f"{_SOURCES} smoke develop rebuild",
        "Your own vLLM source: a folder, an archive, or a git URL@REF.",
    )
    isa: str | None = _option(
        f"{_BUILDS} matrix backtest develop",
        "A kernel variant, a CPU by name, or `native` for this one.",
        backend="cpu",
    )
    arch: str | None = _option(
        f"{_BUILDS} matrix", "The hosts' CPU on Ascend, or a bundle's machine: aarch64 or x86_64."
    )
    glibc: str | None = _option(
        f"{_BUILDS} smoke", "The glibc of the hosts that the lock is for, such as 2.28."
    )
    onednn: str = _option(
        f"{_BUILDS} develop",
        "On Arm, where oneDNN comes from: auto, source or none.",
        "auto",
        backend="cpu",
    )
    tuning: Literal["auto", "on", "off"] = _option(
        f"{_BUILDS} develop",
        "Our faster CPU kernels: auto for those that fit the source, on for all, or off.",
        "auto",
        backend="cpu",
    )
    build_type: Literal["release", "debug", "asan"] = _option(
        "develop",
        "release, debug for symbols, or asan for AddressSanitizer too. Default: release.",
        "release",
    )
    dep: tuple[str, ...] = _option(
        f"{_SOURCES} develop rebuild",
        "NAME=PATH: a library's source, as a folder or an archive. Repeatable.",
        (),
    )
    kernels: Literal["auto", "source", "prebuilt"] = _option(
        _BUILDS,
        "On Ascend, where the plugin comes from: auto, source or prebuilt.",
        "auto",
        backend="ascend",
    )
    plugin: str | None = _option(
        f"{_SOURCES} lock rebuild",
        "On Ascend, another vllm-ascend: a version, or a source as --source.",
        backend="ascend",
    )
    plugin_patch: tuple[UserPath, ...] = _option(
        f"{_SOURCES} rebuild",
        "A patch, or a folder of them, to apply to the plugin. Repeatable.",
        (),
        backend="ascend",
    )
    cann: str | None = _option(
        f"{_BUILDS} smoke doctor install serve compare rebuild",
        "On Ascend, the CANN version to build for, or the folder of one.",
        backend="ascend",
    )
    python: str | None = _option(
        f"{_SOURCES} smoke develop", "The Python to build, lock and test with."
    )
    env: Literal["auto", Provider] = _option(
        f"{_CHECKS} install develop compare rebuild",
        "Where that Python comes from: auto, pyenv, conda or system.",
        "auto",
    )
    patch: tuple[UserPath, ...] = _option(
        f"{_SOURCES} develop rebuild",
        "A patch, or a folder of them, to apply to the source. Repeatable.",
        (),
    )
    pr: tuple[PullRequest, ...] = _option(
        _SOURCES, "A pull request of vLLM to apply, as NUMBER or NUMBER@COMMIT. Repeatable.", ()
    )
    plugin_pr: tuple[PullRequest, ...] = _option(
        _SOURCES, "A pull request of the plugin to apply. Repeatable.", (), backend="ascend"
    )
    with_: tuple[str, ...] = _option(
        _SOURCES, "A package for the lock: a requirement, or your own wheel. Repeatable.", ()
    )
    constraint: tuple[str, ...] = _option(
        _SOURCES, "A requirement, or a file of them, that moves a locked version. Repeatable.", ()
    )
    fail_on: tuple[Literal["answers", "speed"], ...] = _option(
        "compare", "Exit 6 if B differs from A in this: answers or speed. Repeatable.", ()
    )
    local_version: str | None = _option(
        "plan build bundle containerfile",
        "A label for your own build, such as acme.3, in place of a hash.",
    )
    build_number: PositiveInt | None = _option(
        "plan build containerfile matrix", "The wheel's build tag, for a re-release of one version."
    )
    smoke: Level | None = _option(
        f"{_CHECKS} backtest",
        "The last level to check: audit, kernels, generate, serve, models or upstream.",
    )
    cases: str | None = _option(
        "plan build smoke",
        "Only these cases of `models` and files of `upstream`, such as lfm2,test_onednn.",
        backend="cpu",
    )
    all_tests: bool = _option(
        "plan build smoke", "Run all of upstream's CPU tests, not a sample.", False, backend="cpu"
    )
    require_smoke: bool = _option(
        "plan build containerfile smoke",
        "Exit 6 unless every check that a release needs has passed.",
        False,
    )
    model: str | None = _option(
        f"{_CHECKS} probe compare",
        "A Hugging Face name or a folder to run. A build makes a tiny Llama.",
    )
    emulate: str | None = _option(
        _CHECKS, "Run the checks under QEMU as this CPU model.", backend="cpu"
    )
    jobs: PositiveInt | None = _option(
        "plan build develop rebuild",
        "The most compilers at once. Default: what the cores and memory allow.",
    )
    mirror: Literal["tuna", "aliyun", "huawei"] | None = _option(
        f"{_SOURCES} {_MODELS} lock smoke doctor install image newer backtest develop compare "
        "rebuild",
        "Download from mirrors in China: tuna, aliyun or huawei.",
    )
    offline: bool = _option(
        f"{_CHECKS} {_MODELS} doctor install develop compare rebuild",
        "Never use the network; take all from the cache.",
        False,
    )
    bundle: UserPath | None = _option(
        f"{_CHECKS} install", "Build offline from this bundle, packed or unpacked."
    )
    out: UserPath = _option(
        "plan build bundle containerfile lock image index",
        "The folder for results, or a bundle's file. Default: dist.",
        Path("dist"),
    )
    prefix: UserPath = _option(
        f"{_MODELS} install develop",
        "The environment that runs vLLM. Default: vllm-env.",
        Path("vllm-env"),
    )
    other_host: bool = _option(
        "install", "Install for another machine: do not check this one's CPU or NPU.", False
    )
    extra: tuple[str, ...] = _option(
        "install image bundle", "An optional part of vLLM, such as audio or bench. Repeatable.", ()
    )
    upgrade: bool = _option(
        "install", "Replace the build in --prefix with this one, whether newer or older.", False
    )
    hub: Literal["huggingface", "modelscope"] | None = _option(
        _MODELS, "Where a model's name is looked up: huggingface or modelscope."
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = _option(
        f"{_MODELS} compare", "float32, bfloat16 or float16. Default: the best that fits."
    )
    context: PositiveInt | None = _option(
        _MODELS, "The longest request, in tokens. Default: the longest that fits."
    )
    quantize: Literal["int8", "int4"] | None = _option(
        _MODELS, "On a CPU, convert 16-bit weights to int8 or int4 while they load."
    )
    users: Annotated[int, Field(ge=1, le=100_000)] | None = _option(
        _MODELS, "How many users the KV cache holds, with 4,096 tokens each. Default: up to 8."
    )
    threads: PositiveInt | None = _option(
        _MODELS, "On a CPU, the threads of all workers together. Default: what the host allows."
    )
    compile: Literal["auto", "on", "off"] = _option(
        _MODELS, "Whether vLLM compiles the model: auto, on or off. On a CPU, auto is off.", "auto"
    )
    host: str = _option("serve", "The address to listen on. Default: 127.0.0.1.", "127.0.0.1")
    port: Port = _option("serve", "The port to listen on. Default: 8000.", 8000)
    api_key: SecretStr | None = _option(
        "probe", "The server's key. VLLM_API_KEY keeps it off the command line."
    )
    tag: str | None = _option("image", "The image's name. Default: after the result.")
    base: str | None = _option("image", "The image to start from, with apt or yum; or `openeuler`.")
    engine: Literal["auto", "docker", "podman", "none"] | None = _option(
        "containerfile image", "What builds the context: auto, docker, podman or none."
    )
    release: str | None = _option(
        "matrix", "A release's git tag, such as vllm-0.36.0, or vllm-0.36.0-2 for build 2."
    )
    base_url: Annotated[str, AfterValidator(_shown_url)] | None = _option(
        "index", "The index's address, for its page's commands."
    )
    older_than: Seconds = _option(
        "clean", "Remove what has gone unused for this long, such as 12h, 30d or 2w."
    )
    max_size: Bytes = _option(
        "clean", "Remove the longest unused until this is left, such as 20GB, or 0."
    )

    cache: UserPath = Field(default_factory=_default_cache)
    compile_cache: Annotated[str, AfterValidator(_compile_cache)] | None = None
    vllm_repository: Repository = "https://github.com/vllm-project/vllm.git"
    plugin_repository: Repository = "https://github.com/vllm-project/vllm-ascend.git"
    index_url: Url | None = None
    torch_index: Annotated[str, AfterValidator(_torch_index)] = "auto"
    ascend_index: Annotated[str, AfterValidator(_vendor_index)] = "auto"
    conda_channel: Url | None = None
    conda_fallback: Url | None = None
    python_mirror: Url | None = None
    model_endpoint: Url | None = None
    proxy: Annotated[str, AfterValidator(_proxy)] | None = None
    ca_bundle: UserPath | None = None

    @property
    def extras(self) -> list[str]:
        return sorted(set(re.findall(r"[^,\s]+", ",".join(self.extra).lower())))

    @property
    def case_patterns(self) -> list[str]:
        return re.findall(r"[^,\s]+", self.cases or "")


FLAGS = {
    name: Flag(**cast(Any, field.json_schema_extra))
    for name, field in Settings.model_fields.items()
    if field.json_schema_extra
}


def refuse_other_backends(settings: Settings, backend: str, target: str, task: str) -> None:
    """An option that means nothing for this target is never ignored in silence."""
    for name, each in FLAGS.items():
        is_set = getattr(settings, name) != Settings.model_fields[name].default
        if is_set and each.backend not in (None, backend) and task in each.tasks.split():
            raise RequestError(f"{flag(name)} does not apply to {target}.", "Leave it out.")


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def _field(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _from_file(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    except (OSError, tomli.TOMLDecodeError) as error:
        raise RequestError(f"Cannot read {path}: {error}.", "Correct the file.") from error


def mirrors() -> dict[str, dict[str, str]]:
    return _from_file(data.MATRIX / "mirrors.toml")


def usual_index(name: str) -> str:
    """The maker's own address for one of VENDOR_INDEXES."""
    return next(preset[name] for preset in mirrors().values() if name in preset)


def variables() -> dict[str, str]:
    """The environment, less what Kubernetes sets for a Service whose name starts with vllm."""
    return {k: v for k, v in os.environ.items() if not _SERVICE_LINK.match(f"{k}={v}")}


def load(flags: Mapping[str, Any]) -> Settings:
    """Merge the three sources. A flag that was not given, or an empty variable, is unset."""
    given: dict[str, tuple[Any, str]] = {}
    for name, value in _from_file(Path(FILE_NAME)).items():
        given[_field(name)] = value, f"`{name}` in {FILE_NAME}"
        redaction.learn(str(value))  # the command line learns those of flags and variables
    for variable, text in variables().items():
        if variable.startswith(PREFIX) and text:
            name = _field(variable.removeprefix(PREFIX).lower())
            given[name] = text.split(os.pathsep) if name in REPEATABLE else text, variable
    for name, value in flags.items():
        if value is not None and value is not False and value != []:
            given[name] = value, flag(name)
    if "mirror" in given:
        if "conda_channel" in given:  # the user's own choice never falls back to a preset's
            given.setdefault("conda_fallback", (None, "--mirror"))
        for name, value in mirrors().get(str(given["mirror"][0]), {}).items():
            given.setdefault(name, (value, "--mirror"))
    try:
        return Settings.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        origin = given[str(problem["loc"][0])][1]
        if problem["type"] == "extra_forbidden":
            names = ", ".join(name.rstrip("_") for name in Settings.model_fields)
            raise RequestError(f"{origin} is not a setting.", f"Choose from: {names}.") from error
        # The value stays out of the message: an address may hold a password.
        expected = problem["msg"].removeprefix("Value error, ").replace("Input", "It", 1)
        raise RequestError(f"{origin} has a wrong value.", f"{expected}.") from error
