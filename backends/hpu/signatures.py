"""Gaudi's known errors. Status 26 is a catch-all, so it counts only beside the step that failed."""

from backends.signature import Detail, Signature


def acquire(status: int) -> str:
    """The clue for an acquire that failed with this synStatus."""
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
    (
        r"device acquire failed\. no devices found",
        r"driver is not loaded or no aips available",
        r"hlmlerror_drivernotloaded",
    ),
)
NO_INFINIBAND = Signature(
    "hpu-infiniband-missing",
    "The cards' InfiniBand devices are missing. HCCL starts inside acquire, so even one card may fail with "
    "status 26. The Habana container runtime mounts these nodes; the Kubernetes device plugin does not.",
    "Set `runtimeClassName: habana` and `hostIPC: true` on the pod. On the host, load habanalabs_ib and check "
    "`rdma dev`.",
    (r"ibv initialization failed", r"failed to find matching habana ib device"),
    instead_of=("hpu-acquire-failed",),
    any_level=True,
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
        r"is different from env_device_id",
    ),
)
TORCH_MISMATCH = Signature(
    "hpu-torch-mismatch",
    "The installed torch is not the version that the Gaudi bridge was built for; pip may have replaced it.",
    "Restore the torch that came with this Gaudi release, and install engines without letting them upgrade it.",
    (r"compile-time major/minor pytorch version",),
    details=(Detail(r"version ([\w.+]+) differs from run-time ([\w.+]*\w)", "It needs {}, not {}."),),
)

SIGNATURES = (
    NO_DEVICE,
    NO_INFINIBAND,
    Signature(
        "hpu-host-memory-fragmented",
        "The driver could not create a context for want of host memory, which may be too fragmented.",
        "Compact memory (`echo 1 > /proc/sys/vm/compact_memory`) and try again.",
        (r"failed to create context -12\b",),
        instead_of=("hpu-acquire-failed", "hpu-no-free-card"),
    ),
    ACQUIRE_FAILED,
    Signature(
        "hpu-no-free-card",
        "The runtime found no free card. Each belongs to one process at a time, so usually all are held. The container "
        "may also have been given none, or not the pinned module.",
        "Run hl-smi in the container. If it shows cards in use, end the holder (a dead pod can be one) or list only "
        "free, mounted module ids in HABANA_VISIBLE_MODULES. If it shows none, use the Habana container runtime.",
        (acquire(8), acquire(16)),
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
        "The Gaudi bridge was not loaded. In lazy mode, importing torch does not load it, and it has no "
        "backend for torch.compile.",
        "Import habana_frameworks.torch first, or set PT_HPU_LAZY_MODE=0.",
        (
            r"module 'torch' has no attribute 'hpu'",
            r"not linked with support for hpu devices",
            r"invalid backend: 'hpu_backend'",
        ),
    ),
    Signature(
        "hpu-needs-lazy-mode",
        "The code uses HPU graphs, which the bridge has only in lazy mode.",
        "Set PT_HPU_LAZY_MODE=1, or turn HPU graphs off.",
        (r"habana_frameworks[\w.]{0,20}' has no attribute '(wrap_in_hpu_graph|hpugraph|modulecacher)",),
    ),
    Signature(
        "hpu-unknown-server",
        "This Gaudi release may not know the server's type.",
        "Try a release whose support matrix lists this server.",
        (r"invalid server type.{0,40}?requested to generate controller",),
        instead_of=("hpu-acquire-failed", "hpu-already-acquired"),
    ),
    Signature(
        "hpu-collective-in-graph",
        "A collective ran during HPU graph capture with lazy collectives off.",
        "Set PT_HPU_ENABLE_LAZY_COLLECTIVES=true, or use enforce_eager.",
        (r"collective \w+ is not supported during hpu graph capturing",),
    ),
    Signature(
        "hpu-fallback-in-graph",
        "An op has no device kernel for its arguments, and an HPU graph cannot hold its fallback to the CPU.",
        "The traceback shows the op. Use enforce_eager, or PT_HPU_LAZY_MODE=0.",
        (r"cpu fallback is not supported during hpu graph",),
    ),
    Signature(
        "hpu-compile-failed",
        "The graph compiler refused or could not launch a graph, and the status does not say why. It may not take an "
        "op's shape or dtype, or the graph may not fit. If every graph fails, the installation is at fault.",
        "Try a small matmul on the card. If that fails, source /etc/profile.d/habanalabs.sh (GC_KERNEL_PATH) or use "
        "the image of the driver's release. If not, check PT_HPU_LAZY_MODE, shrink the batch, and run with "
        "ENABLE_CONSOLE=true LOG_LEVEL_ALL=4 for the compiler's reason.",
        (
            r"graph compile failed",
            r"synnodecreate\w{0,10} failed",
            r"synlaunch failed",
            r"a cycle was found in the graph",
        ),
        details=(
            Detail(r"for node: (\w+)", "The node is {}."),
            Detail(r"for node: \w+_i64\b", "It has int64 inputs: try int32."),
        ),
    ),
    Signature(
        "hpu-sdpa-arguments",
        "FusedSDPA got more arguments than this bridge takes: the engine may be newer than the Gaudi software.",
        "Use the engine release that was made for the installed Gaudi release.",
        (r"fusedsdpa\.forward\(\) takes from",),
        instead_of=("package-mismatch",),
    ),
    Signature(
        "hpu-sdpa-mode",
        "FusedSDPA took this call for training, where its fast softmax needs a causal mask.",
        "Call it under torch.inference_mode(), or with the default softmax mode.",
        (r"optimized softmax mode is supported in",),
    ),
    Signature(
        "hpu-sdpa-lengths",
        "FusedSDPA takes valid_seq_len only with is_causal, without a mask and without gradients.",
        "Pass either the lengths or a mask.",
        (r"valid sequence length is supported only in inference",),
    ),
    Signature(
        "hpu-op-unsupported",
        "The bridge has no device kernel for this op or dtype, and did not run it on the CPU instead.",
        "Try bfloat16 or float32, and look the op up in the release's operator table.",
        (
            r"is not yet supported on hpu",
            r"isn't registered in kernelregistry",
            r"runtimeerror: [^\n]{0,200}?not supported (on|in|by) (the )?hpu(?! graph)",
        ),
        details=(Detail(r"([\w:.]+) (?:is not yet supported|isn't registered)", "The op is {}."),),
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
        "hpu-software-missing",
        "The Gaudi software, or its bridge to torch, is not installed for this Python, is too old, or is not on the "
        "loader's path.",
        "Use the Gaudi image of the driver's release, or source /etc/profile.d/habanalabs.sh. A virtual environment "
        "needs `--system-site-packages` to see the image's bridge.",
        (
            r"no module named 'habana_frameworks['.]",
            r"libsynapse\w{0,20}\.so: cannot open shared object",
            r"cannot find habana modules",
            r"please install habana_torch",
            r"libh(cl|l-thunk|l_logger|abana\w{0,40})\.so: cannot open shared object",
        ),
        survivable=True,
    ),
    Signature(
        "hpu-fp8-measurements",
        "FP8 through Intel Neural Compressor needs measurements of this model at this parallel size, and they are "
        "missing or do not fit.",
        "Calibrate with the same model and tensor-parallel size, and check dump_stats_path in the QUANT_CONFIG file.",
        (
            r"_hooks_maxabs[\w.]{0,40}\W{0,4}(not found|does not exist)",
            r"failed to load file [^\n]{0,300}?_hooks_maxabs",
            r"no such file or directory: '[^'\n]{0,300}?_hooks_maxabs",
            r"was not quantized because no measures were supplied",
        ),
        logs_only=True,
    ),
    Signature(
        "hpu-scale-patching",
        "Runtime scale patching does not support the FP8 scaling method in use.",
        "Set RUNTIME_SCALE_PATCHING=0.",
        (r"is not supported for runtime scale patching",),
    ),
    Signature(
        "hpu-graph-input-freed",
        "A lazy or HPU graph needs a tensor whose memory is gone: the graph's tensor cache dropped it, or an earlier "
        "op failed.",
        "Set PT_HPUGRAPH_DISABLE_TENSOR_CACHE=false, or use enforce_eager; read any earlier error first.",
        (r"validatesyncinputtensors tensor_data is empty", r"neither storage attached to input tensor"),
        symptom=True,
    ),
    Signature(
        "hpu-requests-preempted",
        "More requests ran at once than the KV cache holds, and this release fails on one that it had to preempt.",
        "Keep the concurrency below the `Maximum concurrency` that the engine logs at start-up.",
        (r"assert num_output_tokens == 0[\s\S]{0,400}?assertionerror: req_id",),
        logs_only=True,
    ),
    Signature(
        "hpu-buckets-invalid",
        "The bucket ranges give no usable shape for this model length and batch size.",
        "Correct or unset the VLLM_PROMPT_* and VLLM_DECODE_* variables, and check max_num_batched_tokens.",
        (r"adjust the bucketing configuration", r"bucket_min cannot be greater than", r"bucket_step must be positive"),
        logs_only=True,
    ),
    Signature(
        "hpu-not-warmed-up",
        "A batch had a shape outside the warmed-up buckets, so a graph was compiled while serving.",
        "If requests stall, widen the VLLM_PROMPT_* and VLLM_DECODE_* bucket ranges.",
        (r"was not warmed-up",),
        "warning",
        logs_only=True,
    ),
)
