"""The reference for `route`: an interval for each score, and the choices and weights that those intervals allow.

For a score s of the logit z, the relative width of the interval on each side is

    softmax   e + the mean of e over the softmax + 4c + E ε,   e = c (max z - z) + (6 + 4|z| + 4|max z|) ε
    others    4c + (8 + 4 max(-z, 0)) ε

SHOULD has ε for c. MUST adds t, and 2ε for a sigmoid or softplus that cancels. A bias adds `c (|bias| + 2 |s + bias|)`.

A choice is right if some scores within the intervals give it: no other expert of a winning group may be surely better
than a chosen one. A group can win without a chosen expert, so each group is tried as the weakest winner. Weights are
judged at the ids that the kernel gave, with 2c for the scale. Renormalizing takes the ends of the quotient, with 3c and
up to 10^-20 added to the sum. Logits lie mostly below zero, where a sigmoid tells the best ones apart.

docs/bounds.md defines u, c, t and ε.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.ops.declaration import Call
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, underflow
from conformance.oracle.rules import Observations

#: What a kernel may add to a sum before it divides by it.
GUARD = 1e-20


@dataclass(frozen=True)
class Router:
    """One call of `route`."""

    logits: Tensor
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = False
    bias: Tensor | None = None
    groups: int | None = None
    top_groups: int | None = None
    scale: float = 1.0

    @property
    def is_padding(self) -> Tensor:
        return self.logits.isnan().any(-1)

    def in_chunks(self) -> Iterator[tuple[slice, "Router"]]:
        for rows in chunks(*self.logits.shape):
            yield rows, replace(self, logits=self.logits[rows])

    def rounding(self, is_must: bool) -> tuple[float, float]:
        """An intermediate's relative error, and its absolute error near zero."""
        if is_must:
            return coarse_roundoff(self.logits.dtype), underflow(self.logits.dtype)
        return U32, FLUSH

    def scores(self) -> Tensor:
        z = self.logits.double()
        if self.scoring == "softmax":
            return z.softmax(-1)
        return z.sigmoid() if self.scoring == "sigmoid" else F.softplus(z, threshold=40).sqrt()

    def score_range(self, scores: Tensor, is_must: bool) -> tuple[Tensor, Tensor]:
        z = self.logits.double()
        c, tiny = self.rounding(is_must)
        if self.scoring == "softmax":
            top = z.amax(-1, keepdim=True)
            # As logarithms: the error of each term, and then that of their sum.
            term = (c * (top - z) + 4 * U32 * (z.abs() + top.abs()) + 6 * U32).clamp_(max=30)
            total = (scores * term.exp()).sum(-1, keepdim=True).log_() + z.shape[1] * U32
            factor, absolute = term.add_(total + 4 * c).exp_(), 2 * tiny
            low = (scores / factor - absolute).clamp_(min=0)
            high = (scores * factor + absolute).clamp_(max=1 + 4 * c)
            return low, high
        # The error of exp reaches a score in full only where the logit is negative.
        relative = 4 * c + (8 + 4 * z.neg().clamp(0, 1000)) * U32
        # 1 + tanh(z / 2) cancels for a negative logit, and so does log(1 + exp(z)).
        absolute = tiny + (2 * U32 if is_must else 0)
        if self.scoring == "sigmoid":
            low = (scores - absolute).clamp_(min=0)
            high = scores + absolute
        else:
            low = (scores**2 - absolute).clamp_(min=0).sqrt_()
            high = (scores**2 + absolute).sqrt_()
        return low * (1 - relative), high * (1 + relative)

    def grouped(self, t: Tensor) -> Tensor:
        return t.unflatten(1, (self.groups or 1, -1))

    def group_scores(self, ranks: Tensor) -> Tensor:
        if self.bias is None or not self.groups:
            return self.grouped(ranks).amax(-1)
        return self.grouped(ranks).topk(2).values.sum(-1)

    def best(self) -> Tensor:
        """The ids that exact arithmetic chooses."""
        ranks = self.scores()
        if self.bias is not None:
            ranks = ranks + self.bias
        losers = self.group_scores(ranks).argsort(descending=True)[:, self.top_groups or 1 :]
        self.grouped(ranks)[torch.arange(len(ranks))[:, None], losers] = -math.inf
        return ranks.topk(self.top_k).indices

    def explains(self, ids: Tensor, is_must: bool) -> Tensor:
        """For each row, whether scores within their intervals could give this choice."""
        scores = self.scores()
        low, high = self.score_range(scores, is_must)
        if self.bias is not None:
            # The bias is rounded, and so are its sum with the score and a group's sum.
            c, _ = self.rounding(is_must)
            slack = c * (self.bias.abs() + 2 * (scores + self.bias).abs())
            low, high = low + self.bias - slack, high + self.bias + slack
        is_chosen = torch.zeros_like(low, dtype=torch.bool).scatter_(1, ids, True)
        beats_choice = (low > high.gather(1, ids).amin(-1, keepdim=True)) & ~is_chosen
        # A group can win and hold no chosen expert, so try each group as the weakest winner: [T,weakest,group].
        group_low, group_high = self.group_scores(low)[:, None], self.group_scores(high)[:, None]
        threshold = group_high.mT
        needed = self.grouped(is_chosen).any(-1)[:, None] | (group_low > threshold)
        allowed = ~self.grouped(beats_choice).any(-1)[:, None] & (group_high >= threshold)
        winners = self.top_groups or 1
        fits = (allowed | ~needed).all(-1) & (needed.sum(-1) <= winners) & (allowed.sum(-1) >= winners)
        return fits.any(-1)

    def weights_part(self, rows: slice, ids: Tensor) -> Part:
        scores = self.scores()
        want = scores.gather(1, ids)
        if self.renormalize:
            want = want / want.sum(-1, keepdim=True).clamp(min=torch.finfo(want.dtype).tiny)

        def bound(is_must: bool) -> Tensor:
            c, tiny = self.rounding(is_must)
            low, high = (end.gather(1, ids) for end in self.score_range(scores, is_must))
            relative = 2 * c  # The scale, and the product with it.
            if self.renormalize:
                relative += 3 * c + self.top_k * U32
                others = 1 - torch.eye(self.top_k, dtype=torch.float64)
                low, high = low / (low + high @ others + GUARD), high / (high + low @ others)
            error = torch.maximum(high * (1 + relative) - want, want - low * (1 - relative))
            return (error + tiny) * abs(self.scale) + tiny

        should, padding = bound(False), self.is_padding[:, None].expand_as(want)
        return Part((rows,), want * self.scale, should, lambda: bound(True) - should, unjudged=padding)

    def weights(self, ids: Tensor | None = None) -> Expected:
        """For these ids, or else for the best."""
        shape = len(self.logits), self.top_k

        def parts() -> Iterator[Part]:
            for rows, chunk in self.in_chunks():
                yield chunk.weights_part(rows, chunk.best() if ids is None else ids[rows])

        return Expected(shape, torch.float32, shape, parts())


def route(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Expected, Tensor]:
    router = Router(logits, top_k, scoring, renormalize, bias, groups, top_groups, scale)
    return router.weights(), router.best().int()


def for_choice(call: Call, got: Mapping[str, Tensor], observed: Observations) -> tuple[Expected, Tensor]:
    router, ids = Router(call["logits"], **call.kwargs), got["ids"].long()
    is_padding = router.is_padding

    def check(rule: str, is_right: Tensor, problem: str) -> None:
        if not is_right.all():
            wrong = (~is_right).nonzero()[:, 0]
            row = int(wrong[0])
            example = f"Row {row} has {sorted(ids[row].tolist())}; the best are {sorted(router.best()[row].tolist())}"
            observed.check(rule, False, f"{len(wrong)} of {len(ids)} rows have {problem}. {example}")

    lowest_id = torch.where(is_padding, -1, 0)[:, None]
    in_range = (ids >= lowest_id) & (ids < router.logits.shape[1])
    check("choice.allowed", in_range.all(-1), "an id out of range")
    is_distinct = ids.sort().values.diff().all(-1)
    check("choice.allowed", is_padding | is_distinct, "an expert twice")
    places = ids.clamp(min=0)

    def explained(is_must: bool) -> Tensor:
        found = is_padding.clone()
        for rows, chunk in router.in_chunks():
            found[rows] |= chunk.explains(places[rows], is_must)
        return found

    if not (in_float32 := explained(False)).all():
        check("choice.allowed", explained(True), "a choice that rounding does not explain")
        check("precision.float32", in_float32, "a choice that float32 scores do not explain")
    return router.weights(places), got["ids"]
