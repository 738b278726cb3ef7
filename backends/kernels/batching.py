"""From sequences that lie end to end to dense batches of one length, and back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def spans(totals: Tensor) -> list[slice]:
    """Running totals as slices. Engines keep these lengths on the host, too."""
    return [slice(start, end) for start, end in pairwise(totals.tolist())]


def alike(lengths: Sequence[T]) -> dict[T, list[int]]:
    """The sequences of each length. Batching them keeps the shapes few, which a lazy device pays for one by one."""
    groups: dict[T, list[int]] = {}
    for number, length in enumerate(lengths):
        groups.setdefault(length, []).append(number)
    return groups


def runs(starts: Sequence[int], length: int, device: torch.device) -> Tensor:
    """The indices of runs of one length, end to end."""
    return (torch.tensor(starts)[:, None] + torch.arange(length)).flatten().to(device)


def heads_first(t: Tensor) -> Tensor:
    """One packed sequence `[T,H,D]` as a batch of one, `[1,H,T,D]`."""
    return t.transpose(0, 1).unsqueeze(0)


def batched(t: Tensor, rows: Tensor, sequences: int) -> Tensor:
    """Rows of a packed `[T,H,D]` as the dense `[B,H,S,D]`."""
    return t.index_select(0, rows).unflatten(0, (sequences, -1)).transpose(1, 2)


def unbatched(t: Tensor) -> Tensor:
    """The dense `[B,H,S,...]` as packed rows `[T,H,...]`."""
    return t.transpose(1, 2).flatten(0, 1)


def query_totals(q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    """The running totals for a paged kernel. A decode step comes with none, and has one query a sequence."""
    if cu_seqlens_q is None:
        return torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return cu_seqlens_q.contiguous()


def along_rows(flags: Tensor, like: Tensor) -> Tensor:
    """A flag for each row of `like`, in a shape that broadcasts to it."""
    return flags.view(len(flags), *[1] * (like.dim() - 1))
