"""Stand-ins for what only Huawei supplies: a CANN installation and npu-smi."""

import json
import platform
import sys

ARCH = platform.machine()
# It notes its first call and stops the build, since all that follows needs the real CANN.
CMAKE = """#!{python}
import json, os, sys
with open({record!r}, "x") as file:
    json.dump({{"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}}, file)
sys.exit("CMake Error: this CANN is a stand-in")
"""
SET_ENV = """
echo "a greeting"
export ASCEND_HOME_PATH='{home}' ASCEND_TOOLKIT_HOME='{home}' ASCEND_OPP_PATH='{home}/opp'
export PATH='{home}/bin':$PATH LD_LIBRARY_PATH='{home}/lib64'${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def install(root, version="9.1.0", *, layout="cann", nnal=True, ops="910b"):
    """`layout` is "cann", or "ascend-toolkit/latest" as in older installations."""
    home = root / layout
    info = f"package_name=Ascend-cann-toolkit\nversion={version}\ninnerversion=V100R001\n"
    write(home / f"{ARCH}-linux/ascend_toolkit_install.info", info)
    write(root / layout.split("/")[0] / "set_env.sh", SET_ENV.format(home=home))
    write(home / "bin/setenv.bash", "")
    write(home / "bin/bisheng", "#!/bin/sh\nexit 1\n")
    write(home / "bin/cmake", CMAKE.format(python=sys.executable, record=str(root / "cmake.json")))
    write(root / "driver/version.info", "Version=25.3.rc1\nascendhal_version=7.35.23\n")
    if ops:
        info = f"package_name=Ascend-cann-{ops}-ops\nversion={version}\n"
        write(home / f"{ARCH}-linux/ascend_ops_install.info", info)
    if nnal:
        atb = f"    Ascend-cann-atb : {version}\n    Ascend-cann-atb Version : {version}.B020\n"
        write(root / "nnal/atb/latest/version.info", atb)
        write(root / "nnal/atb/set_env.sh", 'export ATB_HOME_PATH="atb/cxx_abi_${1#*=}"\n')
    return root


def cmake_call(root):
    return json.loads((root / "cmake.json").read_text())


def table(*chips):
    """`npu-smi info` for chips given as (card, chip, name, the memory columns)."""
    rule = f"+{'=' * 27}+{'=' * 15}+{'=' * 52}+"
    lines = ["| npu-smi 25.3.rc1     Version: 25.3.rc1 |", rule]
    lines += ["| NPU   Name | Health | Power(W)  Temp(C)  Hugepages-Usage(page)|"]
    lines += ["| Chip  Phy-ID | Bus-Id | AICore(%)  Memory-Usage(MB)  HBM-Usage(MB) |", rule]
    for number, (card, chip, name, memory) in enumerate(chips):
        lines += [f"| {card:<5} {name:<19} | OK            | -     36       0    / 0      |"]
        lines += [f"| {chip:<5} {number:<19} | 0000:9D:00.0  | 0     {memory}      |", rule]
    lines += ["| NPU     Chip | Process id | Process name | Process memory(MB) |", rule]
    return "\n".join([*lines, "| 0       0 | 81234 | python3 | 26838 |", rule, ""])


TABLE_OF_A_950 = """
| NPU ID | Name        | Health       | Power(W)    Temp(C)           Hugepages-Usage(page) |
|        |             | Bus-Id       | NPU Util(%) Memory-Usage(MB)  HBM-Usage(MB)         |
+========+=============+==============+=====================================================+
| 3      | Ascend950PR | OK           | 200.0       50                0     / 0             |
|        |             | 0000:01:00.0 | 0           0    / 0          5000  / 131072        |
+========+=============+==============+=====================================================+
"""


def npu_smi(folder, name):
    text = TABLE_OF_A_950 if "950" in name else table((0, 0, name, "1 / 65536"))
    write(folder / "npu-smi", f"#!/bin/sh\ncat <<'END'\n{text}END\n")
    return folder
