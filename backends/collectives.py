"""Collectives through `torch.distributed`, one process per card."""

import math
import os
import sys
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class TorchCollectives:
    """The multi-card half of `Backend`."""

    #: The `torch.distributed` backend; None where the device has none.
    collective_library: str | None = None

    def join(self, rank: int, world: int, store: str, seconds: float) -> None:
        """Join a group that meets at the file `store`; a collective gives up on a peer after `seconds`."""
        # A group never leaves the host, and gloo would otherwise listen on the address of its name.
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)
        # Ascend's library keeps its own clock, which runs for half an hour by default.
        os.environ["HCCL_EXEC_TIMEOUT"] = str(math.ceil(seconds))
        dist.init_process_group(
            self.collective_library, f"file://{store}", timedelta(seconds=seconds), world_size=world, rank=rank
        )

    def all_reduce(self, t: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        dist.all_reduce(t)
        return t

    def all_gather(self, t: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first axis in rank order."""
        out = t.new_empty(len(t) * dist.get_world_size(), *t.shape[1:])
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(out, t)
        return out

    def reduce_scatter(self, t: Tensor) -> Tensor:
        """This rank's equal part, along the first axis, of the sum over the ranks."""
        out = t.new_empty(len(t) // dist.get_world_size(), *t.shape[1:])
        getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(out, t)
        return out

    def broadcast(self, t: Tensor, source: int) -> Tensor:
        """Rank `source`'s tensor, in place."""
        dist.broadcast(t, source)
        return t
