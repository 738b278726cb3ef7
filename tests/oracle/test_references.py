"""What the cases rely on: bounds that accept torch and notice one key, and inputs and grids that never vary."""

import hashlib
import math
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.cpu import CpuBackend
from conformance.ops import activation, attention, matmul, norm, rope
from conformance.oracle.compare import check_close
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, FLOATS, edges, pairwise
from conformance.oracle.rules import Observations, Violation
from conformance.oracle.tensors import bits


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(FLOATS),
    st.integers(1, 70),
    st.integers(1, 700),
    st.sampled_from(["normal", "owned", "peaked", "rising"]),
)
def test_torchs_attention_is_within_the_bound_at_any_size(dtype, queries, keys, recipe):
    call = attention.inputs.dense(Draw(1, ""), dtype, recipe, queries=queries, keys=keys + queries, causal=True)
    got = CpuBackend().attention(*call.args.values(), **call.kwargs)
    observed = Observations()
    check_close(observed, got, call.expected(), "precision.bound")
    assert not observed.shortfalls


@pytest.mark.parametrize("wrong", [math.nan, math.inf, 1e3])
def test_the_worst_element_is_named_by_its_index_in_the_output(wrong):
    call = attention.inputs.packed(Draw(0, ""), BF16, heads=(6, 2))
    got = call.expected().values().bfloat16()
    got[150, 4, 9] = wrong
    with pytest.raises(Violation, match=r"1 of 153600 elements") as caught:
        check_close(Observations(), got, call.expected(), "precision.bound")
    assert caught.value.worst.index == [150, 4, 9]


@pytest.mark.parametrize(("keys", "heads"), [(32768, 64), (2049, 8), (300, 2)])
def test_losing_any_one_key_breaks_the_must_bound(keys, heads):
    call = attention.inputs.dense(Draw(0, "each key"), BF16, keys=keys, queries=1, heads=(heads, 1))
    (part,) = call.expected().parts
    must = (part.bound + part.coarse()).view(heads, -1)
    weights = (call["q"].view(heads, -1).double() @ call["k"][0, 0].double().T * call["scale"]).softmax(-1)
    size, channel = call["v"][0, 0].double().abs().max(-1)
    is_missed_by_some_head = (weights * size > must[:, channel]).any(0)
    assert is_missed_by_some_head.double().mean() > 0.999


def test_inputs_are_the_same_bits_on_every_stack():
    """Otherwise a baseline from another host would not be of the same cases."""
    draw, digest = Draw(0, "pinned"), hashlib.sha256()
    calls = [
        *(activation.inputs.typical(draw, dtype, 3, 64) for dtype in FLOATS),
        matmul.inputs.scaled(draw, E4M3),
        norm.inputs.typical(draw, BF16),
        attention.inputs.paged(draw, BF16),
        attention.inputs.dense(draw, BF16, "sink", keys=600),
        rope.inputs.typical(draw, torch.float32),
    ]
    for call in calls:
        for t in call.args.values():
            digest.update(bits(t).contiguous().numpy().tobytes())
    assert digest.hexdigest()[:16] == "b1ad00a52a10fb05"


def test_pairwise_meets_every_pair_in_few_rows():
    axes = {"a": [1, 2, 3], "b": "wxyz", "c": [None, True], "d": range(5)}
    rows = pairwise(**axes)
    assert len(rows) < 30
    for x, y in combinations(axes, 2):
        assert len({(row[x], row[y]) for row in rows}) == len(axes[x]) * len(axes[y])


def test_edges_sit_on_both_sides():
    assert edges(32, both_sides_to=8) == [1, 2, 3, 4, 5, 7, 8, 9, 17, 32]
