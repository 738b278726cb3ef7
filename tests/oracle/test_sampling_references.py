"""The references of `argmax`, `top_k` and `sample` against the specification, by trying every answer."""

import itertools
import math

import numpy as np
import pytest
import torch

from conformance.ops.declaration import Call
from conformance.ops.sampling.reference import nucleus
from conformance.oracle.rules import Observations, Violation

ROW = [1.0, -math.inf, 3.0, 1.0, 3.0, -math.inf]


def is_accepted(call, picks):
    observed = Observations()
    try:
        call.answers({"out": picks}, observed)
    except Violation:
        return False
    return not observed.shortfalls


@pytest.mark.parametrize(("row", "right"), [(ROW, [2, 4]), ([-math.inf] * 2, [0, 1]), ([math.nan] * 3, [0, 1, 2])])
def test_argmax_accepts_any_of_the_largest_and_nothing_else(row, right):
    call = Call("argmax", {"logits": torch.tensor([row])})
    assert [pick for pick in range(-1, 7) if is_accepted(call, torch.tensor([pick]))] == right
    assert call.answers()["out"] in right


@pytest.mark.parametrize("length", [0, 2, 3, 4, 6])
def test_top_k_accepts_the_largest_in_any_order_and_nothing_else(length):
    call = Call("top_k", {"scores": torch.tensor([ROW]), "k": 3}, {"lengths": torch.tensor([length])})
    largest = sorted(ROW[:length])[-3:]
    for picks in itertools.product(range(-2, 7), repeat=3):
        chosen = [pick for pick in picks if pick != -1]
        is_valid = len(set(chosen)) == len(chosen) and all(0 <= pick < length for pick in chosen)
        is_right = is_valid and sorted(ROW[pick] for pick in chosen) == largest
        assert is_accepted(call, torch.tensor([picks], dtype=torch.int32)) == is_right, picks
    assert is_accepted(call, call.answers()["out"])


def test_the_reference_of_top_k_gives_each_row_its_own_length():
    call = Call("top_k", {"scores": torch.tensor([ROW] * 4), "k": 2}, {"lengths": torch.tensor([6, 1, 0, 6])})
    assert call.answers()["out"].sort().values.tolist() == [[2, 4], [-1, 0], [-1, -1], [2, 4]]


def test_a_row_of_nan_may_get_any_position_or_padding():
    call = Call("top_k", {"scores": torch.full((1, 3), math.nan), "k": 2})
    accepted = [pick for pick in range(-2, 5) if is_accepted(call, torch.full((1, 2), pick, dtype=torch.int32))]
    assert accepted == [-1, 0, 1, 2]


def distributions(logits, k, p):
    """One for each order of the ties, with exactly k tokens and with all that tie with the k-th."""
    for order in itertools.permutations(range(len(logits))):
        ranked = [logits[token] for token in order]
        if ranked != sorted(ranked, reverse=True):
            continue
        count = min(k or len(logits), len(logits))
        for kept in (order[:count], [token for token in order if logits[token] >= ranked[count - 1]]):
            weights = [math.exp(logits[token]) for token in kept]
            probs = np.zeros(len(logits))
            for rank, token in enumerate(kept):
                if rank == 0 or p == 1 or sum(weights[:rank]) / sum(weights) < p:
                    probs[token] = weights[rank]
            yield probs / probs.sum()


@pytest.mark.parametrize("logits", [[0.5, 2.0, -math.inf, 1.0, -1.0, 0.0], [1.0, 2.0, 1.0, -math.inf, 2.0, 1.0]])
@pytest.mark.parametrize("k", [0, 1, 3, 6, 9])
@pytest.mark.parametrize("p", [0.0, 0.3, 0.6, 0.85, 1.0])
def test_the_nucleus_admits_every_right_distribution_and_without_ties_only_one(logits, k, p):
    row = nucleus(torch.tensor(logits), k, p)
    order, edges = np.argsort(row.tokens), np.arange(1, len(row.tokens))
    low, high = row.chance_below(order, edges)
    right = list(distributions(logits, k, p))
    assert sorted(row.tokens) == np.flatnonzero(np.sum(right, 0)).tolist()
    for probs in right:
        below = probs[row.tokens[order]].cumsum()[:-1]
        assert np.all((low <= below) & (below <= high))
    if len(set(logits)) == len(logits):
        assert np.all(high - low < 1e-4)
