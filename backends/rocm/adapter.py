"""AMD GPUs, through a ROCm build of torch.

This has never run on a card. `kernels/__init__.py` lists the kernels and their limits.

A card's id is its PCI address from HIP, whose last digit numbers a partition, as under CPX. Choose cards with
`ROCR_VISIBLE_DEVICES`, and among those with `HIP_VISIBLE_DEVICES` or else `CUDA_VISIBLE_DEVICES`. Several processes can
share a card and its tensors. Collectives use RCCL.

gfx942 (MI300) has `float8_e4m3fnuz`. From ROCm 6.5, gfx950 and gfx12 have `float8_e4m3fn` and `float8_e5m2`. Other
cards have no fp8.

Telemetry comes from the driver's files in sysfs. There is no power brake, and a partition reports no power, so the
`power` area needs whole cards.

The modes `graph` and `compiled` are as on `cuda`, except that experts are plain ops in them.
"""

from collections.abc import Sequence

import torch

from backends.cuda.common import CudaLikeBackend
from backends.machine import release
from backends.rocm import checks, driver, host, sensors, targets, visibility
from backends.rocm.kernels import RocmKernels
from backends.rocm.kernels.attention import prefers_ck
from backends.spec import Card, Finding, Reading, Traits


def target_of(device: torch.device | int) -> str:
    """As HIP reports it, and so after any HSA_OVERRIDE_GFX_VERSION."""
    return targets.without_features(torch.cuda.get_device_properties(device).gcnArchName)


class RocmBackend(RocmKernels, CudaLikeBackend):
    """torch calls the device `cuda`. Records, leases and markers call it `rocm`."""

    device_type = "rocm"
    visibility_variable = visibility.HIP
    stated_limits = CudaLikeBackend.stated_limits | {
        "or ROCm MI300+": "this torch has no fp8 matmul for this card",
        "is only supported on AMD gpu arch": "this torch has no int4 kernel for this card",
    }

    @classmethod
    def traces(cls) -> list[str]:
        return host.traces()

    def cards(self) -> list[Card]:
        if not torch.version.hip:
            raise RuntimeError(f"torch {torch.__version__} is not built for ROCm: install a build that is")
        # Unlike a count, this raises the reason when no card is usable.
        torch.cuda.init()
        return [
            Card(index, driver.card_id(index), torch.cuda.get_device_name(index))
            for index in range(torch.cuda.device_count())
        ]

    def stack(self) -> dict[str, str]:
        return host.versions() | ({"kernels": "CK flash attention"} if prefers_ck() else {})

    def preflight(self) -> list[Finding]:
        found = host.findings()
        if torch.version.hip and torch.cuda.is_available():
            needed = [target_of(card.index) for card in self.cards()]
            found += checks.compiled_targets(torch.cuda.get_arch_list(), needed)
        return found

    def pin(self, cards: Sequence[Card]) -> dict[str, str]:
        return visibility.pin(cards)

    def acquire(self, index: int) -> None:
        self.check_index(index)
        torch.cuda.set_device(index)
        self.device = torch.device("cuda", index)
        self.learn_card()
        self.reserve(1)

    def learn_card(self) -> None:
        """Once, so that compiled code finds plain values."""
        self.target = target_of(self.device)
        self.dtypes = targets.dtypes(self.target, release(torch.version.hip or ""))

    def held(self) -> str:
        return driver.current_card_id()

    def traits(self) -> Traits:
        card = torch.cuda.get_device_properties(self.device)
        # Where the card lacks float8_e4m3fn, torch converts it in software, over its whole range.
        capabilities = frozenset({"shared", "ipc", "visibility", "collectives", "e4m3-448"})
        return Traits(card.name, card.total_memory, self.dtypes, capabilities)

    def telemetry(self, card: Card) -> Reading:
        return sensors.telemetry(card.id)
