"""Errors about the memory of a device, as engines and allocators word them."""

from backends.signature import Detail, Signature

AMOUNT = r"-?[\d.]{1,12} [kmg]i?b"
SIZE = f"({AMOUNT})"
NO_CACHE = (r"no available memory for the cache blocks",)
BUDGET = (
    Detail(rf"model loading took {SIZE}", "The weights took {}.", anywhere=True),
    Detail(rf"loading model weights took {SIZE}", "The weights took {}.", anywhere=True),
    Detail(rf"estimated cuda graph memory: {SIZE}", "The engine set {} aside for graphs.", anywhere=True),
    Detail(rf"available kv cache memory: {SIZE}", "That left {} for the cache.", anywhere=True),
)

SIGNATURES = (
    Signature(
        "memory-reserved-for-graphs",
        "The engine set 10 GiB or more aside for graphs, by its own estimate, and none was left for the KV cache.",
        "Capture fewer or smaller graphs (max_cudagraph_capture_size). If the estimate is far above what graphs "
        "really take, set VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=0 or kv_cache_memory_bytes. If the cache is short "
        "by more than the estimate, the model does not fit either.",
        NO_CACHE,
        details=BUDGET,
        needs=(r"estimated cuda graph memory: \d{2,4}(\.\d+)? gib",),
    ),
    Signature(
        "memory-charged-to-neighbour",
        "The engine found no memory left for its KV cache. If the card is shared, it probably charged a neighbour's "
        "memory to this instance, as whole-device accounting does (vLLM 0.8, V1). On a card of its own, the model "
        "does not fit the fraction given.",
        "Upgrade the engine and start instances one after another, or set kv_cache_memory_bytes. On vLLM 0.8 give "
        "cumulative fractions (0.3, then 0.6) or set VLLM_USE_V1=0. With no neighbour, raise the fraction.",
        NO_CACHE,
        details=BUDGET,
        # That release, and a fraction that leaves room for a second instance.
        needs=(r"v0\.8\.\d", r"gpu.memory.utilization\W{1,4}0\.([0-4]|50?\b)"),
    ),
    Signature(
        "memory-none-for-cache",
        "The weights, the peak of the profiling run and the graphs used up the engine's share of the card, which "
        "left nothing for the KV cache.",
        "If the weights alone nearly fill the share, shard or quantize the model, or raise the fraction "
        "(gpu_memory_utilization, mem-fraction-static). If not, lower max_num_batched_tokens, max_num_seqs or the "
        "multimodal limits. On a shared card, a process that grows during start-up is charged to this one.",
        (
            *NO_CACHE,
            r"not enough memory\. please try to increase --mem-fraction-static",
            r"loaded weights leave no gpu memory",
            r"memory pool size is too small",
            r"externally held weights on device",
        ),
        details=(*BUDGET, Detail(r"mem-fraction-static above ([\d.]{3,6})", "The fraction must be above {}.")),
    ),
    Signature(
        "memory-cache-too-small",
        "The KV cache that fits on the card cannot hold one request of the longest length allowed.",
        "Lower max_model_len, or make room: raise gpu_memory_utilization, shard the model or use an 8-bit cache.",
        (
            r"kv cache is needed, which is larger than the available",
            r"is larger than the maximum number of tokens that can be stored",
        ),
        details=(
            Detail(rf"{SIZE} kv cache is needed.{{0,80}}?\({SIZE}", "One request needs {}, and there are {}."),
            Detail(r"estimated maximum model length is (\d{1,9})", "A length of {} fits."),
            Detail(r"can be stored in kv cache \((\d{1,9})\)", "A length of {} fits."),
        ),
    ),
    Signature(
        "memory-state-cache-too-small",
        "A hybrid model needs one recurrent state for each running request, and too few of them fit on the card.",
        "Lower max_num_seqs (max-running-requests), or give the engine more memory.",
        (r"exceeds available mamba cache blocks", r"state cache is too small to", r"not enough gpu memory for hybrid"),
        details=(Detail(r"mamba cache blocks \((\d{1,9})\)", "There is room for {}."),),
    ),
    Signature(
        "memory-taken-at-start",
        "When the engine started, less of the card was free than the share that it asks for. Another process holds "
        "the rest, or on unified memory the host does.",
        "End the holder, which may be a worker of an earlier run, or lower gpu_memory_utilization.",
        (r"less than desired gpu memory utilization", r"the memory capacity is unbalanced"),
        details=(Detail(r"\(([\d.]{1,9})/([\d.]{1,9}) gib\) on startup", "{} of {} GiB were free."),),
    ),
    Signature(
        "memory-freed-by-neighbour",
        "Another process released device memory while the engine was measuring its own.",
        "Start again once the card's use is steady, or set kv_cache_memory_bytes.",
        (r"error in memory profiling",),
        details=(
            Detail(rf"initial free memory {SIZE}, current free memory {SIZE}", "Free memory went from {} to {}."),
        ),
    ),
    Signature(
        "memory-pool-exhausted",
        "The scheduler ran out of slots in its KV cache, or lost count of them. The device's allocator did not fail.",
        "Lower max-running-requests or chunked-prefill-size. A leak is a fault of the engine: try without "
        "speculative decoding or the hierarchical cache, and try a later release.",
        (
            r"decode out of memory\. try to lower",
            r"prefill out of memory\. try to lower",
            r"out of memory\. try to lower your batch size",
            r"(pool|allocator) memory leak detected",
        ),
        logs_only=True,
    ),
    Signature(
        "memory-request-absurd",
        "One allocation asked for a terabyte or more, which no card has. A size was computed from bad data, or a "
        "tensor grows with the square of a long input.",
        "The traceback shows the tensor. If it is attention or an image, limit the input or choose a fused backend. "
        "If its size comes from another rank, check that all have the same settings and releases.",
        (r"tried to allocate (\d{4,12}\.\d+ gib|more than 1eb)",),
        details=(Detail(rf"tried to allocate {SIZE}", "The request was for {}."),),
        instead_of=("out-of-device-memory",),
        logs_only=True,
    ),
    Signature(
        "memory-not-pinned",
        "The runtime could not get or pin main memory on the host, although it words that like a full card.",
        "Lower the swap space, offloading or host cache, or raise the container's memory limit and `ulimit -l`.",
        (
            r"aclrtmallochost[^\n]{0,80}?207001",
            r"host(alloc|register|malloc)\w{0,10} (failed|error)[^\n]{0,40}?out of memory",
        ),
        instead_of=("out-of-device-memory",),
        logs_only=True,
    ),
    Signature(
        "out-of-device-memory",
        "The device had too little free memory for an allocation.",
        "While weights load, shard or quantize the model. Later, leave more memory outside the KV cache (a lower "
        "gpu_memory_utilization or mem-fraction-static), or shrink the batch. If torch holds far less than the card "
        "has, another process holds the rest.",
        (
            r"out of memory\. tried to allocate",
            r"out of memory occurred when warming up",
            r"(cuda|hip|rocm|npu|driver|runtime) error: out of memory",
            r"cuda failure (2 )?'out of memory",
            r"error \[\w{3,4}\]: out of memory",
            r"cuda_error_out_of_memory",
            r"cudaerrormemoryallocation",
            r"hiperroroutofmemory",
            r"blas_status_alloc_failed",
            r"cudnn_status_(alloc|internal_error_device_allocation)_failed",
            r"failed to cuda (calloc|malloc)( async)? \d",
            r"allocation failed for size::",
            r"synstatus\W{1,2}(4|14) \[",
            r"error code( is)?:? 2070(01|18)\b",
            r"el0004\b",
            r"ei0011\b",
            r"_error_out_of_device_memory",
            r"outofmemoryerror: (cuda|hip|npu|xpu)",
            r"workspace allocation of size ::\d+ failed",
            r"nv_err_no_memory",
            r"cudamalloc failed: out of memory",
        ),
        details=(
            Detail(rf"tried to allocate {SIZE}", "The request was for {}."),
            Detail(r"allocation failed for size::\d+ \(([\d.]{1,12})\)mb", "The request was for {} MB."),
            Detail(rf"total capaci?ty of {SIZE} of which ({AMOUNT}|0 bytes) is free", "Of {}, {} were free."),
            Detail(rf"{SIZE} total capacity;.{{0,120}}?{SIZE} free", "Of {}, {} were free."),
            Detail(
                r"(\d{1,3}\.\d+ gib) is reserved by pytorch but unallocated",
                "torch holds {} unused, which expandable_segments:True may recover.",
            ),
            Detail(r"process \d+ has[^\n]{0,40}?in use\. process", "Several processes hold memory on this card."),
            Detail(r"warming up \w+ with (\d{1,6}) dummy requests", "The warm-up had {} requests: lower max_num_seqs."),
            Detail(
                r"capture cuda graph failed", "It ran out in graph capture: capture smaller batches.", anywhere=True
            ),
        ),
        instead_of=("graph-capture-broken",),
        fault=True,
    ),
)
