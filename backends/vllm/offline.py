"""The variables that keep vLLM on this host. Set them before it is imported."""

from backends.machine import LOOPBACK

OFFLINE: dict[str, str] = {
    # Without an address, vLLM finds one by connecting to a public name server, and listens on it.
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "VLLM_DP_MASTER_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), LOOPBACK),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    "RAY_USAGE_STATS_ENABLED": "0",
    "TPU_SKIP_MDS_QUERY": "1",
    # Where FlashInfer's kernels are not installed, vLLM asks whether they can be downloaded.
    "FLASHINFER_CUBINS_REPOSITORY": "file:///nonexistent/",
}
