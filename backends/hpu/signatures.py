"""Gaudi's known errors. Status 26 is a catch-all, so it counts only beside the step that failed."""

from backends.signature import Signature


def acquire(status: int) -> str:
    return rf"synstatus(=synstatus)? =? {status}\b (\[[\w\s]{{0,40}}\])?\W{{0,8}}device acqui(re|sition) failed"


ACQUIRE_FAILED = Signature(
    "hpu-acquire-failed",
    "The Gaudi runtime could not acquire a card, and status 26 does not say why. The cards may be in use. Where "
    "Docker works and Kubernetes does not, the pod may lack the Habana runtime class, hostIPC or its InfiniBand "
    "nodes; a kernel module may be missing, or the container's release may differ from the driver's.",
    "Run `conformance doctor` in the failing container and in one that works, and compare. Look for holders with "
    "hl-smi; set `runtimeClassName: habana` and `hostIPC: true`; read the kernel log and ~/.habana_logs.",
    (acquire(26),),
)
NO_DEVICE = Signature(
    "hpu-no-device",
    "No Gaudi card is visible: the driver is not loaded, or the container was given no device nodes.",
    "Load the habanalabs driver. Start the container with the Habana runtime (`--runtime=habana`, or "
    "`runtimeClassName: habana` and the resource habana.ai/gaudi).",
    (r"device acquire failed\. no devices found",),
)
NO_INFINIBAND = Signature(
    "hpu-infiniband-missing",
    "The cards' InfiniBand devices are missing. HCCL starts inside acquire, so even one card may fail with "
    "status 26. The Habana container runtime mounts these nodes; the Kubernetes device plugin does not.",
    "Set `runtimeClassName: habana` and `hostIPC: true` on the pod. On the host, load habanalabs_ib and check "
    "`rdma dev`.",
    (r"ibv initialization failed", r"failed to find matching habana ib device"),
)
VISIBILITY = Signature(
    "hpu-visible-modules",
    "HABANA_VISIBLE_MODULES does not cover the card that was asked for. It takes module ids, which differ from "
    "card indices.",
    "List one mounted module id per rank (`hl-smi -Q index,module_id -f csv`). If the engine rejects a valid id, "
    "use a release that does not choose the device by local rank.",
    (
        r"invalid habana_visible_modules",
        r"habana_visible_modules is not provided, the only",
        r"trying to open device with idx=",
        r"there is not enough devices",
    ),
)
TORCH_MISMATCH = Signature(
    "hpu-torch-mismatch",
    "The installed torch is not the version that the Gaudi bridge was built for; pip may have replaced it.",
    "Restore the torch that came with this Gaudi release, and install engines without letting them upgrade it.",
    (r"compile-time major/minor pytorch version",),
)

SIGNATURES = (
    NO_DEVICE,
    NO_INFINIBAND,
    Signature(
        "hpu-host-memory-fragmented",
        "The driver could not create a context for want of host memory, which may be too fragmented.",
        "Compact memory (`echo 1 > /proc/sys/vm/compact_memory`) and try again.",
        (r"failed to create context -12\b",),
    ),
    ACQUIRE_FAILED,
    Signature(
        "hpu-no-free-card",
        "No free card: each belongs to one process at a time. The pinned module may also not be mounted here.",
        "End the holder that hl-smi shows (a dead pod can be one), or list only free, mounted module ids in "
        "HABANA_VISIBLE_MODULES.",
        (acquire(8),),
    ),
    Signature(
        "hpu-already-acquired",
        "The runtime says that a card is already acquired. A process gets only one, but this is also seen at "
        "first start, for reasons not established.",
        "Try a minimal HPU script outside the server, and give each card a spawned process of its own.",
        (acquire(20),),
    ),
    VISIBILITY,
    TORCH_MISMATCH,
    Signature(
        "hpu-lazy-needs-fork",
        "Lazy mode needs Intel's build of torch, and upstream torch is installed, perhaps over it.",
        "Set PT_HPU_LAZY_MODE=0, or restore Intel's build.",
        (r"stock pytorch version.{0,80}?is not supported in lazy mode",),
    ),
    Signature(
        "hpu-bridge-not-loaded",
        "The Gaudi bridge was not loaded. In lazy mode, importing torch does not load it.",
        "Import habana_frameworks.torch first, or set PT_HPU_LAZY_MODE=0.",
        (r"module 'torch' has no attribute 'hpu'", r"not linked with support for hpu devices"),
    ),
    Signature(
        "hpu-unknown-server",
        "This Gaudi release may not know the server's type.",
        "Try a release whose support matrix lists this server.",
        (r"invalid server type.{0,40}?requested to generate controller",),
    ),
    Signature(
        "hpu-collective-in-graph",
        "A collective ran during HPU graph capture with lazy collectives off.",
        "Set PT_HPU_ENABLE_LAZY_COLLECTIVES=true, or use enforce_eager.",
        (r"collective \w+ is not supported during hpu graph capturing",),
    ),
    Signature(
        "hpu-compile-failed",
        "The graph compiler refused or could not launch a graph. The status is generic; the execution mode or a "
        "missing GC_KERNEL_PATH may be behind it.",
        "Check PT_HPU_LAZY_MODE, source /etc/profile.d/habanalabs.sh, and run again with ENABLE_CONSOLE=true "
        "LOG_LEVEL_ALL=4 for the compiler's reason.",
        (r"graph compile failed", r"synlaunch failed"),
    ),
    Signature(
        "hpu-sdpa-arguments",
        "FusedSDPA got more arguments than this bridge takes: the engine may be newer than the Gaudi software.",
        "Use the engine release that was made for the installed Gaudi release.",
        (r"fusedsdpa\.forward\(\) takes from",),
    ),
    Signature(
        "hpu-sdpa-lengths",
        "FusedSDPA takes valid_seq_len only with is_causal, without a mask and without gradients.",
        "Pass either the lengths or a mask.",
        (r"valid sequence length is supported only in inference",),
    ),
    Signature(
        "hpu-op-unsupported",
        "The bridge has no device kernel for this op or dtype, and CPU fallback is forbidden.",
        "Try bfloat16 or float32, and look the op up in the release's operator table.",
        (r"is not yet supported on hpu",),
    ),
    Signature(
        "hpu-empty-cache",
        "torch.accelerator.empty_cache() was called, which the Gaudi allocator does not offer.",
        "Skip that call on HPU.",
        (r"allocator for hpu is not a deviceallocator",),
    ),
    Signature(
        "hpu-reduce-op",
        "HCCL does not map this reduction; AVG is one such.",
        "Reduce with SUM, then divide.",
        (r"unsupported reduceop for hccl",),
    ),
    Signature(
        "hpu-firmware-silent",
        "The card's own CPU did not answer the driver. Firmware and driver may not match.",
        "Match the firmware to the driver and power-cycle the host.",
        (r"failed to communicate with device cpu",),
    ),
    Signature(
        "hpu-link-down",
        "A link between the server's cards is down.",
        "Cycle the Gaudi network interfaces, or disable the external ports.",
        (r"port(?<![a-z]port) \d+: down\b",),
        "warning",
    ),
    Signature(
        "hpu-runtime-terminated",
        "An earlier fatal error ended the Gaudi runtime, and every later call in the process fails. A SIGPIPE "
        "can do it.",
        "Look for the first error, and start a new process.",
        (r"synapse is being terminated due to fatality",),
        symptom=True,
    ),
)
