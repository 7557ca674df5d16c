"""Fill the prefix with Python, the dependencies, the compiler, and a vLLM that is only a hook."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

import tomli_w

from vllm_forge import process
from vllm_forge.backends import common, upstream
from vllm_forge.backends.cpu import metadata, request
from vllm_forge.backends.cpu.compile import arm_libraries, bundled_libraries, ninja
from vllm_forge.backends.cpu.develop import hook, state
from vllm_forge.backends.cpu.develop.state import State
from vllm_forge.backends.cpu.job import CpuJob
from vllm_forge.context import Context, Failure
from vllm_forge.envs import python, records, toolchain, uv
from vllm_forge.errors import BuildError, ForgeError, HostError, RequestError
from vllm_forge.installing import install_steps, packages, users_packages
from vllm_forge.installing.packages import Packages
from vllm_forge.installing.users_packages import Package
from vllm_forge.matrix import catalog, options
from vllm_forge.sources import git, scm
from vllm_forge.sources.tree import Source
from vllm_forge.store import files
from vllm_forge.store.digest import toolkit_sha256, value_sha256
from vllm_forge.store.sync import sync

LIBRARIES = "libraries"
_HOOK = "forge_develop"
_SHAPING = {"vllm", "isa", "tuning", "onednn", "dep", "python", "env", "glibc", "torch_index"}


def key(ctx: Context, checkout: Path) -> str:
    """While it stays the same, so does the environment."""
    settings = ctx.settings
    has_tags = not settings.vllm and (checkout / ".git").exists()
    head = git.commit_of(checkout, "HEAD") if has_tags else None
    supplied = [str(options.user_path(each.partition("=")[2])) for each in settings.dep]
    maybe_packages = {path.parent.name for path in checkout.glob("[!.]*/*.py")}
    return value_sha256(
        [
            toolkit_sha256(),
            sys.executable,
            settings.model_dump(include=_SHAPING | {"prefix"}),
            state.describing(checkout, settings.patch),
            head and scm.nearest_tag(checkout / ".git", head),
            sorted(maybe_packages),
            [(hook.signature(each), *map(hook.signature, hook.walk(each))) for each in supplied],
            sorted(ctx.host.flags),
        ]
    )


def _packages(ctx: Context, wanted: Packages, vllm: Package) -> uv.Venv:
    venv = uv.Venv(ctx.settings.prefix)
    if not install_steps.has_python(venv, wanted.python):
        if others := sorted(venv.root.glob("lib/python*/site-packages/*.dist-info")):
            minor = others[0].parents[1].name.removeprefix("python")
            if minor != wanted.python:
                raise RequestError(
                    f"{venv.root} has Python {minor}, not {wanted.python}.",
                    f"Add --python {minor}, or choose another --prefix.",
                )
        install_steps.create(ctx, wanted.python)
    site, home = venv.site_packages, venv.root / hook.HOME
    held, earlier = records.installed(site), packages.read(home)
    if "vllm" in held and site / f"{_HOOK}.py" not in records.files_of(held["vllm"]):
        raise RequestError(
            f"{venv.root} now holds vllm {records.version_of(held['vllm'])}, which you installed.",
            "Uninstall it, or choose another --prefix.",
        )
    ours = set() if earlier else users_packages.before_vllm(site, held)
    for each in filter(None, (earlier, wanted)):
        ours.update(f"{name}=={pin.version}" for name, pin in each.pins.items())
    theirs = {n: info for n, info in users_packages.find(site, ours).items() if n != "vllm"}
    versions = {name: records.version_of(info) for name, info in held.items()}
    lacking = {n for n, pin in wanted.pins.items() if versions.get(n) != pin.version} - set(theirs)
    if theirs:
        future = users_packages.read(held) | install_steps.download(ctx, wanted, lacking)
        users_packages.refuse_conflicts(site, theirs, future | {"vllm": vllm}, wanted.python)
        install_steps.warn_of_replaced(ctx, wanted, theirs)
    install_steps.fill(ctx, venv, wanted, [], lacking)
    files.write(home / packages.FILE_NAME, wanted.model_dump_json(indent=2))
    return venv


def _top_level(described: metadata.Metadata) -> tuple[str, ...]:
    names = (*described.files, *(each.stem for each in described.extensions))
    return tuple(sorted({re.split("[/.]", name)[0] for name in names} - {""}))


def _install_hook(
    ctx: Context, venv: uv.Venv, tools: uv.Venv, described: metadata.Metadata, source: Source
) -> None:
    """As a wheel with vLLM's metadata and commands, so that `pip uninstall vllm` removes it."""
    failure = Failure(BuildError, "Could not install vLLM's metadata.", "See the log.")
    table, names = described.table, _top_level(described)
    held = {name: name for name in (f"{_HOOK}.py", f"{_HOOK}.pth")}
    wheel = {"cmake": False, "packages": [], "force-include": held}
    with ctx.store.scratch() as folder:
        shutil.copyfile(hook.__file__, folder / f"{_HOOK}.py")
        files.write(folder / f"{_HOOK}.pth", f"import {_HOOK}; {_HOOK}.install(*{names!a})\n")
        settings = {"project": table, "tool": {"scikit-build": {"wheel": wheel}}}
        files.write(folder / "pyproject.toml", tomli_w.dumps(settings))
        upstream.copy_licences(table, source, folder)
        ctx.run(common.build_wheel(tools, folder), failure, env=process.environment(), cwd=folder)
        uv.install_wheel(ctx, venv.python, next(folder.glob("*.whl")), failure, ["--reinstall"])


def _headers(ctx: Context, venv: uv.Venv) -> Path:
    code = "import sysconfig; print(sysconfig.get_path('include'))"
    failure = Failure(HostError, f"{venv.python} does not run.", "Choose another --prefix.")
    return Path(ctx.run([venv.python, "-I", "-c", code], failure, env=process.environment())[-1])


def make(ctx: Context, checkout: Path) -> State:
    """The plan and the lock are those that `build` would have for this checkout."""
    job = CpuJob(ctx, request.from_settings(ctx.settings, ctx.host))
    try:
        return _make(ctx, checkout, job)
    except ForgeError as error:
        if not (lesser := job.fallback(error)):
            raise
    return _make(ctx, checkout, lesser)


def _make(ctx: Context, checkout: Path, job: CpuJob) -> State:
    home, made_from = ctx.settings.prefix / hook.HOME, key(ctx, checkout)
    describing = state.describing(checkout, ctx.settings.patch)
    job.preflight()
    sources = job.patch(job.fetch())
    plan, interpreter = job.plan, python.provide(ctx, job.plan.interpreter)
    described = metadata.make(ctx, plan, sources["vllm"], interpreter)
    for_tests = uv.pins(catalog.test_tools_lock().read_text(encoding="utf-8"))
    locked = uv.pins(described.lock)
    wanted = Packages(
        arch=plan.platform.arch,
        python=plan.python,
        lock_glibc=plan.platform.lock_glibc,
        cxx_compiler=True,
        lock=described.lock,
        extras_lock="".join(pin.text for name, pin in for_tests.items() if name not in locked),
    )
    home.mkdir(parents=True, exist_ok=True)
    if earlier := state.read(home):  # it holds no longer, even if this run fails
        earlier.model_copy(update={"key": ""}).save(home)
    vllm = Package(described.table["version"], described.table["dependencies"])
    venv, tools = _packages(ctx, wanted, vllm), common.build_tools(ctx, interpreter)
    _install_hook(ctx, venv, tools, described, sources["vllm"])
    gcc = toolchain.prepare(ctx, plan.platform)
    sync(bundled_libraries.portable(ctx, gcc), home / LIBRARIES)
    built: dict[str, Path] = {}
    if job.plan.deps:
        builder = ninja.prepare(ctx, gcc, tools)
        for build_library in arm_libraries.stages(ctx, sources, builder, built).values():
            build_library()
    return State(
        key=made_from,
        toolkit=Path(sys.executable),
        checkout=checkout,
        target=plan.target.name,
        release=plan.release,
        variants=tuple(variant.name for variant in plan.variants),
        python=plan.python,
        onednn=plan.onednn,
        is_tuned=bool(plan.tuning.wanted),
        python_headers=_headers(ctx, venv),
        tools=tools.root,
        deps=built,
        packages=_top_level(described),
        libraries=tuple(name for name in described.files if ".so" in Path(name).suffixes),
        extensions=described.extensions,
        defines=described.defines,
        described=describing,
        patches=ctx.settings.patch,
        command=state.command(ctx.settings),
    )
