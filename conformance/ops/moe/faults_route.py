"""Faults and correct variants of `route`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.moe import in_best_groups, scores_of
from conformance.faults import Deserves, Replacement, add, bfloat, fault, through, variant
from conformance.ops.faults import EXCEPTIONS

# The weights are float32 whatever the logits are, and those of a NaN row are not judged.
for generic in ("truncates_result", "returns_float32", "sums_in_any_order", "swallows_nan"):
    EXCEPTIONS["route", generic] = None
# No SHOULD excuses a wrong choice among finite logits.
EXCEPTIONS["route", "bfloat16_saturates_like_float16"] = "failed"


def renormalized(weights: Tensor) -> Tensor:
    return weights / (weights.sum(-1, keepdim=True) + 1e-20)


@dataclass(frozen=True)
class Steps:
    """A router whose steps can each be replaced."""

    score: Callable[[Tensor, str], Tensor] = lambda logits, scoring: scores_of(logits.float(), scoring)
    steer: Callable[[Tensor, Tensor], Tensor] = lambda scores, bias: scores + bias.to(scores.dtype)
    confine: Callable[[Tensor, int, int, int], Tensor] = in_best_groups
    choose: Callable[[Tensor, int], Tensor] = lambda ranks, k: ranks.topk(k).indices
    weigh: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda scores, ranks, ids: scores.gather(1, ids)
    normalize: Callable[[Tensor], Tensor] = renormalized

    def route(self, logits: Tensor, top_k: int, scoring: str = "softmax", **options: Any) -> tuple[Tensor, Tensor]:
        scores = self.score(logits, scoring)
        ranks = self.steer(scores, options["bias"]) if "bias" in options else scores
        if "groups" in options:
            ranks = self.confine(ranks, options["groups"], options["top_groups"], 2 if "bias" in options else 1)
        ids = self.choose(ranks, top_k)
        weights = self.weigh(scores, ranks, ids)
        if options.get("renormalize"):
            weights = self.normalize(weights)
        return (weights * options.get("scale", 1.0)).float(), ids.int()


def router(name: str, kind: str, deserves: Deserves = "failed", **steps: Any) -> None:
    add(name, kind, deserves, {"route": lambda _, logits, **options: Steps(**steps).route(logits, **options)})


def scored(**formulas: Callable[[Tensor], Tensor]) -> Callable[[Tensor, str], Tensor]:
    """With these scorings replaced."""

    def score(logits: Tensor, scoring: str) -> Tensor:
        z = logits.float()
        return formulas[scoring](z) if scoring in formulas else scores_of(z, scoring)

    return score


def padded_softmax(z: Tensor) -> Tensor:
    return F.pad(z, (0, -z.shape[1] % 32)).softmax(-1)[:, : z.shape[1]]


def among_first(count: Callable[[int], int]) -> Callable[[Tensor, int], Tensor]:
    """A choice among the first `count(experts)` experts only."""

    def choose(ranks: Tensor, k: int) -> Tensor:
        seen = max(k, count(ranks.shape[1]))
        return ranks[:, :seen].topk(k).indices

    return choose


def next_for_last(ranks: Tensor, k: int) -> Tensor:
    ids = ranks.topk(min(k + 1, ranks.shape[1])).indices
    return torch.cat([ids[:, : k - 1], ids[:, -1:]], 1)


def one_by_one(taken: float) -> Callable[[Tensor, int], Tensor]:
    """The best, k times over. A chosen expert's rank becomes `taken`."""

    def choose(ranks: Tensor, k: int) -> Tensor:
        ids = []
        for _ in range(k):
            ids.append(ranks.argmax(-1, keepdim=True))
            ranks = ranks.scatter(1, ids[-1], taken)
        return torch.cat(ids[::-1], 1)

    return choose


def interleaved_groups(ranks: Tensor, groups: int, top_groups: int, counted: int) -> Tensor:
    order = torch.arange(ranks.shape[1]).view(-1, groups).T.flatten()
    return in_best_groups(ranks[:, order], groups, top_groups, counted)[:, order.argsort()]


def no_id_for_nan(ranks: Tensor, k: int) -> Tensor:
    return ranks.topk(k).indices.masked_fill(ranks.isnan().any(-1, keepdim=True), ranks.shape[1])


def clamped_gather(scores: Tensor, ranks: Tensor, ids: Tensor) -> Tensor:
    return scores.gather(1, ids.clamp(0, scores.shape[1] - 1))


router("softmax_without_maximum", "range", score=scored(softmax=lambda z: z.exp() / z.exp().sum(-1, keepdim=True)))
router("softmax_counts_padding", "shape", score=scored(softmax=padded_softmax))
router("sigmoid_overflows", "range", score=scored(sigmoid=lambda z: z.exp() / (1 + z.exp())))
router("softplus_overflows", "range", score=scored(sqrt_softplus=lambda z: z.exp().log1p().sqrt()))
router("root_dropped", "dropped", score=scored(sqrt_softplus=F.softplus))
router("sigmoid_is_softmax", "convention", score=scored(sigmoid=lambda z: z.softmax(-1)))
router("scores_in_storage", "precision", "degraded", score=lambda z, how: through(scores_of(z.float(), how), z.dtype))
router("bias_ignored", "dropped", steer=lambda scores, bias: scores)
router("bias_subtracted", "convention", steer=lambda scores, bias: scores - bias)
router("bias_wraps_at_256", "shape", steer=lambda scores, bias: scores + bias[torch.arange(len(bias)) % 256])
router("bias_in_bfloat16", "precision", "degraded", steer=lambda scores, bias: scores + bfloat(bias))
router("bias_read_as_bfloat16", "dtype", steer=lambda s, bias: s + bias.contiguous().view(torch.bfloat16)[: len(bias)])
router("bias_in_weights", "convention", weigh=lambda scores, ranks, ids: ranks.gather(1, ids))
router("weights_in_other_order", "convention", weigh=lambda scores, ranks, ids: scores.gather(1, ids.sort().values))
router("groups_ignored", "dropped", confine=lambda ranks, *_: ranks)
router("groups_interleaved", "convention", confine=interleaved_groups)
router("groups_by_best_despite_bias", "convention", confine=lambda r, n, top, _: in_best_groups(r, n, top, 1))
router("groups_by_two_without_bias", "convention", confine=lambda r, n, top, _: in_best_groups(r, n, top, 2))
router("one_group_too_many", "shape", confine=lambda r, n, top, best: in_best_groups(r, n, min(n, top + 1), best))
router("at_most_4_groups_win", "shape", confine=lambda r, n, top, best: in_best_groups(r, n, min(4, top), best))
router("groups_masked_by_zero", "special", confine=lambda *args: in_best_groups(*args).nan_to_num(math.nan, neginf=0))
router("next_best_for_last", "shape", choose=next_for_last)
router("last_expert_lost", "shape", choose=among_first(lambda count: count - 1))
router("ragged_experts_lost", "shape", choose=among_first(lambda count: count // 32 * 32 or count))
router("first_512_experts", "shape", choose=among_first(lambda count: 512))
router("chosen_masked_by_zero", "special", choose=one_by_one(0.0))
router("nan_row_gets_no_expert", "special", choose=no_id_for_nan, weigh=clamped_gather)
router("renormalize_ignored", "dropped", normalize=lambda weights: weights)
router("renormalized_over_8", "shape", normalize=lambda w: w / (w[:, :8].sum(-1, keepdim=True) + 1e-20))
router("guard_of_a_millionth", "special", normalize=lambda w: w / (w.sum(-1, keepdim=True) + 1e-6))
router("divides_zero_by_zero", "special", normalize=lambda w: w / w.sum(-1, keepdim=True))
router("one_by_one", "exact", "passed", choose=one_by_one(-math.inf))
router("in_float64", "exact", "passed", score=lambda logits, scoring: scores_of(logits.double(), scoring))
router("sigmoid_by_tanh", "MUST only", "passed-or-degraded", score=scored(sigmoid=lambda z: (z / 2).tanh() / 2 + 0.5))
router(
    "wholly_in_storage",
    "MUST only",
    "passed-or-degraded",
    score=scores_of,
    normalize=lambda weights: renormalized(weights.float()).to(weights.dtype),
)


@fault("route", "dropped")
def scale_lost_when_renormalizing(plain: Replacement, logits: Tensor, scale: float = 1.0, **options: Any) -> Any:
    return plain(logits, scale=1.0 if options.get("renormalize") else scale, **options)


@fault("route", "dropped")
def scale_only_when_renormalizing(plain: Replacement, logits: Tensor, scale: float = 1.0, **options: Any) -> Any:
    return plain(logits, scale=scale if options.get("renormalize") else 1.0, **options)


@fault("route", "special")
def lone_weight_not_renormalized(plain: Replacement, logits: Tensor, renormalize: bool = False, **options: Any) -> Any:
    return plain(logits, renormalize=renormalize and options["top_k"] > 1, **options)


@fault("route", "int32")
def ids_of_8_bits(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    weights, ids = plain(logits, **options)
    return weights, ids % 256


@fault("route", "dtype")
def weights_in_storage(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    weights, ids = plain(logits, **options)
    return weights.to(logits.dtype), ids


@variant("route")
def softmax_of_the_chosen(plain: Replacement, logits: Tensor, **options: Any) -> Any:
    """As gpt-oss does it, and with vLLM's id of -1 for padding."""
    weights, ids = plain(logits, **options)
    if options.keys() == {"top_k", "renormalize"}:
        best, ids = logits.float().topk(options["top_k"])
        weights = best.softmax(-1)
    is_padding = logits.isnan().any(-1, keepdim=True)
    return weights.masked_fill(is_padding, 0), ids.masked_fill(is_padding, -1).int()
