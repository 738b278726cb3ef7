"""The references of attention against the contract's words, written out element by element."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.cpu import CpuBackend
from backends.spec import Unsupported
from benchmarks.direct import Direct
from conformance.ops.attention import FORMS, cache, far, features, inputs, merge
from conformance.ops.judge import check_outputs, judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FNUZ, every_value
from conformance.oracle.rules import Observations, Violation
from tests.harness.misbehaving import WrittenForTheFirstRelease

HEADS, GROUP = 4, 2
QUERIES, KEYS = [3, 2, 0, 4, 1], [37, 0, 5, 2, 20]
each_softmax = pytest.mark.parametrize(
    ("softcap", "sinks", "window"), [*product([None, 1.5], [False, True], [None, 3])]
)
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def make(form, **shape):
    return form(Draw(0, ""), BF16, "normal", heads=(HEADS, HEADS // GROUP), head=16, **shape)


def whole(answer):
    """With NaN where no part answers, so that an element which nothing judges shows."""
    out = torch.full(answer.grouped, math.nan, dtype=torch.float64)
    for part in answer.parts:
        out[part.where] = part.want
    return out.view(answer.shape)


def one_query(call, q, keys, values, position, head, allowed=None):
    """The output and the log-sum-exp of the query at this position."""
    softcap, window = call.kwargs.get("softcap"), call.kwargs.get("window", math.inf)
    is_causal = call.method == "paged_attention" or "causal" in call.kwargs
    total = math.exp(call["sinks"][head]) if "sinks" in call.kwargs else 0.0
    out = torch.zeros(values.shape[-1], dtype=torch.float64)
    for j in range(len(keys)):
        if is_causal and not position - window < j <= position:
            continue
        if allowed is not None and not allowed[j]:
            continue
        score = call["scale"] * float(q.double() @ keys[j].double())
        weight = math.exp(softcap * math.tanh(score / softcap) if softcap else score)
        out += weight * values[j].double()
        total += weight
    return (out / total, math.log(total)) if total else (out, -math.inf)


def each_query(queries, keys):
    """Its sequence, its row, its position and its head."""
    for sequence, (count, length) in enumerate(zip(queries, keys, strict=True)):
        for i, head in product(range(count), range(HEADS)):
            yield sequence, sum(queries[:sequence]) + i, length - count + i, head


def check_dense(queries, keys, **options):
    call = make(inputs.dense, batch=2, queries=queries, keys=keys, **options)
    mask = call.kwargs.get("mask", torch.tensor(True)).expand(2, HEADS, queries, keys)
    got = whole(call.expected())
    for b, h, i in product(range(2), range(HEADS), range(queries)):
        k, v = call["k"][b, h // GROUP], call["v"][b, h // GROUP]
        want, _ = one_query(call, call["q"][b, h, i], k, v, keys - queries + i, h, mask[b, h, i])
        torch.testing.assert_close(got[b, h, i], want)


def check_packed(queries, keys, **options):
    call = make(inputs.packed, queries=queries, keys=keys, **options)
    got = {name: whole(answer) for name, answer in call.answers().items()}
    for sequence, row, position, h in each_query(queries, keys):
        k, v = (call[name].split(keys)[sequence][:, h // GROUP] for name in "kv")
        want, want_lse = one_query(call, call["q"][row, h], k, v, position, h)
        torch.testing.assert_close(got["out"][row, h], want)
        if options.get("lse"):
            assert float(got["lse"][row, h]) == pytest.approx(want_lse)


def check_paged(queries, keys, **options):
    call = make(inputs.paged, queries=queries, keys=keys, block=16, **options)
    got = whole(call.expected())
    caches = [call[f"{name}_cache"].double() * call.kwargs.get(f"{name}_scale", 1) for name in "kv"]
    for sequence, row, position, h in each_query(queries or [1] * len(keys), keys):
        j = torch.arange(keys[sequence])
        k, v = (values[call["block_table"][sequence, j // 16], j % 16, h // GROUP] for values in caches)
        want, _ = one_query(call, call["q"][row, h], k, v, position, h)
        torch.testing.assert_close(got[row, h], want)


@quick
@given(
    queries=st.integers(1, 5),
    keys=st.integers(1, 9),
    causal=st.booleans(),
    window=st.sampled_from([None, 1, 3]),
    mask=st.sampled_from([None, "bhqk", "bk"]),
)
def test_dense(queries, keys, causal, window, mask):
    check_dense(queries, keys, causal=causal, window=window, mask=mask)


@each_softmax
def test_dense_with_options(softcap, sinks, window):
    check_dense(3, 7, softcap=softcap, sinks=sinks, window=window, value=8, causal=True)


@quick
@given(
    lengths=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=1, max_size=3),
    causal=st.booleans(),
    window=st.sampled_from([None, 2]),
)
def test_packed(lengths, causal, window):
    queries, keys = zip(*lengths, strict=True)
    check_packed(queries, keys, causal=causal, window=window)


@each_softmax
def test_packed_with_its_log_sum_exp(softcap, sinks, window):
    check_packed(QUERIES, KEYS, softcap=softcap, sinks=sinks, window=window, value=24, causal=True, lse=True)


@quick
@given(keys=st.lists(st.integers(0, 40), min_size=1, max_size=3), window=st.sampled_from([None, 5]))
def test_paged(keys, window):
    check_paged(None, keys, window=window, stale="nan")


@each_softmax
@pytest.mark.parametrize("dtype", [None, torch.int8, FNUZ])
def test_paged_with_several_queries(softcap, sinks, window, dtype):
    check_paged(QUERIES, KEYS, softcap=softcap, sinks=sinks, window=window, cache=dtype)


def test_padding_and_a_later_position_change_no_live_result():
    call = inputs.paged(Draw(0, ""), BF16, keys=[70, 45], queries=[4, 2], block=16, window=20)
    want = call.expected().values()
    torch.testing.assert_close(features.padded(call, 5, 32).expected().values()[:6], want)
    torch.testing.assert_close(features.further_on(call, 1 << 20).expected().values(), want)


def test_merge():
    call = merge.with_empty_parts(merge.typical(Draw(0, ""), BF16, head=4), math.nan)
    out, lse = (answer.values() for answer in call.answers().values())
    live_parts = set()
    for t, h in product(range(5), range(4)):
        parts = [(math.exp(call[f"lse_{x}"][t, h]), call[f"out_{x}"][t, h].double()) for x in "ab"]
        parts = [(weight, values) for weight, values in parts if weight]
        total = sum(weight for weight, _ in parts)
        want = sum((weight / total * values for weight, values in parts), torch.zeros(4).double())
        torch.testing.assert_close(out[t, h], want)
        assert float(lse[t, h]) == pytest.approx(math.log(total) if parts else -math.inf)
        live_parts.add(len(parts))
    assert live_parts == {0, 1, 2}


@pytest.mark.parametrize("dtype", [torch.int8, E4M3, E5M2, FNUZ])
def test_a_scaled_write_must_store_a_near_code_and_touch_nothing_else(dtype):
    call = cache.sample(Draw(0, ""), BF16, dtype, head=16, saturating=True)
    codes = every_value(dtype, math.inf if dtype == torch.int8 else 6e4).double().unique()
    outputs = {}
    for name in "kv":
        stored = call[f"{name}_cache"].double()
        for token, slot in enumerate(call["slots"].tolist()):
            if slot >= 0:
                quotient = call[name][token].double() / call[f"{name}_scale"]
                stored[slot // 16, slot % 16] = codes[(quotient[..., None] - codes).abs().argmin(-1)]
        outputs[f"{name}_cache"] = stored.to(dtype)
    observed = Observations()
    check_outputs(observed, call, outputs, "cache.write")
    assert not observed.shortfalls

    # Channel 1 of a token is zero, and slot 0 is free.
    for slot, channel in (int(call["slots"][1]), 1), (0, 0):
        wrong = outputs["k_cache"].clone()
        wrong.view(torch.uint8)[slot // 16, slot % 16, 0, channel] += 1
        with pytest.raises(Violation, match="in k_cache, 1 of"):
            check_outputs(observed, call, outputs | {"k_cache": wrong}, "cache.write")


@pytest.mark.parametrize("each", [16 * 8 * 128, 32 * 3 * 96])
def test_far_blocks_lie_on_both_sides_of_the_limit_and_their_landings_are_held(each):
    ids = far.blocks(Draw(0, ""), 33, 31, each)
    held = set(far.with_landings(ids, each, BF16).tolist())
    assert len(set(ids.tolist())) == 33
    assert (int(ids.max()) + 2) * each > far.elements(31) >= (int(ids.max()) + 1) * each
    assert int((ids * each >= 1 << 31).sum()) == 17
    for block, within, limit in product(ids.tolist(), (0, each - 1), (1 << 30, 1 << 31)):
        assert (block * each + within) % limit // each in held


@pytest.mark.parametrize("op", FORMS)
def test_an_attend_of_seven_arguments_serves_what_it_can_and_declines_the_rest(op):
    served, declined = [{}], {"softcap": {"softcap": 50.0}, "sinks": {"sinks": True}}
    if op == "paged_attention":
        served += [{"queries": (3, 6), "window": 20}, {"cache": E4M3}]
    else:
        declined["unequal_heads"] = {"value": 64}
    if op == "varlen_attention":
        declined["lse"] = {"lse": True}
    device = Direct(WrittenForTheFirstRelease)
    for options in served:
        judge(device, inputs.small(Draw(0, ""), op, BF16, **options))
    for keyword, options in declined.items():
        with pytest.raises(Unsupported, match=f"`{keyword}`"):
            judge(device, inputs.small(Draw(0, ""), op, BF16, **options))
        judge(Direct(CpuBackend), inputs.small(Draw(0, ""), op, BF16, **options))
