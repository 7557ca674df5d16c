"""Read what a source tree of vllm-ascend pins. Nothing in it is run."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_forge.backends.ascend import recipe, schema
from vllm_forge.backends.ascend.releases import claims, dockerfile, stacks
from vllm_forge.backends.ascend.releases.dockerfile import Dockerfile
from vllm_forge.backends.ascend.schema import Stack
from vllm_forge.errors import RequestError
from vllm_forge.matrix.schema import GitPin, Pin

_OLDEST_PYTHON = 10
_BUILD_IMAGE = ".github/workflows/dockerfiles/Dockerfile.buildwheel.a2"
_TABLE = "docs/source/community/versioning_policy.md"
_VLLM_TAG = ".github/vllm-release-tag.commit"
_IMAGE = re.compile(r"[\w./:@{}-]+", re.ASCII)
_CANN_IMAGE = re.compile(
    r"[\w./:-]+:(?P<tag>(?P<cann>\d+\.\d+(\.\d+)?)[\w.-]*?)-910b-[\w.-]*py3\.(?P<python>\d\d)\b[\w@:.-]*",
    re.ASCII,
)
_ADVICE = "Give --plugin the top folder of a whole vllm-ascend source, or an archive of it."
_BRANCH = re.compile(r"^(?:if|elif|else|fi)\b", re.MULTILINE)


def _text(tree: Path, name: str) -> str:
    if not (tree / name).is_file():
        raise RequestError(f"The plugin's source has no {name}.", _ADVICE)
    return (tree / name).read_text(encoding="utf-8-sig", errors="replace")


def _find(tree: Path, name: str, pattern: str, what: str) -> str:
    if found := re.search(pattern, _text(tree, name), re.MULTILINE | re.ASCII):
        return found[1]
    raise RequestError(f"The plugin's {name} does not name {what}.", "Restore that line.")


def _version(text: str, name: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        message = f"The plugin's {name} has {text!r} in place of a version."
        raise RequestError(message, "Correct that line.") from error


def requirements(tree: Path) -> list[Requirement]:
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in _text(tree, "requirements.txt").split("\n"))
    try:
        return [Requirement(line) for line in map(str.strip, lines) if line and line[:2] != "--"]
    except InvalidRequirement as error:
        message = f"Cannot read the plugin's requirements.txt:\n{error}"
        raise RequestError(message, "Correct that line.") from error


def exact_version(requirement: Requirement) -> str | None:
    pins = (s.version for s in requirement.specifier if s.operator in ("==", "==="))
    return next((version for version in pins if "*" not in version), None)


def operators(script: str) -> dict[str, tuple[str, ...]]:
    """What build_aclnn.sh builds, by kernel folder: each branch sets a list and a SOC_ARG."""
    found = {}
    for branch in _BRANCH.split(re.sub(r"(?m)(^|\s)#.*", "", script)):
        folder = re.search(r'SOC_ARG="(\w+)"', branch)
        listed = re.search(r'CUSTOM_OPS_ARRAY=\(([^)]*)\)|CUSTOM_OPS="([\w;]*)"', branch)
        if folder and listed:
            found[folder[1]] = tuple(sorted(set(re.findall(r"\w+", listed[1] or listed[2] or ""))))
    return found


def _torch_pair(tree: Path, vllm: str) -> tuple[str, str]:
    pinned = {canonicalize_name(item.name): exact_version(item) for item in requirements(tree)}
    torch, torch_npu = (pinned.get(canonicalize_name(name)) for name in ("torch", "torch-npu"))
    if not (torch and torch_npu):
        raise RequestError(
            "The plugin's requirements.txt does not pin both torch and torch-npu.",
            stacks.advice(vllm),
        )
    checked = re.search(
        r'(?:VERSION_EQUAL|TORCH_REQUIRED_VERSION) "(\d+\.\d+\.\d+)', _text(tree, "CMakeLists.txt")
    )
    base = _version(torch, "requirements.txt").base_version
    if _version(torch_npu, "requirements.txt").base_version != base:
        problem = f"torch-npu {torch_npu} does not go with torch {torch}"
    elif checked and checked[1] != base:
        problem = f"it pins torch {torch}, and its CMakeLists.txt demands {checked[1]}"
    else:
        return base, torch_npu
    raise RequestError(f"The plugin's pins do not match: {problem}.", stacks.advice(vllm))


def third_party(tree: Path) -> dict[str, Pin]:
    """Of the listed stacks' third-party sources, those that this tree's build would download."""
    recipes = tree.glob("csrc/cmake/third_party/*.cmake")
    named = "".join(path.read_text(encoding="utf-8", errors="replace") for path in recipes)
    modules = _text(tree, ".gitmodules") if (tree / ".gitmodules").is_file() else ""
    needed: dict[str, Pin] = {}
    for name, pin in (item for listed in schema.stacks() for item in listed.deps.items()):
        if (tree / pin.place).is_file() or (tree / pin.place / pin.marker).is_file():
            continue
        if isinstance(pin, GitPin) and pin.place in modules:
            own = re.search(r"(?m)^\s*commit *= *([0-9a-f]{40})\b", modules)
            needed[name] = pin.model_copy(update={"commit": own[1]}) if own else pin
        elif str(pin) in named:
            needed[name] = pin
    return needed


def table_row(tree: Path, plugin: str) -> tuple[str, str] | None:
    """The vLLM and the CANN of this release, by the compatibility table in its own docs."""
    text = _text(tree, _TABLE) if (tree / _TABLE).is_file() else ""
    cells = r"\| *v?(\d[\w.]*) *\|[^|\n]*\| *(\d+\.\d+\.\d+)"
    found = re.search(rf"(?m)^\| *v{re.escape(plugin)} *{cells}", text)
    return (found[1], found[2]) if found else None


def _vllm(tree: Path, docker: Dockerfile) -> str:
    tag, name = docker.arguments.get("VLLM_TAG", ""), "Dockerfile"
    if not re.match(r"v?\d", tag) and (tree / _VLLM_TAG).is_file():  # it follows a branch
        tag, name = _text(tree, _VLLM_TAG).strip(), _VLLM_TAG
    if not tag:
        message = "The plugin's Dockerfile does not name its vLLM release in VLLM_TAG."
        raise RequestError(message, "Restore that line.")
    return _version(tag, name).public


def _cann_image(docker: Dockerfile) -> re.Match[str]:
    if found := next(filter(None, map(_CANN_IMAGE.fullmatch, docker.images)), None):
        return found
    raise RequestError(
        "The plugin's Dockerfile does not start from a CANN image for 910B.",
        "Its tag must give the versions of CANN and Python, as in 9.1.0-910b-ubuntu22.04-py3.12.",
    )


def _build_image(tree: Path, cann: str) -> str | None:
    """The image that upstream builds its wheels in can lag behind the one that it serves from."""
    text = _text(tree, _BUILD_IMAGE) if (tree / _BUILD_IMAGE).is_file() else ""
    images = dockerfile.parse(text, PY_VERSION="{python}").images
    return next((each for each in images if f":{cann}" in each and _IMAGE.fullmatch(each)), None)


def read(tree: Path, release: Version | None = None) -> Stack:
    """`release` is the one that a checkout starts from."""
    built = operators(_text(tree, "csrc/build_aclnn.sh"))
    if not built.keys() & {target.kernel_folder for target in schema.targets().values()}:
        raise RequestError("The plugin's csrc/build_aclnn.sh lists no operators.", _ADVICE)
    docker = dockerfile.parse(_text(tree, "Dockerfile"))
    vllm, image = _vllm(tree, docker), _cann_image(docker)
    plugin, cann, serving = str(release or vllm), image["cann"], image[0]
    if (tree / "PKG-INFO").is_file():
        plugin = _version(
            _find(tree, "PKG-INFO", r"^Version: *(\S+)", "its version"), "PKG-INFO"
        ).public
        # At a release, the Dockerfile may already be for the next vLLM, or still for the last CANN.
        if "\nSummary:" in _text(tree, "PKG-INFO") and (row := table_row(tree, plugin)):
            vllm, cann = _version(row[0], _TABLE).public, max(cann, row[1], key=stacks.cann_numbers)
            serving = serving if cann == image["cann"] else serving.replace(image["tag"], cann)
    torch, torch_npu = _torch_pair(tree, vllm)
    if known := recipe.load().releases.get(plugin):
        torch_npu = known.torch_npu.get(torch_npu, torch_npu)
    on_ai_cpu = {path.parent.name for path in tree.glob("csrc/*/*/op_kernel_aicpu")}
    newest, attention = int(image["python"]), docker.arguments.get("FLA_VERSION")
    return Stack(
        plugin=plugin,
        vllm=vllm,
        torch=torch,
        torch_npu=torch_npu,
        cann=cann,
        pythons=tuple(
            f"3.{minor}" for minor in range(_OLDEST_PYTHON, max(newest, _OLDEST_PYTHON) + 1)
        ),
        image=(_build_image(tree, cann) or serving).replace("-910b-", "-{chip}-"),
        serving_image=serving.replace("-910b-", "-{chip}-"),
        linear_attention=_version(attention, "Dockerfile").public if attention else None,
        operators=built,
        formats=claims.formats(tree),
        ai_cpu_operators=tuple(sorted(on_ai_cpu.intersection(sum(built.values(), ())))),
    )
