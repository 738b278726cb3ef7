"""Collectives through `torch.distributed`, one process per card."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor


class TorchCollectives:
    """The multi-card half of `Backend`."""

    #: The `torch.distributed` backend; None where the device has none.
    collective_library: str | None = None

    def join(self, rank: int, world: int, store: str, seconds: float) -> None:
        """Join a group that meets at the file `store`; a collective gives up on a peer after `seconds`."""
        dist.init_process_group(
            self.collective_library, f"file://{store}", timedelta(seconds=seconds), world_size=world, rank=rank
        )

    def all_reduce(self, t: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        dist.all_reduce(t)
        return t

    def all_gather(self, t: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first axis in rank order."""
        parts = [torch.empty_like(t) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, t)
        return torch.cat(parts)

    def reduce_scatter(self, t: Tensor) -> Tensor:
        """This rank's equal part, along the first axis, of the sum over the ranks."""
        parts = list(t.chunk(dist.get_world_size()))
        out = torch.empty_like(parts[0])
        dist.reduce_scatter(out, parts)
        return out

    def broadcast(self, t: Tensor, source: int) -> Tensor:
        """Rank `source`'s tensor, in place."""
        dist.broadcast(t, source)
        return t
