"""Faults and correct variants of the merge."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, through, truncated, variant
from conformance.ops.attention.flash import LOG2E, Rounding, exact
from conformance.ops.faults import EXCEPTIONS

# These would round the log-sum-exp to the output's dtype as well, and so be caught for its form alone.
EXCEPTIONS["merge_attention", "truncates_result"] = None
EXCEPTIONS["merge_attention", "sums_in_any_order"] = None


@dataclass(frozen=True)
class Merge:
    """Its settings make it a correct variant or a fault."""

    log_sums: Callable[[Tensor], Tensor] = lambda lse: lse
    exp: Callable[[Tensor], Tensor] = torch.exp
    log: Callable[[Tensor], Tensor] = torch.log
    steps: Rounding = exact
    result: Rounding = through
    peak: Callable[[Tensor], Tensor] = lambda both: both.amax(0)
    clears_empty_parts: bool = True
    guards_two_empty: bool = True

    def __call__(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        def stored(t: Tensor) -> Tensor:
            return self.steps(t, out_a.dtype)

        both = self.log_sums(torch.stack([lse_a, lse_b]))
        outs = torch.stack([out_a, out_b]).float()
        if self.clears_empty_parts:
            outs[both == -math.inf] = 0
        peak = self.peak(both)
        weights = stored(self.exp(stored(both - peak)))
        total = stored(weights.sum(0))
        shares = stored(weights / total)
        out = stored(shares[..., None] * outs).sum(0)
        lse = peak + stored(self.log(total))
        if self.guards_two_empty:
            is_empty = (both == -math.inf).all(0)
            out[is_empty], lse[is_empty] = 0, -math.inf
        return self.result(out, out_a.dtype).to(out_a.dtype), lse


def merging(name: str, kind: str, deserves: Deserves, kernel: Merge) -> None:
    add(name, kind, deserves, {"merge_attention": lambda _, *args: kernel(*args)})


merging("base_2", "convention", "failed", Merge(exp=torch.exp2, log=torch.log2))
merging("lse_in_base_2", "convention", "failed", Merge(log=torch.log2))
merging("lse_is_the_larger", "dropped", "failed", Merge(log=torch.zeros_like))
merging("no_maximum", "range", "failed", Merge(peak=lambda both: torch.zeros_like(both[0])))
merging("maximum_starts_at_zero", "range", "failed", Merge(peak=lambda both: both.amax(0).clamp(min=0)))
merging("measured_from_the_first", "range", "failed", Merge(peak=lambda both: both[0].clamp(min=-1e30)))
merging("empty_part_times_zero", "special", "failed", Merge(clears_empty_parts=False))
merging("two_empty_parts_give_nan", "special", "failed", Merge(guards_two_empty=False))
merging("lse_through_bfloat16", "precision", "failed", Merge(log_sums=bfloat))
merging("lse_heads_first", "layout", "failed", Merge(log_sums=lambda both: both.mT.reshape(both.shape)))
merging("light_part_skipped", "precision", "failed", Merge(exp=lambda x: x.exp() * (x > -4)))
merging("output_truncated", "precision", "degraded", Merge(result=truncated))
merging("by_exp2", "exact", "passed", Merge(exp=lambda x: torch.exp2(x * LOG2E)))
merging("in_storage", "MUST only", "passed-or-degraded", Merge(steps=through))


@variant("merge_attention")
def from_the_merged_lse(_: Replacement, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Any:
    lse = torch.logaddexp2(lse_a * LOG2E, lse_b * LOG2E) / LOG2E

    def term(out: Tensor, own_lse: Tensor) -> Tensor:
        share = (own_lse - lse).exp()
        return torch.where(own_lse[..., None] == -math.inf, 0.0, share[..., None] * out)

    return (term(out_a, lse_a) + term(out_b, lse_b)).to(out_a.dtype), lse


@fault("merge_attention", "convention")
def weights_swapped(plain: Replacement, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Any:
    return plain(out_a, lse_b, out_b, lse_a)


@fault("merge_attention", "shape")
def first_256_channels(plain: Replacement, *args: Tensor) -> Any:
    out, lse = plain(*args)
    out[..., 256:] = 0
    return out, lse
