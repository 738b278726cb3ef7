"""Ascend's known errors. EZ1001, EZ9999 and ERR99999 wrap any text, so none of them counts alone."""

from backends.npu.codes import MESSAGE, REASON, STATUS, code, message
from backends.signature import Detail, Signature

KERNELS_MISSING = Signature(
    "npu-kernels-missing",
    "CANN finds no compiled kernels for this chip, so its operators fail one after another. The kernels package "
    "may be absent, damaged, or made for another chip family (a 910ProB is not a 910B2).",
    "Install the kernels package for the chip that `npu-smi info` shows, at the toolkit's version. vLLM-Ascend "
    "images carry kernels for Atlas A2 or A3, and first-generation 910 chips are not supported.",
    (
        r"read binary_info_config\.json failed",
        r"check if the opp_kernel package is installed",
        r"parse dynamic kernel config fail",
        code(561003, 561108, 561112),
        r"does not has any binary",
    ),
)
NO_TOOLKIT = Signature(
    "npu-toolkit-not-loaded",
    "The CANN toolkit is not installed, or its environment is not loaded.",
    "Install it and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`.",
    (
        r"libhccl\.so: cannot open shared object",
        r"libascendcl\.so: cannot open shared object",
        code(561107),
        r"libascend\w{0,20}(?<!_hal)\.so: cannot open shared object",
        r"no module named '(acl|te|tbe)'",
        code(148049),
        r"no module named 'tbe\.common'",
        r"exception: ascend_(home|opp)_path[^\n]{0,160}?(is not set|does not exist)",
        r"could not find ascend_home_path",
        r"run \Wsource set_env\.sh",
    ),
    instead_of=("npu-compiler-start",),
)
NO_ATB = Signature(
    "npu-atb-not-loaded",
    "NNAL, which holds the ATB attention and cache kernels, is not installed, or its environment is not loaded.",
    "Install Ascend-cann-nnal and run `source /usr/local/Ascend/nnal/atb/set_env.sh`.",
    (
        r"libatb\.so: cannot open shared object",
        r"libatb\w{1,20}\.so: cannot open shared object",
        r"libmki\.so: cannot open shared object",
    ),
)
NO_DEVICE = Signature(
    "npu-no-device",
    "The Ascend driver is not loaded, or the container was not given its device nodes and libraries.",
    "Load the driver. Give a container /dev/davinciN, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc and "
    "the driver's lib64 folder.",
    (
        r"libascend_hal\.so: cannot open shared object",
        r"libdrvdsmi_host\.so: cannot open shared object",
        r"libdcmi\.so: cannot open shared object",
        r"libc_sec\.so: cannot open shared object",
        *message("el0001", "e39002"),
        r"custom device \W/dev/(davinci|devmm_svm|hisi_hdc)\w{0,10}\W: no such file",
    ),
)
VISIBILITY = Signature(
    "npu-visible-devices",
    "ASCEND_RT_VISIBLE_DEVICES does not select the devices meant. It takes ascending logical ids, counted from 0 "
    "among the mounted devices, and is read up to the first stray character or unknown id.",
    "List ids such as 0,1 without spaces or repeats; `npu-smi info -m` shows them.",
    (
        r"set ascend_rt_visible_devices:.{0,80}?error",
        r"ascend_rt_visible_devices\W{0,3}is invalid",
        r"set visible device failed, invalid device",
    ),
    instead_of=("npu-variable-invalid",),
)

SIGNATURES = (
    KERNELS_MISSING,
    NO_TOOLKIT,
    NO_ATB,
    NO_DEVICE,
    VISIBILITY,
    Signature(
        "npu-atb-mismatch",
        "The ATB libraries may be of mixed versions or C++ ABIs.",
        "Match NNAL, CANN and torch-npu, and load one ABI only (`set_env.sh --cxx_abi=`).",
        (
            r"libtbe_adapter\.so: undefined symbol",
            r"atb\w{0,20}\.so: undefined symbol",
            r"undefined symbol: _zn3(atb|mki)",
        ),
    ),
    Signature(
        "npu-operator-absent",
        "The installed CANN does not have this operator: it is older than torch-npu or the engine needs, its kernels "
        "package is missing, or the engine's custom operators were not built or loaded.",
        "If it is a basic operator, install the kernels package. Otherwise install the CANN release that the engine "
        "pins, or rebuild the engine's operators and check ASCEND_CUSTOM_OPP_PATH.",
        (r"not in libopapi\.so, or libopapi\.so not found",),
        details=(Detail(r"(aclnn\w+) or aclnn", "The operator is {}."),),
    ),
    Signature(
        "npu-plugin-release",
        "The installed torch-npu lacks a function that the engine calls, so it is probably not the release that the "
        "engine needs.",
        "Install the torch-npu, and with it the CANN and NNAL, that this release of the engine pins. pip may have "
        "replaced it.",
        (
            r"module 'torch_npu[\w.]{0,40}' has no attribute",
            r"_opnamespace' '(npu|atb)' object has no attribute",
            r"cannot import name '\w+' from 'torch_npu",
        ),
        details=(
            Detail(r"(?:has no attribute|import name) '(\w+)'", "It lacks {}."),
            Detail(r"'atb' object", "ATB's ops are also missing where NNAL's set_env.sh was not sourced."),
        ),
        survivable=True,
        logs_only=True,
    ),
    Signature(
        "npu-wrong-chip",
        "The engine, CANN or an operator was built for another Ascend chip than this one, or does not support it.",
        "Use the image or build for the chip that `npu-smi info` shows (A2, A3, 310P), and set SOC_VERSION to it "
        "when building.",
        (
            r"unsupported soc.version",
            r"can not support soc_version",
            r"does not match the installed version's device type",
            r"of bin package does not match the current device",
            r"soc.?version [^\n]{0,40}?(is not support|is invalid|does not support)",
            r"support for \w{0,20}ascend\w+ is not implemented",
        ),
        details=(
            Detail(r"(\w+) of bin package[^\n]{0,60}?(ascend\w+)", "It was built for {}, and this is {}."),
            Detail(r"version\W{1,3}(ascend_?\d{3}\w{0,8})\b(?! of bin)", "The message names {}."),
        ),
    ),
    Signature(
        "npu-driver-too-old",
        "The Ascend driver or firmware is older than this CANN needs.",
        "Install the driver and firmware (HDK) that this CANN release lists.",
        (r"driver version capability is insufficient",),
    ),
    Signature(
        "npu-memory-errors",
        "An Ascend card has had memory errors that it could not correct, or has stopped answering.",
        "Read `npu-smi info -t health` and `-t ecc`. Reset the card; if the errors return, have it replaced.",
        (code(507010, 507053, 507054, 507055), r"multi-bit ecc error"),
        fault=True,
    ),
    Signature(
        "npu-device-occupied",
        "The device could not be opened: another container holds it, or this one lacks the privileges or device nodes.",
        "Stop other containers that mount it, or choose another. If none does, mount /dev/davinci_manager and try "
        "`--privileged`. After a reset, wait and try again.",
        (r"dcmi mod\w+ initialized? failed.{0,60}?-80(05|20)\b", *message("el0005")),
    ),
    Signature(
        "npu-opp-rejected",
        "The device rejected the operator package. CANN may not match the driver and firmware.",
        "Install a driver and firmware that this CANN release lists.",
        (
            r"failed to verify the opp",
            *message("e30009"),
        ),
    ),
    Signature(
        "npu-python-packages",
        "CANN failed to start, usually because Python packages that it needs are missing.",
        "Install decorator, sympy, cffi, protobuf, attrs, scipy, psutil and the rest of CANN's list.",
        (
            r"\[init\]\[env\]init env failed",
            r"failed to import python module",
            *message("ec0010", "e40020"),
        ),
        details=(Detail(r"no module named '([\w.]+)'", "Missing: {}.", anywhere=True),),
        instead_of=("npu-compiler-start", "package-missing"),
    ),
    Signature(
        "npu-variable-invalid",
        "CANN refused the value of an environment variable, or this version of Python.",
        "Correct what the message names.",
        message("e20002", "e40001", "e40002", "ee2002"),
        details=(Detail(r"environment variable (\w+) is invalid", "The variable is {}."),),
        first_only=True,
    ),
    Signature(
        "npu-compiler-start",
        "CANN's operator compiler failed to start. Known causes are a Python package that it lacks, NumPy 2 with "
        "CANN 8.2, a PYTHONPATH that has lost CANN's folders, and a CANN or image that was made for another chip.",
        "Try `import tbe` in this Python, and numpy below 2.0, and read the CANN log under ~/ascend/log.",
        (r"acl_precision_mode.{0,80}?error code is 500001\b", r"geinitialize failed", r"opcompileprocessor init fail"),
        details=(
            Detail(
                r"platform info failed, socversion = (\w+)", "CANN found no description of the {}: check that first."
            ),
            REASON,
        ),
        symptom=True,
    ),
    Signature(
        "npu-bad-device",
        "The runtime does not know this device id, or the driver is not loaded.",
        "Count devices from 0 within ASCEND_RT_VISIBLE_DEVICES, and check `npu-smi info`.",
        (
            code(107001),
            *message("el0002"),
            r"runtime result = 107001\b",
        ),
        symptom=True,
    ),
    Signature(
        "npu-start-failed",
        "The device failed to start. The process may not reach the driver or the device nodes, another container may "
        "hold the card, or CANN may not match the chip, driver or firmware.",
        "Run `npu-smi info` as this user in the same container: if it fails, mend the mounts, the group or the "
        "holder. If not, check ASCEND_RT_VISIBLE_DEVICES and the releases, and read the log under ~/ascend/log.",
        (
            code(507008, 507033, 507899),
            r"aclinit\(\w{0,10}\) failed",
            r"get board type failed",
            *message("e30003", "e30004", "e30005", "e39004", "e39005"),
            *message("e39006", "e39007", "e39008", "e39009", "e39011"),
        ),
        details=(STATUS, MESSAGE),
        symptom=True,
    ),
)
