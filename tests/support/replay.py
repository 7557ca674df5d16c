"""A stand-in CANN with which the plugin's real build runs to its end.

Nothing is compiled for a device. Published binaries take the place of the compilers' output, and
CANN's libraries are stubs whose functions do nothing.
"""

import re
import subprocess
import sys
import zipfile

from support import cann, huawei

# The operators' own CMake project needs the real CANN. The plugin's top-level one does not.
CMAKE = """#!{python}
import os, pathlib, shutil, sys
if not os.getcwd().endswith("csrc/build"):
    path = os.pathsep.join(p for p in os.get_exec_path() if p != os.path.dirname(sys.argv[0]))
    os.execv(shutil.which("cmake", path=path), ["cmake", *sys.argv[1:]])
if "--build" in sys.argv:
    pathlib.Path("cann-ops-transformer-replay.run").write_text(
        '#!/bin/bash\\nfor word; do [[ $word = --install-path=* ]] && place=${{word#*=}}; done\\n'
        'cp -r {binaries}/vllm_ascend/_cann_ops_custom/vendors "$place"\\n'
    )
"""
COMPILER = """#!{python}
import os, pathlib, shutil, sys
words = ["g++", *sys.argv[1:]]
out = pathlib.Path(words[words.index("-o") + 1] if "-o" in words else "none")
if (published := pathlib.Path("{binaries}/vllm_ascend", out.name)).is_file():
    shutil.copy(published, out)
    sys.exit()
if "-c" in words and "/csrc/" in words[-1]:
    words[-1] = "{empty}"
os.execvp("g++", words)
"""
KERNEL_RULES = """
set(CMAKE_SKIP_RPATH TRUE)
function(ascendc_library name kind)
  add_library(${{name}} ${{kind}} {empty})
endfunction()
"""


def install(root, version, published, operators):
    """Returns the compiler for CXX_COMPILER. `operators` that the wheel lacks get empty kernels."""
    home, binaries, empty = (
        cann.install(root, version) / "cann",
        root / "published",
        root / "empty.cpp",
    )
    with zipfile.ZipFile(published) as wheel:
        wheel.extractall(binaries)
    for operator in operators:
        if not (path := binaries / huawei.kernel("ascend910b", operator)).parent.exists():
            cann.write(path, "")
    empty.touch()
    places = {"python": sys.executable, "binaries": binaries, "empty": empty}
    cann.write(home / "bin/cmake", CMAKE.format(**places))
    cann.write(home / "bin/replayed-g++", COMPILER.format(**places))
    cann.write(
        home / "tools/tikcpp/ascendc_kernel_cmake/ascendc.cmake", KERNEL_RULES.format(**places)
    )
    return home / "bin/replayed-g++"


def _symbols(option, libraries):
    listed = subprocess.check_output(["nm", "--dynamic", option, *libraries], text=True)
    return set(re.findall(r"(?m)^(?:\w+ \w| +U) (\w+)(?:@@.*)?$", listed))


def add_libraries(home, site):
    """Every library that torch-npu or the plugin needs and nothing else supplies."""
    theirs = [*site.glob("torch_npu/**/*.so"), *site.glob("vllm_ascend/*.so")]
    theirs += site.glob(f"{huawei.VENDOR}/op_api/lib/*.so")
    present = [*theirs, *site.glob("torch/lib/lib*.so")]
    headers = subprocess.check_output(["readelf", "--dynamic", *theirs], text=True)
    needed = set(re.findall(r"NEEDED.*\[(\S+\.so)\]", headers)) - {path.name for path in present}
    for name in ("libstdc++.so.6", "libc.so.6", "libm.so.6", "libgcc_s.so.1"):
        present.append(subprocess.check_output(["g++", f"-print-file-name={name}"]).strip())
    lacking = _symbols("--undefined-only", theirs) - _symbols("--defined-only", present)
    names = sorted(name for name in lacking if not re.match(r"_?Py", name))
    code = ""
    for number, name in enumerate(names):
        value = '(long)"Ascend910B3"' if name.endswith(("SocName", "ErrMsg")) else 0
        code += f'long f{number}() asm("{name}"); long f{number}() {{ return {value}; }}\n'
    for folder in ("opp", "runtime", "compiler"):  # torch-npu looks for these
        (home / folder).mkdir(exist_ok=True)
    (home / "lib64").mkdir()
    compiler = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", home / "lib64/stub"]
    subprocess.run(compiler, input=code, text=True, check=True)
    for name in needed:
        (home / "lib64" / name).symlink_to("stub")
