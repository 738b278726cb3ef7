"""Collectives through `torch.distributed`, one process per card."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from backends.machine import LOOPBACK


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

    def subgroup(self, ranks: list[int]) -> Any:
        """What the methods below take as `group`. Every rank asks for every subgroup, in the same order."""
        return dist.new_group(ranks)

    def all_reduce(self, t: Tensor, *, group: Any = None) -> Tensor:
        """Sum over the ranks, in place."""
        with in_one_piece(t) as sent:
            dist.all_reduce(sent, group=group)
        return t

    def all_gather(self, t: Tensor, *, group: Any = None) -> Tensor:
        """Every rank's tensor, joined along the first axis in rank order."""
        out = t.new_empty(len(t) * dist.get_world_size(group), *t.shape[1:])
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(out, t.contiguous(), group)
        return out

    def reduce_scatter(self, t: Tensor, *, group: Any = None) -> Tensor:
        """This rank's equal part, along the first axis, of the sum over the ranks."""
        out = t.new_empty(len(t) // dist.get_world_size(group), *t.shape[1:])
        getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(out, t.contiguous(), group=group)
        return out

    def broadcast(self, t: Tensor, source: int, *, group: Any = None) -> Tensor:
        """Rank `source`'s tensor, in place. In a subgroup too, `source` counts among all ranks."""
        with in_one_piece(t) as sent:
            dist.broadcast(sent, source, group)
        return t

    def all_to_all(self, t: Tensor, sent: list[int], received: list[int], *, group: Any = None) -> Tensor:
        """Rank r is sent the next `sent[r]` rows. Gives the `received[r]` rows from each rank r, in rank order."""
        out = t.new_empty(sum(received), *t.shape[1:])
        dist.all_to_all_single(out, t.contiguous(), received, sent, group)
        return out


@contextmanager
def in_one_piece(t: Tensor) -> Iterator[Tensor]:
    """For a collective in place. Libraries refuse a tensor with gaps or, like gloo, take it for one without."""
    whole = t.contiguous()
    yield whole
    if whole is not t:
        t.copy_(whole)
