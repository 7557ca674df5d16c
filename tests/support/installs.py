"""Results with small pure-Python wheels, whose dependencies are on a loopback index."""

import json
import platform
import sys
from pathlib import Path

from support.wheels import make_wheel
from vllm_forge.wheels.manifest import File

MINOR = "{}.{}".format(*sys.version_info)
PREFIX = Path("vllm-env")
SITE = PREFIX / f"lib/python{MINOR}/site-packages"
KERNELS = SITE / "vllm/_C.abi3.so"
LOADER = """
import os, pathlib, time
def load():
    if (gate := pathlib.Path({gate!r})).exists():
        gate.with_suffix(".pid").write_text(str(os.getpid()))
        time.sleep(600)
    assert {loads}
"""


METADATA = """Metadata-Version: 2.1
Name: vllm
Version: {version}
Provides-Extra: audio
Requires-Dist: sound; extra == "audio"
Provides-Extra: flashinfer
"""


def offer(server, name, version, requires=()):
    files = {f"{name}/__init__.py": f"A = {version[0]}", "shared.txt": ""}
    return server.offer("simple", name, make_wheel(Path(), name, version, files, requires=requires))


def result(
    server,
    name="result",
    dependency="dep",
    loads=True,
    extra=(),
    *,
    version="1",
    links=(),
    **requires,
):
    """`dependency` is names or pins, `extra` further files of its wheel."""
    folder, lock = Path(name).absolute(), ""
    files = {"vllm/__init__.py": "def main(): print('served')", "vllm/_C.abi3.so": "kernels"}
    files["vllm/_cpu_variant.py"] = LOADER.format(gate=str(folder.parent / "gate"), loads=loads)
    files["vllm/which.py"] = f"NAME = {name!r}"
    files[f"vllm-{version}.dist-info/entry_points.txt"] = "[console_scripts]\nvllm = vllm:main\n"
    files[f"vllm-{version}.dist-info/METADATA"] = METADATA.format(version=version)
    wheel = make_wheel(folder, "vllm", version, files | dict.fromkeys(extra, ""))
    for pin in dependency.split():
        needed, _, wanted = pin.partition("==")
        if not (
            known := server.root / f"simple/{needed}/{needed}-{wanted or 1}-py3-none-any.whl"
        ).exists():
            offer(server, needed, wanted or "1")
        lock += f"{needed}=={wanted or 1} \\\n    --hash=sha256:{File.of(known).sha256}\n"
    (folder / "requirements.lock").write_text(lock)
    record = json.loads((Path(__file__).parents[1] / "data/manifest-1.json").read_text())
    record |= {"target": "cpu-x86", "arch": platform.machine(), "variants": [], "version": version}
    record["wheels"], record["links"] = [File.of(wheel).model_dump()], dict(links)
    record["lock"] = File.of(folder / "requirements.lock").model_dump()
    record["requires"] |= {"cpu_flags": [], "python": MINOR, "cxx_compiler": False} | requires
    (folder / "manifest.json").write_text(json.dumps(record))
    return folder


def add_users_files():
    """Returns the check that they are still there."""
    names = ["notes.txt", ".gitignore", "models/weights", "bin/tool", "bin/activate"]
    paths = [PREFIX / name for name in (*names, "vllm-forge/notes.txt")]
    paths += [SITE / name for name in ("mine.py", "vllm/mine.py", "own-1.dist-info/METADATA")]
    text = "Name: own\nVersion: 1\n"
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return lambda: [path.read_text() for path in paths] == [text] * len(paths)
