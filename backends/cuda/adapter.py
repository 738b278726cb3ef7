"""NVIDIA GPUs, through a CUDA build of torch."""

import torch

from backends.base import Backend
from backends.cuda import driver, host
from backends.cuda.kernels import CUDNN, EFFICIENT, FLASH, CudaKernels
from backends.spec import Card, Finding, Reading, Traits


class CudaBackend(CudaKernels, Backend):
    """Whichever attention kernel torch picks."""

    device_type = "cuda"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    collective_library = "nccl"
    forkable = True  # Importing torch leaves the driver alone.

    @classmethod
    def traces(cls) -> list[str]:
        return host.traces()

    def load(self) -> None:
        # By default torch lets cuBLAS keep partial sums in 16 bits: fast accumulation, by another name.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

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
        return Traits(
            card.name, card.total_memory, dtypes, frozenset({"visibility", "collectives", "e4m3-448"} | sharing)
        )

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
