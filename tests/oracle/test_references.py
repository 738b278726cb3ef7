"""The references against the contract's words, written out element by element."""

import hashlib
import math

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

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def values(call):
    expected = call.expected()
    want = torch.full(expected.grouped, math.nan, dtype=torch.float64)
    for part in expected.parts:
        want[part.where] = part.want
    return want.view(expected.shape)


def one_query(q, keys, values, visible, scale):
    scores = {j: scale * float(q.double() @ keys[j].double()) for j in range(len(keys)) if visible(j)}
    weights = {j: math.exp(score - max(scores.values())) for j, score in scores.items()}
    return sum(
        (w / sum(weights.values()) * values[j].double() for j, w in weights.items()), torch.zeros(len(q)).double()
    )


def sees(position, causal, window):
    return lambda j: not causal or position - (window or math.inf) < j <= position


@quick
@given(
    st.integers(1, 5),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, "bhqk", "bk"]),
)
def test_dense(queries, keys, causal, window, mask):
    call = attention.inputs.dense(Draw(0, ""), BF16, "normal", 2, (4, 2), queries, keys, 32, causal, window, mask)
    allowed = call.kwargs.get("mask", torch.tensor(True)).expand(2, 4, queries, keys)
    got = values(call)
    for b, h, i in torch.cartesian_prod(*map(torch.arange, (2, 4, queries))).tolist():
        band = sees(i + keys - queries, causal or window, window)
        visible = lambda j: band(j) and allowed[b, h, i, j]  # noqa: B023, E731
        want = one_query(call["q"][b, h, i], call["k"][b, h // 2], call["v"][b, h // 2], visible, call["scale"])
        torch.testing.assert_close(got[b, h, i], want)


@quick
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([None, 2]),
)
def test_packed(lengths, causal, window):
    queries, keys = zip(*lengths, strict=True)
    call = attention.inputs.packed(Draw(0, ""), BF16, "normal", keys, queries, (4, 2), 32, causal, window)
    got = values(call)
    for s, (count, length) in enumerate(lengths):
        row, first = sum(queries[:s]), sum(keys[:s])
        for i, h in ((i, h) for i in range(count) for h in range(4)):
            k, v = (call[name][first : first + length, h // 2] for name in "kv")
            visible = sees(i + length - count, causal or window, window)
            torch.testing.assert_close(got[row + i, h], one_query(call["q"][row + i, h], k, v, visible, call["scale"]))


@quick
@given(st.lists(st.integers(0, 40), min_size=1, max_size=3), st.sampled_from([None, 5]))
def test_paged(lengths, window):
    call = attention.inputs.paged(Draw(0, ""), BF16, "normal", lengths, (4, 2), 32, 16, window=window, stale="nan")
    got = values(call)
    for b, h in ((b, h) for b in range(len(lengths)) for h in range(4)):
        slots = [(int(call["block_table"][b, j // 16]), j % 16, h // 2) for j in range(lengths[b])]
        k, v = ([call[name][slot] for slot in slots] for name in ("k_cache", "v_cache"))
        torch.testing.assert_close(
            got[b, h], one_query(call["q"][b, h], k, v, sees(len(k) - 1, True, window), call["scale"])
        )


def test_elementwise_and_products():
    draw = Draw(0, "")
    call = activation.inputs.typical(draw, BF16, 1, 1)
    gate, up = call["x"][0].tolist()
    assert values(call).item() == pytest.approx(gate / (1 + math.exp(-gate)) * up, rel=1e-12)

    call = norm.inputs.typical(draw, BF16, tokens=1, width=2, eps=0.5)
    (a, b), weight = call["x"][0].tolist(), call["weight"][0].item()
    assert values(call)[0, 0].item() == pytest.approx(a / math.sqrt((a * a + b * b) / 2 + 0.5) * weight, rel=1e-12)

    for interleaved, other in ((False, 2), (True, 1)):
        call = rope.inputs.typical(draw, BF16, tokens=1, heads=1, head=6, rotary=4, interleaved=interleaved)
        x, got = call["x"].flatten().tolist(), values(call).flatten().tolist()
        turned = complex(x[0], x[other]) * complex(*(call[t][call["positions"][0], 0].item() for t in ("cos", "sin")))
        assert [got[0], got[other], *got[4:]] == pytest.approx([turned.real, turned.imag, *x[4:]], rel=1e-12)

    call = matmul.inputs.scaled(draw, torch.int8, m=600, k=5000, n=300)
    torch.testing.assert_close(
        values(call), call["a"].double() @ call["b"].double() * call["scale_a"] * call["scale_b"]
    )


@quick
@given(
    st.sampled_from(FLOATS),
    st.integers(1, 70),
    st.integers(1, 700),
    st.sampled_from(["normal", "owned", "peaked", "rising"]),
)
def test_torchs_attention_is_within_the_bound_at_any_size(dtype, queries, keys, recipe):
    call, observed = (
        attention.inputs.dense(Draw(1, ""), dtype, recipe, queries=queries, keys=keys + queries, causal=True),
        Observations(),
    )
    check_close(
        observed, CpuBackend().attention(*call.args.values(), **call.kwargs), call.expected(), "precision.bound"
    )
    assert not observed.shortfalls


@pytest.mark.parametrize("wrong", [math.nan, math.inf, 1e3])
def test_the_worst_element_is_named_by_its_index_in_the_output(wrong):
    call = attention.inputs.packed(Draw(0, ""), BF16, heads=(6, 2))
    got = values(call).bfloat16()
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
    assert ((weights * size > must[:, channel]).any(0)).double().mean() > 0.999


def test_inputs_are_the_same_bits_on_every_stack():
    """Otherwise a baseline from another host would not be of the same cases."""
    draw, digest = Draw(0, "pinned"), hashlib.sha256()
    calls = [activation.inputs.typical(draw, dtype, 3, 64) for dtype in FLOATS] + [
        matmul.inputs.scaled(draw, E4M3),
        norm.inputs.typical(draw, BF16),
    ]
    calls += [
        attention.inputs.paged(draw, BF16),
        attention.inputs.dense(draw, BF16, "sink", keys=600),
        rope.inputs.typical(draw, torch.float32),
    ]
    for t in (t for call in calls for t in call.args.values()):
        digest.update(bits(t).contiguous().numpy().tobytes())
    assert digest.hexdigest()[:16] == "b1ad00a52a10fb05"


def test_pairwise_meets_every_pair_in_few_rows():
    axes = {"a": [1, 2, 3], "b": "wxyz", "c": [None, True], "d": range(5)}
    rows = pairwise(**axes)
    assert len(rows) < 30
    for x, y in ((x, y) for x in axes for y in axes if x < y):
        assert len({(row[x], row[y]) for row in rows}) == len(axes[x]) * len(axes[y])


def test_edges_sit_on_both_sides():
    assert edges(32, both_sides_to=8) == [1, 2, 3, 4, 5, 7, 8, 9, 17, 32]
