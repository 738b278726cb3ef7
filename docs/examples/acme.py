"""A backend for an imaginary card. The host stands in for it, so that this example runs anywhere."""

import torch
from torch import Tensor

from backends import Backend, Card, require


class AcmeBackend(Backend):
    device_type = "cpu"  # A real one names its torch device, such as "acme",
    plugins = ()  # and the package that registers it, such as ("torch_acme",).
    simulated = True
    dtypes = Backend.dtypes - {"float16"}

    def cards(self) -> list[Card]:
        return [Card(index=0, id="acme-0", name="Acme One")]

    def acquire(self, index: int) -> None:
        if index != 0:
            raise RuntimeError(f"there is no Acme card {index}")
        self.device = torch.device(self.device_type)

    def stack(self) -> dict[str, str]:
        return {"driver": "1.0"}

    def swiglu(self, x: Tensor) -> Tensor:
        require("acme_swiglu", x, multiple_of=16, unit_stride=True)
        self.ran("acme_swiglu", fused=True)
        gate, up = x.float().chunk(2, -1)
        return (gate * torch.sigmoid(gate) * up).to(x.dtype)
