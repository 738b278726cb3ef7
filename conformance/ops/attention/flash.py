"""Attention kernels in two styles, tiled and split, whose settings make them correct variants or faults."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backends.cpu import CpuBackend
from backends.kernels import visible_keys
from conformance.faults import Replacement, through

LOG2E = math.log2(math.e)
#: One step of a kernel: it takes float32 values and the call's dtype.
Rounding = Callable[[Tensor, torch.dtype], Tensor]


def exact(t: Tensor, _: torch.dtype) -> Tensor:
    return t


def by_exp2(t: Tensor, _: torch.dtype) -> Tensor:
    return torch.exp2(t * LOG2E)


@dataclass(frozen=True)
class Flash:
    """Attends to one tile of keys after another, with a running maximum, sum and output. The defaults are correct."""

    tile: int = 512
    backwards: bool = False
    inputs: Rounding = exact
    raw_scores: Rounding = exact
    scores: Rounding = exact
    exp: Rounding = lambda x, _: x.exp()
    weights: Rounding = through
    sums_rounded_weights: bool = False
    running_sum: Rounding = exact
    running_output: Rounding = exact
    hidden: float = -math.inf  #: Added to the score of a hidden key.
    first_maximum: float = -math.inf
    updates_maximum: bool = True
    rescales_sum: bool = True
    guards_hidden_tiles: bool = True
    smallest_sum: float = 0.0
    pads_tiles: bool = False
    tanh: Callable[[Tensor], Tensor] = torch.tanh
    caps_hidden: bool = False

    def capped_and_masked(
        self, scores: Tensor, dtype: torch.dtype, softcap: float | None, seen: Tensor | None
    ) -> Tensor:
        bias = 0.0 if seen is None else torch.where(seen, 0.0, self.hidden)
        if not softcap:
            return scores + bias
        if self.caps_hidden:
            scores, bias = scores + bias, 0.0
        return self.scores(softcap * self.tanh(scores / softcap), dtype) + bias

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        window: int | None,
        mask: Tensor | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        lse: bool = False,
        unequal_heads: bool = False,
    ) -> Any:
        dtype, rows, keys = q.dtype, q.shape[:3], k.shape[2]
        visible = visible_keys(q.shape[2], keys, causal, window, mask, q.device)
        grouped = self.inputs(q.float(), dtype).unflatten(1, (k.shape[1], -1)).flatten(2, 3)
        if sinks is None:
            maximum, total = torch.full((*rows, 1), self.first_maximum), torch.zeros(*rows, 1)
        else:
            maximum, total = sinks[:, None, None].expand(*rows, 1), torch.ones(*rows, 1)
        out = torch.zeros(*rows, v.shape[3])
        starts = range(0, keys, self.tile)
        for number, start in enumerate(reversed(starts) if self.backwards else starts):
            tile, width = slice(start, start + self.tile), min(self.tile, keys - start)
            k_tile, v_tile = (self.inputs(t[:, :, tile].float(), dtype) for t in (k, v))
            raw = self.raw_scores(grouped @ k_tile.mT, dtype).view(*rows, width)
            seen = None if visible is None else visible[..., tile]
            scores = self.capped_and_masked(self.scores(raw * scale, dtype), dtype, softcap, seen)

            previous = maximum
            if self.updates_maximum or number == 0:
                maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
            shift = maximum.nan_to_num(math.nan, neginf=0.0) if self.guards_hidden_tiles else maximum
            rescale = (previous - shift).exp()
            weights = self.exp(scores - shift, dtype)
            stored = self.weights(weights, dtype)

            added = (stored if self.sums_rounded_weights else weights).sum(-1, keepdim=True)
            if self.pads_tiles:  # With keys that score 0.
                added = added + (self.tile - width) * (-shift).exp()
            if self.rescales_sum:
                total = total * rescale
            total = self.running_sum(total + added, dtype)
            products = stored.view(*grouped.shape[:3], width) @ v_tile
            out = self.running_output(out * rescale + products.view(out.shape), dtype)
        out = torch.where(total == 0, 0.0, out / (total + self.smallest_sum)).to(dtype)
        if not lse:
            return out
        log_sum = (maximum + total.log())[..., 0]
        if visible is not None and sinks is None:
            log_sum.masked_fill_(~visible.any(-1), -math.inf)  # A finite mask value would leave it finite.
        return out, log_sum


@dataclass(frozen=True)
class Split:
    """Attends to runs of keys apart, and merges the results by their log-sum-exps. The sink is a run with no value."""

    keys: int = 2048
    parts: Rounding = exact
    sink_in_each: bool = False
    first_off_by: float = 0.0  #: In the first run's log-sum-exp.

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        window: int | None,
        mask: Tensor | None,
        sinks: Tensor | None = None,
        lse: bool = False,
        **options: Any,
    ) -> Any:
        visible = visible_keys(q.shape[2], k.shape[2], causal, window, mask, q.device)
        outs, log_sums = [], []
        for start in range(0, k.shape[2], self.keys):
            run = slice(start, start + self.keys)
            seen = None if visible is None else visible[..., run]
            wide = q.float(), k[:, :, run], v[:, :, run]
            out, log_sum = CpuBackend().attend(*wide, scale, False, None, seen, lse=True, **options)
            outs.append(self.parts(out, q.dtype))
            log_sums.append(log_sum)
        log_sums[0] += self.first_off_by
        if sinks is not None:
            copies = len(outs) if self.sink_in_each else 1
            log_sums += [sinks[:, None].expand(q.shape[:3])] * copies
        stacked = torch.stack(log_sums)
        shares = stacked.softmax(0).masked_fill(stacked == -math.inf, 0.0)
        out = (shares[: len(outs), ..., None] * torch.stack(outs)).sum(0).to(q.dtype)
        return (out, stacked.logsumexp(0)) if lse else out


def with_core(op: str, core: Callable[..., Tensor]) -> Replacement:
    """One form of attention, built on another dense kernel."""

    def kernel(_: Replacement, *args: Any, **kwargs: Any) -> Any:
        backend = CpuBackend()
        vars(backend)["attend"] = core
        return getattr(backend, op)(*args, **kwargs)

    return kernel
