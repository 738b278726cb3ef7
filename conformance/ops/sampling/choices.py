"""The references of `argmax` and `top_k`. Each gives one right answer, and a check that accepts every other.

They compare without rounding, so only exact ties give a choice. In the inputs, each row has a winner at the end of a
tile, one step above the rest.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from conformance.ops.declaration import Call
from conformance.oracle.rules import Observations


def check_rows(observed: Observations, rule: str, wrong: Tensor, got: Tensor, what: str) -> None:
    if wrong.any():
        row = int(wrong.nonzero()[0])
        shown = got[row].flatten()[:8].tolist()
        observed.check(rule, False, f"{int(wrong.sum())} of {len(wrong)} rows {what}. Row {row} starts with {shown}")


def argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.float().numpy().argmax(1))


def check_argmax(call: Call, got: Mapping[str, Tensor], observed: Observations) -> tuple[Tensor]:
    logits, picks = call["logits"], got["out"]
    best = logits.amax(1)
    is_outside = (picks < 0) | (picks >= logits.shape[1])
    check_rows(observed, "edges.nan-row", is_outside & best.isnan(), picks, "of NaN got an index that is no token")
    check_rows(observed, "choice.allowed", is_outside, picks, "got an index that is no token")
    picked = logits.gather(1, picks[:, None])[:, 0]
    check_rows(observed, "choice.allowed", picked < best, picks, "got a token that is not among the largest")
    return (picks,)


def within_lengths(scores: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return torch.ones(scores.shape, dtype=torch.bool)
    return torch.arange(scores.shape[1]) < lengths[:, None]


def top_k(scores: Tensor, k: int, *, lengths: Tensor | None = None) -> Tensor:
    chosen = np.full((len(scores), k), -1, np.int32)
    width = scores.shape[1]
    ends = np.full(len(scores), width) if lengths is None else lengths.numpy().clip(max=width)
    for length in np.unique(ends[ends > 0]):
        rows, count = ends == length, min(k, length)
        chosen[rows, :count] = np.argpartition(scores.numpy()[rows, :length], -count)[:, -count:]
    return torch.from_numpy(chosen)


def check_top_k(call: Call, got: Mapping[str, Tensor], observed: Observations) -> tuple[Tensor]:
    scores, picks = call["scores"], got["out"]
    width = scores.shape[1]
    is_live = within_lengths(scores, call.kwargs.get("lengths"))
    lengths = is_live.sum(1)
    is_nan = scores.isnan()
    is_padding = (is_nan & is_live).any(1)
    is_outside = ((picks < -1) | (picks >= width)).any(1)
    check_rows(observed, "edges.nan-row", is_outside & is_padding, picks, "of NaN got an index that is no position")
    is_outside |= (picks >= lengths[:, None]).any(1) & ~is_padding
    check_rows(observed, "choice.allowed", is_outside, picks, "got a position outside their length")

    # -1 lands in a spare first column.
    is_chosen = torch.zeros(len(scores), width + 1, dtype=torch.bool).scatter_(1, picks.long() + 1, True)[:, 1:]
    count = (picks >= 0).sum(1)
    least_chosen = torch.where(is_chosen, scores, math.inf).amin(1)
    best_left = torch.where(is_live & ~is_chosen, scores, -math.inf).amax(1)
    mistakes = {
        "got a position twice": is_chosen.sum(1) < count,
        "got too few positions": count < lengths.clamp(max=call["k"]),
        "got a position whose score is below one that was left out": least_chosen < best_left,
    }
    has_nan = is_nan.any(1)
    for what, wrong in mistakes.items():
        check_rows(observed, "choice.allowed", wrong & ~has_nan, picks, what)
        check_rows(observed, "edges.nan-slots", wrong & has_nan & ~is_padding, picks, what)
    return (picks,)
