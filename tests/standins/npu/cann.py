"""Builds a pretend Ascend host in a folder: the libraries that the real torch-npu wheel binds to, and CANN's files."""

import json
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
HOME = "/usr/local/Ascend/ascend-toolkit/latest"
ALIASES = ["hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "atb", "opapi", "nnopbase"]
#: Entry points that the wheel looks up as it runs, so no symbol table lists them.
LOOKED_UP = """
    aclrtSetDeviceSatMode aclrtSetStreamOverflowSwitch aclrtSetStreamFailureMode aclrtSetOpExecuteTimeOut
    aclrtSetOpWaitTimeout aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout aclrtSynchronizeStreamWithTimeout
    aclrtSetSysParamOpt aclrtCtxSetSysParamOpt aclSetCompileopt aclCreateTensor aclDestroyTensor
    aclnnSwiGluGetWorkspaceSize aclrtDestroyStreamForce
"""


def cann_symbols():
    """What the wheel's libraries leave for CANN to define."""
    wheel = Path(find_spec("torch_npu").origin).parent
    binaries = [*wheel.glob("_C*.so"), *wheel.glob("lib/*.so")]
    listing = subprocess.run(["nm", "-D", "--undefined-only", *binaries], capture_output=True, text=True, check=True)
    return set(re.findall(r" U ((?:acl|rt[A-Z]|Msprof|_ZNK?3atb)\w+)$", listing.stdout, re.MULTILINE))


def build_libraries(folder):
    folder.mkdir(parents=True, exist_ok=True)
    names = sorted(cann_symbols() | set(LOOKED_UP.split()))
    # Weak, so that runtime.c's own definitions win.
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in names)
    )
    library = folder / "libascendcl.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, HERE / "runtime.c", folder / "rest.c"], check=True)
    for name in ALIASES:
        (folder / f"lib{name}.so").symlink_to(library)
    return folder


def install(root, libraries, soc="Ascend910B3", kernels="ascend910b", devices=2, toolkit="9.1.0"):
    """Lay out a host under `root`, and return the variables under which a process finds it."""
    config = f"{HOME}/opp/built-in/op_impl/ai_core/tbe/kernel/config/{kernels}/ops_nn/binary_info_config.json"
    nodes = ["davinci_manager", "devmm_svm", "hisi_hdc", *(f"davinci{number}" for number in range(devices))]
    files = {
        config: json.dumps({"RmsNorm": {"binaryList": []}}),
        f"{HOME}/x86_64-linux/ascend_toolkit_install.info": f"package_name=Ascend-cann-toolkit\nversion={toolkit}\n",
        "/usr/local/Ascend/driver/version.info": "Version=25.2.0\n",
        **{f"{folder}/.keep": "" for folder in ("/run", f"{HOME}/runtime", f"{HOME}/compiler")},
        **{f"/dev/{node}": "" for node in nodes},
    }
    for name, text in files.items():
        file = root / name.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return {
        "CONFORMANCE_STAND_IN": str(root),
        "NPU_STAND_IN_SOC": soc,
        "NPU_STAND_IN_DEVICES": str(devices),
        "NPU_STAND_IN_TOOLKIT": toolkit,
        "ASCEND_HOME_PATH": f"{root}{HOME}",
        "ASCEND_OPP_PATH": f"{root}{HOME}/opp",
        "ATB_HOME_PATH": f"{root}/usr/local/Ascend/nnal/atb/latest/atb/cxx_abi_1",
        "LD_LIBRARY_PATH": str(libraries),
        "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(HERE.parents[2])]),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }
