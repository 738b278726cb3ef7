"""NVIDIA GPUs, through a CUDA build of torch.

This has never run on a card. `kernels/__init__.py` lists the kernels and their limits.

A card's id is `GPU-<uuid>` or `MIG-<uuid>`, and the card that a process holds is read from its context. Choose cards
with `CUDA_VISIBLE_DEVICES`. Several processes can share a card and its tensors, except in exclusive-process mode
without MPS. Collectives use NCCL. Cards before Ampere have no bfloat16. No op falls back to the host.

`--all-modes` adds `graph`, which uses `CUDAGraph`, and `compiled`, which uses Inductor and needs Triton and a C
compiler. As in the engine, `attention` and `paged_attention` stay out of the compiled region.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backends.cuda import driver, host
from backends.cuda.common import CudaLikeBackend
from backends.cuda.kernels import CUDNN, EFFICIENT, FLASH, CudaKernels
from backends.cuda.kernels.matmul import capability, toolkit
from backends.kernels import visible_keys
from backends.spec import Card, Finding, Reading, Traits


class CudaBackend(CudaKernels, CudaLikeBackend):
    """torch's kernels, with the settings that vLLM serves under."""

    revision = 2
    device_type = "cuda"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    forkable = True  # Importing torch leaves the driver alone.
    stated_limits = CudaLikeBackend.stated_limits | {
        "too old to be supported by the triton": "Triton needs compute capability 7.0 or later",
        "fp8e4nv not supported in this architecture": "Triton compiles float8_e4m3fn only from compute capability 8.9",
    }

    @classmethod
    def traces(cls) -> list[str]:
        return host.traces()

    def cards(self) -> list[Card]:
        # Unlike a count, this raises the reason when no card is usable. It makes no context.
        torch.cuda.init()
        return [
            Card(index, driver.card_id(index), torch.cuda.get_device_name(index))
            for index in range(torch.cuda.device_count())
        ]

    def stack(self) -> dict[str, str]:
        return host.versions()

    def preflight(self) -> list[Finding]:
        return host.findings()

    def held(self) -> str:
        return driver.current_card_id()

    def traits(self) -> Traits:
        card = torch.cuda.get_device_properties(self.device)
        # Whatever the board's compute mode, a MIG instance is shared, and so is a card whose one holder is MPS.
        exclusive = self.held().startswith("GPU-") and host.exclusive(self.held()) and not driver.under_mps()
        sharing = {"exclusive"} if exclusive else {"shared", "ipc"}
        dtypes = self.dtypes if card.major >= 8 else self.dtypes - {"bfloat16"}
        capabilities = frozenset({"visibility", "collectives", "e4m3-448"} | sharing)
        return Traits(card.name, card.total_memory, dtypes, capabilities)

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        for fact in capability, toolkit:
            torch.compiler.assume_constant_result(fact)
        return super().compile(fn)

    def telemetry(self, card: Card) -> Reading:
        return host.telemetry(card.id)


class CudaFlashBackend(CudaBackend):
    attention_kernels = (FLASH,)


class CudaEfficientBackend(CudaBackend):
    attention_kernels = (EFFICIENT,)


class CudaCudnnBackend(CudaBackend):
    attention_kernels = (CUDNN,)

    @classmethod
    def environment(cls) -> dict[str, str]:
        # The first releases to have the kernel keep it behind this switch.
        return {"TORCH_CUDNN_SDPA_ENABLED": "1"} if torch.__version__ < "2.6" else {}

    def attend_plainly(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        if k.shape[2] != 1:
            return super().attend_plainly(q, k, v, scale, causal, window, mask)
        # The kernel takes no lone key, which most batches have. The same key twice gives the same average.
        queries = q.shape[2]
        visible = visible_keys(queries, 1, causal and queries > 1, window, mask, q.device)
        return super().attend_plainly(q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1), scale, False, None, visible)
