"""Make real wheels and real libraries, and break them."""

import subprocess
import zipfile

from wheel.wheelfile import WheelFile

TAG = "cp311-abi3-manylinux_2_28_x86_64"


def write_wheel(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with WheelFile(path, "w", zipfile.ZIP_STORED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


def make_wheel(folder, name, version, files, *, tag="py3-none-any", requires=(), inner_tag=None):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    described = {
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {inner_tag or tag}\n",
    }
    return write_wheel(folder / f"{name}-{version}-{tag}.whl", described | files)


def repack(wheel, folder, edit):
    """A copy with a true RECORD, after `edit` has changed the dict of its files."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith(("/", "/RECORD"))]
        files = {name: archive.read(name) for name in names}
    edit(files)
    return write_wheel(folder / wheel.name, files)


def library(toolchain, folder, code, *options, name="library.so"):
    compiler = [toolchain.tool("g++"), "-shared", "-fPIC", "-O1", "-xc++", "-", "-xnone"]
    subprocess.run([*compiler, *options, "-o", folder / name], input=code, text=True, check=True)
    return folder / name
