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

Rounding = Callable[[Tensor, torch.dtype], Tensor]


def exact(t: Tensor, _: torch.dtype) -> Tensor:
    return t


@dataclass(frozen=True)
class Flash:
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
        def capped(scores: Tensor) -> Tensor:
            return self.scores(softcap * self.tanh(scores / softcap), dtype) if softcap else scores

        dtype, keys = q.dtype, k.shape[2]
        visible = visible_keys(q.shape[2], keys, causal, window, mask, q.device)
        grouped = self.inputs(q.float(), dtype).unflatten(1, (k.shape[1], -1)).flatten(2, 3)
        maximum, total = torch.full((*q.shape[:3], 1), self.first_maximum), torch.zeros(*q.shape[:3], 1)
        if sinks is not None:
            maximum, total = sinks[:, None, None].expand_as(total), total + 1
        out = torch.zeros(*q.shape[:3], v.shape[3])
        for number, start in enumerate(range(0, keys, self.tile)[:: -1 if self.backwards else 1]):
            k_tile, v_tile = (self.inputs(t[:, :, start : start + self.tile].float(), dtype) for t in (k, v))
            raw = self.raw_scores(grouped @ k_tile.mT, dtype).view(*q.shape[:3], k_tile.shape[2])
            scores = self.scores(raw * scale, dtype)
            bias = 0.0 if visible is None else torch.where(visible[..., start : start + self.tile], 0.0, self.hidden)
            scores = capped(scores + bias) if self.caps_hidden else capped(scores) + bias
            latest = (
                torch.maximum(maximum, scores.amax(-1, keepdim=True)) if self.updates_maximum or not number else maximum
            )
            shift = latest.nan_to_num(math.nan, neginf=0.0) if self.guards_hidden_tiles else latest
            weights, rescale = self.exp(scores - shift, dtype), (maximum - shift).exp()
            stored = self.weights(weights, dtype)
            added = (stored if self.sums_rounded_weights else weights).sum(-1, keepdim=True)
            if self.pads_tiles:
                added = added + (self.tile - k_tile.shape[2]) * (-shift).exp()
            total = self.running_sum(total * (rescale if self.rescales_sum else 1) + added, dtype)
            products = stored.view(*grouped.shape[:3], k_tile.shape[2]) @ v_tile
            out, maximum = self.running_output(out * rescale + products.view(out.shape), dtype), latest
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
            log_sums += [sinks[:, None].expand(q.shape[:3])] * (len(outs) if self.sink_in_each else 1)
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
