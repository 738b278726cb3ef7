"""The recurrent references against the specification's words, and what their limits excuse."""

import math

import pytest
import torch

from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.faults import specimens
from conformance.ops import axes
from conformance.ops.judge import check_outputs, judge
from conformance.ops.recurrent import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16
from conformance.oracle.rules import Observations, Violation

BATCH = {"lengths": (2, 1, 110, 0, 3, 1, 5), "padding": "thirds"}
SMALL = {"key": 20, "value": 3, **BATCH}


def conv_step(call, t, state):
    window = torch.cat([state, call["x"][t, None].double()])
    out = torch.zeros(window.shape[1], dtype=torch.float64)
    for c in range(len(out)):
        z = sum(float(tap) * float(x) for tap, x in zip(call["weight"][c], window[:, c], strict=True))
        z += float(call["bias"][c]) if "bias" in call.kwargs else 0
        out[c] = z / (1 + math.exp(-z)) if call.kwargs.get("silu", True) else z
    return out, window[1:]


def delta_step(call, t, state):
    q, k, v, g, beta = (call[name][t].double() for name in ("q", "k", "v", "g", "beta"))
    out = torch.zeros_like(v)
    for h, S in enumerate(state):
        key_head = h // (len(v) // len(k))
        S *= g[h].exp()
        S += beta[h] * torch.outer(v[h] - S @ k[key_head], k[key_head])
        out[h] = call["scale"] * S @ q[key_head]
    return out, state


def ssm_step(call, t, state):
    x, dt, B, C = (call[name][t].double() for name in ("x", "dt", "B", "C"))
    out = torch.zeros_like(x)
    for h in range(len(x)):
        group = h // (len(x) // len(B))
        state[h] = (dt[h] * call["A"][h]).exp() * state[h] + dt[h] * torch.outer(x[h], B[group])
        out[h] = state[h] @ C[group] + (call["D"][h] * x[h] if "D" in call.kwargs else 0)
    return out, state


@pytest.mark.parametrize(
    ("make", "step", "row"),
    [
        (inputs.conv, conv_step, {"channels": 3, "bias": True, **BATCH}),
        (inputs.conv, conv_step, {"channels": 3, "taps": 2, "silu": False, **BATCH}),
        *((inputs.delta, delta_step, {"recipe": recipe, **SMALL}) for recipe in ("owned", "gates", "strong")),
        *(
            (inputs.delta, delta_step, {"recipe": recipe, "decay": "channel", **SMALL})
            for recipe in ("alike", "strong")
        ),
        *((inputs.ssm, ssm_step, {"recipe": recipe, "skip": True, **SMALL}) for recipe in ("owned", "gates", "strong")),
        (inputs.ssm, ssm_step, {"recipe": "memory", **SMALL}),
    ],
)
def test_the_reference_is_the_recurrence_token_by_token(make, step, row):
    call = make(Draw(0, ""), BF16, **row)
    outs, states = (answer.values() for answer in call.answers().values())
    pool, totals = call["states"].double(), call["cu_seqlens"].tolist()
    for b, slot in enumerate(call["slots"].tolist()):
        if slot >= 0:
            state = pool[slot].clone() if call["has_state"][b] else torch.zeros_like(pool[slot])
            for t in range(totals[b], totals[b + 1]):
                out, state = step(call, t, state)
                torch.testing.assert_close(outs[t], out, rtol=1e-10, atol=1e-11)
            pool[slot] = state
    torch.testing.assert_close(states, pool, rtol=1e-10, atol=1e-11)


def verdict(call, change):
    """The rule that the plain kernel's outputs break after a change."""
    outputs, observed = judge(Direct(CpuBackend), call), Observations()
    change(outputs["out"], outputs["states"])
    try:
        check_outputs(observed, call, outputs, "precision.bound")
    except Violation as violation:
        return violation.rule
    return observed.shortfalls[0].rule if observed.shortfalls else None


@pytest.mark.parametrize("make", [inputs.conv, inputs.delta, inputs.ssm])
def test_only_padding_and_an_empty_sequences_slot_may_hold_anything(make):
    call = make(Draw(0, ""), BF16, lengths=(2, 0, 3), padding="thirds", ends="free")
    empty = int(call["slots"][1])
    assert verdict(call, lambda out, states: (out[:2].fill_(9), states[empty].fill_(math.nan))) is None
    assert verdict(call, lambda out, states: out[2].fill_(9)) == "precision.bound"
    last_bit = 1 + torch.finfo(call["states"].dtype).eps
    assert verdict(call, lambda out, states: states[0].view(-1)[:1].mul_(last_bit)) == "precision.bound"


@pytest.mark.parametrize("make", [inputs.delta, inputs.ssm])
def test_a_narrow_state_is_excused_and_a_lost_one_is_not(make):
    call = make(Draw(0, ""), BF16, "memory", heads=(1, 1), lengths=(4096,), fresh="none")
    slot = int(call["slots"][0])
    quiet = slot, ..., slice(inputs.QUIET)
    assert verdict(call, lambda out, states: states[quiet].copy_(call["states"][quiet])) == "state.float32"
    assert verdict(call, lambda out, states: states[quiet].mul_(0.75)) == "precision.bound"
    assert verdict(call, lambda out, states: out[4000].zero_()) == "precision.bound"


@pytest.mark.parametrize(
    ("name", "make", "row", "tokens"),
    [
        ("causal_conv__short_prefill_forgets", inputs.conv, {}, 2),
        ("delta_rule__decay_of_the_next_channel", inputs.delta, {"decay": "channel"}, 1),
        ("ssm_scan__padding_goes_to_slot_0", inputs.ssm, {"padding": "end"}, 1),
    ],
)
def test_a_failing_batch_shrinks_to_one_short_sequence(name, make, row, tokens):
    def fails(call):
        judge(Direct(CpuBackend), call)
        try:
            judge(Direct(specimens()[name].backend()), call)
        except Violation:
            return True
        return False

    sizes = axes.sizes(axes.shrink(make(Draw(0, ""), BF16, lengths=(9, 1, 2, 20), **row), fails, 60))
    assert (sizes["S"], sizes["T"]) == (1, tokens)
