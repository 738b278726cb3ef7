"""The references of attention's options against the contract's words, written out element by element."""

import math
from itertools import product

import pytest
import torch

from backends.cpu import CpuBackend
from backends.spec import Unsupported
from conformance.ops.attention import cache, far, features, inputs, merge
from conformance.ops.judge import check_outputs, judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FNUZ, every_value
from conformance.oracle.rules import Observations, Violation
from tests.harness.misbehaving import WrittenForTheFirstRelease
from tests.model.local import Local

QUERIES, KEYS = [3, 2, 0, 4, 1], [37, 0, 5, 2, 20]
each_softmax = pytest.mark.parametrize(
    ("softcap", "sinks", "window"), [*product([None, 1.5], [False, True], [None, 3])]
)


def one_query(call, q, keys, values, position, head):
    """The output and the log-sum-exp of a causal query."""
    softcap, window = call.kwargs.get("softcap"), call.kwargs.get("window", math.inf)
    total = math.exp(call["sinks"][head]) if "sinks" in call.kwargs else 0.0
    out = torch.zeros(values.shape[-1], dtype=torch.float64)
    for j in range(len(keys)):
        if position - window < j <= position:
            score = call["scale"] * float(q.double() @ keys[j].double())
            weight = math.exp(softcap * math.tanh(score / softcap) if softcap else score)
            out, total = out + weight * values[j].double(), total + weight
    return (out / total, math.log(total)) if total else (out, -math.inf)


def each_query():
    """Its sequence, its row, its position and its head."""
    for sequence, (count, length) in enumerate(zip(QUERIES, KEYS, strict=True)):
        for i, head in product(range(count), range(4)):
            yield sequence, sum(QUERIES[:sequence]) + i, length - count + i, head


@each_softmax
def test_dense(softcap, sinks, window):
    options = {"softcap": softcap, "sinks": sinks, "window": window, "value": 8, "causal": True}
    call = inputs.dense(Draw(0, ""), BF16, "normal", 2, (4, 2), 3, 7, 16, **options)
    got = call.expected().values()
    for b, h, i in product(range(2), range(4), range(3)):
        want, _ = one_query(call, call["q"][b, h, i], call["k"][b, h // 2], call["v"][b, h // 2], 4 + i, h)
        torch.testing.assert_close(got[b, h, i], want)


@each_softmax
def test_packed_with_its_log_sum_exp(softcap, sinks, window):
    options = {"softcap": softcap, "sinks": sinks, "window": window, "value": 24, "causal": True, "lse": True}
    call = inputs.packed(Draw(0, ""), BF16, "normal", KEYS, QUERIES, (4, 2), 16, **options)
    out, lse = (answer.values() for answer in call.answers().values())
    for sequence, row, position, h in each_query():
        k, v = (call[name].split(KEYS)[sequence][:, h // 2] for name in "kv")
        want, want_lse = one_query(call, call["q"][row, h], k, v, position, h)
        torch.testing.assert_close(out[row, h], want)
        assert float(lse[row, h]) == pytest.approx(want_lse)


@each_softmax
@pytest.mark.parametrize("dtype", [None, torch.int8, FNUZ])
def test_paged_with_several_queries(softcap, sinks, window, dtype):
    options = {"softcap": softcap, "sinks": sinks, "window": window, "queries": QUERIES, "cache": dtype}
    call = inputs.paged(Draw(0, ""), BF16, "normal", KEYS, (4, 2), 16, 16, **options)
    got = call.expected().values()
    caches = [call[f"{name}_cache"].double() * call.kwargs.get(f"{name}_scale", 1) for name in "kv"]
    for sequence, row, position, h in each_query():
        j = torch.arange(KEYS[sequence])
        k, v = (values[call["block_table"][sequence, j // 16], j % 16, h // 2] for values in caches)
        torch.testing.assert_close(got[row, h], one_query(call, call["q"][row, h], k, v, position, h)[0])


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


@pytest.mark.parametrize("op", ["attention", "varlen_attention", "paged_attention"])
def test_an_attend_of_seven_arguments_serves_what_it_can_and_declines_the_rest(op):
    served, declined = [{}], {"softcap": {"softcap": 50.0}, "sinks": {"sinks": True}}
    if op == "paged_attention":
        served += [{"queries": (3, 6), "window": 20}, {"cache": E4M3}]
    else:
        declined["unequal_heads"] = {"value": 64}
    if op == "varlen_attention":
        declined["lse"] = {"lse": True}
    device = Local(WrittenForTheFirstRelease)
    for options in served:
        judge(device, inputs.small(Draw(0, ""), op, BF16, **options))
    for keyword, options in declined.items():
        with pytest.raises(Unsupported, match=f"`{keyword}`"):
            judge(device, inputs.small(Draw(0, ""), op, BF16, **options))
        judge(Local(CpuBackend), inputs.small(Draw(0, ""), op, BF16, **options))
