"""Errors between ranks: NCCL, RCCL (which words them alike), Gloo, torch's store and the engines' watchdogs."""

from backends.signature import Detail, Signature, catalogue

RESULTS = {
    "unhandled system error": "check /dev/shm, locked memory and the network interface",
    "unhandled cuda error": "check the free memory, the driver's version and peer access",
    "internal error": "check the topology, and that all ranks load one version of the library",
    "invalid usage": "check that each rank has a card of its own, and the NCCL_* variables",
    "invalid argument": "check the dtype and the sizes of the call",
}
# RCCL's remarks on the host's settings come first in healthy logs too.
NCCL_WARNING = Detail(r"nccl warn\s(?!missing|numa)([^\n]{5,160})", "The library's first warning: {}", anywhere=True)

SIGNATURES = (
    Signature(
        "ranks-share-a-card",
        "Two ranks of one communicator were put on the same card.",
        "Start no more ranks than there are visible cards, and set each rank's device before its first collective. "
        "MIG slices of one GPU count as one card.",
        (r"duplicate gpu detected", r"multiple ranks are using the same gpu"),
        details=(Detail(r"rank (\d+) and rank (\d+) both", "They are ranks {} and {}."),),
    ),
    Signature(
        "launcher-missing",
        "The program expects a launcher to tell it its rank, and was started without one.",
        "Start it with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.",
        (r"rendezvous: environment variable \w+ expected, but not set",),
    ),
    Signature(
        "nccl-nvls-failed",
        "NCCL could not set up NVLink SHARP multicast. Fabric Manager or the NVSwitches may be in a bad state, or a "
        "virtual machine may not offer it.",
        "Set NCCL_NVLS_ENABLE=0 to go on without it. To mend it, restart Fabric Manager and reset the GPUs.",
        (r"failed to bind nvlink sharp", r"transport/nvls\.cc:\d+ (\(\w+\) )?nccl warn cuda failure(?! (2 )?'out of)"),
    ),
    Signature(
        "nccl-imex-missing",
        "The hosts are joined by NVLink, and the IMEX service or its channel, which that needs, is not set up.",
        "Start nvidia-imex and give the container /dev/nvidia-caps-imex-channels, or set NCCL_MNNVL_ENABLE=0.",
        (r"is available but not (working|supported) on this system",),
    ),
    Signature(
        "peer-access-failed",
        "The cards cannot map each other's memory, although a collective relies on it. The topology, IOMMU or ACS, "
        "the container or the driver may forbid it.",
        "Try `--disable-custom-all-reduce`, NCCL_P2P_DISABLE=1 and NCCL_CUMEM_HOST_ENABLE=0, one at a time. On AMD, "
        "check `iommu=pt` and HSA_ENABLE_IPC_MODE_LEGACY.",
        (
            r"peer access is not supported between these two devices",
            r"ipc(get|open)memhandle failed",
            r"peer mapping resources exhausted",
        ),
        survivable=True,
    ),
    Signature(
        "custom-all-reduce-failed",
        "The engine's own all-reduce could not share buffers between the cards. Known causes are "
        "expandable_segments, and cards without working peer access or multicast.",
        "Unset expandable_segments, or pass `--disable-custom-all-reduce` and set VLLM_ALLREDUCE_USE_SYMM_MEM=0.",
        (r"custom_all_reduce\w{0,8}\.cuh:\d+ '(invalid|peer|operation not)", r"device does not support multicasting"),
        survivable=True,
    ),
    Signature(
        "ranks-disagree",
        "The ranks do not run the same collective, the same settings or the same version of the library.",
        "Give every host the same image, model and options. TORCH_DISTRIBUTED_DEBUG=DETAIL names the odd call.",
        (
            r"mismatched nccl version detected",
            r"detected mismatch between collectives on ranks",
            r"message truncated : received",
            r"op\.preamble\.length <= op\.nbytes",
        ),
    ),
    Signature(
        "rank-never-joined",
        "Not every rank reached the rendezvous in time: one failed earlier, was never started, or cannot reach the "
        "first host's address.",
        "Read the missing rank's log. Check the world size, the master's address and port, and the firewall.",
        (
            r"timed out after \d+ seconds waiting for clients",
            r"client socket has (timed out|failed to connect)",
            r"rendezvous(timeout|connection)error",
            r"diststoreerror: (socket|wait) timeout",
            r"did not receive response from front-end process",
        ),
        details=(Detail(r"(\d+)/(\d+) clients joined", "{} of {} joined."),),
        symptom=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "collective-timed-out",
        "A collective did not finish in time. One rank died, hung or took another path, or the link between cards "
        "does not carry data; the rank that reports it is usually only waiting.",
        "Look for the rank with an earlier error or with no such message. If the very first collective hangs, try "
        "NCCL_P2P_DISABLE=1 and check IOMMU and ACS.",
        (
            r"watchdog caught collective operation timeout",
            r"timed out waiting \d+ms for (recv|send) operation",
            r"deepep (error: \w+ \w{0,10} timeout|timeout check failed)",
            r"timeout caused pair closure",
        ),
        details=(
            Detail(r"seqnum=(\d+), optype=(\w+)", "It was collective number {}, {}."),
            Detail(r"timeout\(ms\)=(\d+)", "The limit was {} ms."),
        ),
        symptom=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "collective-failed",
        "NCCL or RCCL failed, and its status does not say why.",
        "Run again with NCCL_DEBUG=INFO and read the first WARN line.",
        (
            r"nccl error( in|:) (?![^\n]{0,160}remote process exited)",
            r"nccl(unhandledcuda|system|internal)error",
            r"ncclinvalid(usage|argument):",
            r"nccl failure [\w./]+:\d",
            r"nccl error \d: ",
            r"nccl_error_\w",
            r"nccl warn (cuda failure|hip failure|error while attaching|socket\w+: connect|could not find real)",
        ),
        details=(
            catalogue(f"({'|'.join(RESULTS)})", RESULTS, "For an {}, {}."),
            Detail(r"last error:\s+([^\n]{5,160})", "Its last error: {}"),
            NCCL_WARNING,
            Detail(
                r"failure \d{0,3} 'operation not supported", "On a virtual GPU, turn unified memory on.", anywhere=True
            ),
            Detail(r"while attaching to shared", "If /dev/shm is large, try NCCL_CUMEM_HOST_ENABLE=0.", anywhere=True),
        ),
        symptom=True,
        logs_only=True,
        first_only=True,
    ),
    Signature(
        "worker-timed-out",
        "A worker did not answer the engine in time. It hangs in a kernel or a collective, or it is only slow, as "
        "when it loads weights or compiles.",
        "See where each worker stands with `py-spy dump`. If it is making progress, raise the limit "
        "(VLLM_ENGINE_READY_TIMEOUT_S, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, --watchdog-timeout).",
        (
            r"rpc call to \w+ timed out",
            r"timed out waiting for (new )?engine",
            r"engine iteration timed out",
            r"watchdog timeout \(self\.watchdog_timeout",
            r"raychanneltimeouterror",
        ),
        symptom=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "worker-died",
        "A worker ended, and no error of its own stands before that. It may have been killed for want of main memory, "
        "or have crashed in native code.",
        "Read that worker's log, and `dmesg` for the OOM killer or a fault of the card. Set PYTHONFAULTHANDLER=1.",
        (r"died unexpectedly", r"worker unexpectedly exits with a connection error", r"scheduler is dead"),
        symptom=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "peer-gone",
        "Another rank went away, and this one only noticed. The cause is not in these lines.",
        "Read the log of the rank that ended first, and that host's kernel log for the OOM killer.",
        (r"connection (closed|reset) by (remote )?peer", r"remote process exited or there was a network error"),
        symptom=True,
        first_only=True,
        survivable=True,
        logs_only=True,
    ),
    Signature(
        "log-ends-waiting",
        "The log ends while the ranks set up their first collective, or while the engine waits for them. If it stays "
        "there, a rank hangs or is still compiling.",
        "See where each stands with `py-spy dump`. For a hang at the start, try NCCL_P2P_DISABLE=1, and check IOMMU, "
        "ACS and the network interface.",
        (
            r"vllm is using nccl==",
            r"sglang is using nccl==",
            r"no available shared memory broadcast block found",
            r"core engine proc\(s\) to (start|connect)",
        ),
        "warning",
        last_only=True,
        logs_only=True,
    ),
)
