"""Ascend's known errors. EZ1001, EZ9999 and ERR99999 wrap any text, so none of them counts alone."""

from backends.signature import Signature


def code(*numbers: int) -> str:
    """A status as torch-npu reports it. A bare number could be anything."""
    return rf"error code( is|:) ({'|'.join(map(str, numbers))})\b"


KERNELS_MISSING = Signature(
    "npu-kernels-missing",
    "CANN finds no compiled kernels for this chip, so its operators fail one after another. The kernels package "
    "may be absent, damaged, or made for another chip family (a 910ProB is not a 910B2).",
    "Install the kernels package for the chip that `npu-smi info` shows, at the toolkit's version. vLLM-Ascend "
    "images carry kernels for Atlas A2 or A3, and first-generation 910 chips are not supported.",
    (
        r"read binary_info_config\.json failed",
        r"check if the opp_kernel package is installed",
        r"not in libopapi\.so, or libopapi\.so not found",
        code(561003, 561108, 561112),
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
    ),
)
NO_ATB = Signature(
    "npu-atb-not-loaded",
    "NNAL, which holds the ATB attention and cache kernels, is not installed, or its environment is not loaded.",
    "Install Ascend-cann-nnal and run `source /usr/local/Ascend/nnal/atb/set_env.sh`.",
    (r"libatb\.so: cannot open shared object",),
)
NO_DEVICE = Signature(
    "npu-no-device",
    "The Ascend driver is not loaded, or the container was not given its device nodes and libraries.",
    "Load the driver. Give a container /dev/davinciN, /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc and "
    "the driver's lib64 folder.",
    (r"libascend_hal\.so: cannot open shared object",),
)
VISIBILITY = Signature(
    "npu-visible-devices",
    "ASCEND_RT_VISIBLE_DEVICES does not select the devices meant. It takes ascending logical ids, counted from 0 "
    "among the mounted devices, and is read up to the first stray character or unknown id.",
    "List ids such as 0,1 without spaces or repeats; `npu-smi info -m` shows them.",
    (r"set ascend_rt_visible_devices:.{0,80}?error",),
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
        (r"libtbe_adapter\.so: undefined symbol", r"atb\w{0,20}\.so: undefined symbol"),
    ),
    Signature(
        "npu-device-occupied",
        "The management library could not open the device, usually because another container holds it.",
        "Free the device or choose another, and check the container's privileges.",
        (r"dcmi mod\w+ initialized? failed.{0,60}?-80(05|20)\b",),
    ),
    Signature(
        "npu-opp-rejected",
        "The device rejected the operator package. CANN may not match the driver and firmware.",
        "Install a driver and firmware that this CANN release lists.",
        (r"failed to verify the opp",),
    ),
    Signature(
        "npu-python-packages",
        "CANN failed to start, usually because Python packages that it needs are missing.",
        "Install decorator, sympy, cffi, protobuf, attrs, scipy, psutil and the rest of CANN's list.",
        (r"\[init\]\[env\]init env failed",),
    ),
    Signature(
        "npu-compiler-start",
        "CANN's operator compiler failed to start. With CANN 8.2, NumPy 2 is a known cause; there may be others.",
        "Try numpy below 2.0, and read the CANN log under ~/ascend/log.",
        (r"acl_precision_mode.{0,80}?error code is 500001\b",),
    ),
    Signature(
        "npu-earlier-job",
        "HCCL could not start its helper process: an earlier job is still running on the device.",
        "End that job and wait ten seconds.",
        (r"failed to initialize the hccp process",),
    ),
    Signature(
        "npu-port-in-use",
        "HCCL could not bind its port.",
        "Free ports 60000 to 60031, or move them with HCCL_IF_BASE_PORT. Processes that share a device need "
        "HCCL_NPU_SOCKET_PORT_RANGE.",
        (r"ej0003\b",),
    ),
    Signature(
        "npu-rank-late",
        "A peer rank did not join within the connect timeout.",
        "Find the late or failed rank; raise HCCL_CONNECT_TIMEOUT if it is only slow.",
        (r"getting socket times out", r"ei0006\b"),
    ),
    Signature(
        "npu-rank-absent",
        "A peer rank never reached the collective.",
        "Look for an earlier error on that rank. HCCL_EXEC_TIMEOUT sets the limit.",
        (r"wait execution of the notify register times out", r"ei0002\b"),
    ),
    Signature(
        "npu-rope-size",
        "The rotary kernel got the head size where the smaller rotary size belongs.",
        "Rotate only the rotary slice, and pass its size.",
        (r"wrong rotarycoeff",),
    ),
    Signature(
        "npu-mla-heads",
        "Graph-mode MLA takes only 32, 64 or 128 query heads per KV head.",
        "Choose a tensor-parallel size that gives one of these, or leave graph mode.",
        (r"mla only support",),
    ),
    Signature(
        "npu-graph-streams",
        "Graph capture ran out of streams.",
        "List fewer cudagraph_capture_sizes, or use full-graph mode.",
        (r"aclgraph has insufficient available streams",),
    ),
    Signature(
        "npu-host-fallback",
        "An operator has no NPU kernel, so it runs on the CPU or, where that is forbidden, fails.",
        "Use a supported operator or dtype, or a torch-npu release that has the kernel.",
        (r"is not currently supported on the npu backend", r"cpu fallback is disabled by torch_npu"),
        "warning",
    ),
    Signature(
        "npu-core-fault",
        "A kernel faulted or timed out on the device. The process cannot be trusted afterwards.",
        "Run again with ASCEND_LAUNCH_BLOCKING=1 to find the operator, and check `npu-smi info -t health`.",
        (code(507014, 507015, 507018, 507035, 507046),),
    ),
    Signature(
        "npu-bad-device",
        "The runtime does not know this device id, or the driver is not loaded.",
        "Count devices from 0 within ASCEND_RT_VISIBLE_DEVICES, and check `npu-smi info`.",
        (code(107001),),
        symptom=True,
    ),
    Signature(
        "npu-start-failed",
        "The device failed to start. CANN may not match the chip, driver or firmware.",
        "Run `conformance doctor` on that machine, and read the CANN log under ~/ascend/log.",
        (code(507008, 507033, 507899),),
        symptom=True,
    ),
    Signature(
        "npu-op-failed",
        "An operator failed. It may not support this chip, dtype or shape. Operators are queued, so the one named "
        "first in the log is at fault, and the Python traceback may point at a later call.",
        "Run again with ASCEND_LAUNCH_BLOCKING=1, read the text after `detail:`, and check that the engine "
        "supports the chip that `npu-smi info` shows.",
        (
            r"exception raised from operationsetup",
            r"call aclnn\w+ failed",
            r"the current working operator name is",
            code(161002, 561002),
        ),
        symptom=True,
    ),
)
