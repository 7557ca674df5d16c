"""Before an import: renew the mirror, and stop if its kernels or packages are of another source."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from vllm_forge.backends.cpu.develop import hook, loaded, mirror, state
from vllm_forge.errors import BuildError, ForgeError
from vllm_forge.sources.names import readable
from vllm_forge.store import files


def _watched(home: Path, known: state.State, last: loaded.Loaded) -> tuple[list[str], list[str]]:
    """The folders and the paths for `hook.stamp`."""
    checkout, inside = known.checkout, home / hook.MIRROR
    names = {*mirror.folders(known, mirror.series(known))}
    names.update(Path(folder).name for folder in last.reads.folders)
    folders = [*(checkout / name for name in sorted(names)), *known.patches, home / loaded.FOLDER]
    paths = [checkout, checkout / "requirements", home / hook.STATE, home / loaded.RECORD]
    paths += [*known.patches, *map(Path, (*known.described, *last.reads.paths, *last.hashes))]
    # The mirror has copies of some files at the top, which do not show an edit of the original.
    at_top = [path.name for path in inside.glob("*") if not (path.is_symlink() or path.is_dir())]
    at_top += [f"{name}.py" for name in known.packages] + ["CMakeLists.txt"]
    paths += [checkout / name for name in at_top]
    # A folder of the mirror changes whenever Python adds its byte code.
    kept = {path for path in paths if not (path.is_relative_to(inside) and path.is_dir())}
    return list(map(str, folders)), sorted(map(str, kept))


def _outdated(home: Path, known: state.State, last: loaded.Loaded) -> str | None:
    described = state.describing(known.checkout, known.patches)
    if changed := sorted(described.items() ^ known.described.items()):
        return f"{changed[0][0]} has changed since the environment was made."
    if last.environment != known.key:
        return "The kernels have not been compiled since the environment changed."
    if paths := last.changed(home):
        first = paths[0].replace(str(home / hook.MIRROR), str(known.checkout))
        more = f" So have {len(paths) - 1} more files." if paths[1:] else ""
        return f"{first} has changed since the kernels were compiled.{more}"
    if gained := set(mirror.fitted(home, known).tuning.applied).difference(last.tuning):
        return f"The kernels were compiled without the tuning `{min(gained)}`, which fits now."
    return None


def run(home: Path, known: state.State) -> None:
    """The stamp is taken first, so it never covers an edit that the check has not seen."""
    advice = f"Run `{known.command}`."
    if not (last := loaded.read(home)):
        raise BuildError("The kernels have not been compiled.", advice)
    for _ in range(2):  # renewing the mirror can itself change the stamp
        if hook.is_checked(str(home)):
            return
        folders, paths = _watched(home, known, last)
        stamp = hook.stamp(str(home), folders, paths)
        mirror.renew(home, known)
        if why := _outdated(home, known, last):
            raise BuildError(readable(why), advice)
        files.write(home / hook.STAMP, json.dumps([folders, paths, stamp]))


def main(home: Path) -> str | None:
    """For `hook`, which shows what goes wrong as an ImportError."""
    with mirror.locked(home):
        if not (known := state.read(home)):
            return f"vllm-forge cannot read {home / hook.STATE}. Run `vllm-forge develop` again."
        try:
            run(home, known)
        except ForgeError as error:
            return f"{error.message} {error.advice}"
        last = loaded.read(home)
        for name, why in mirror.fitted(home, known).tuning.left_out.items():
            if last and name in last.tuning:
                sys.stderr.write(f"vllm-forge: the tuning `{name}` is now left out: {why}\n")
    return None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
