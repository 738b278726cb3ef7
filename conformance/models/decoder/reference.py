"""A whole decoder in float64, with no cache and no ranks, and a limit for the error of its logits.

A worst-case bound grows with every matrix until it admits any answer. So the limit is probabilistic: the decoder runs
once more, with each op's result disturbed as by all the roundings that the MUST rule allows that op.

That multiplies each result by 1 + e. Here e is normal with variance n u² / 3, where u is the unit roundoff (at least
2⁻¹¹) and n the number of roundings that the op's MUST bound counts. The limit is six times the root mean square change
in the logits of the token that changes most. A scan counts as 64 roundings, for its limit of 8c.

For the two MUST rules the limit is at least twice the first run's error. Every op of that run was within the contract,
so error of that size cannot fail a device.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.models.decoder.forward import of_layer
from conformance.models.decoder.glue import reference_of
from conformance.models.decoder.inputs import Shape, Weights
from conformance.models.decoder.sizes import (
    CONV_CHANNELS,
    CONVOLVED,
    INNER,
    KEY_HEADS,
    LATENT,
    LATENT_HEAD,
    LATENT_ROTARY,
    LATENT_SCALE,
    RECURRENT_HEADS,
    STATE,
    TAPS,
)
from conformance.ops.attention.inputs import totals
from conformance.ops.moe.routing import route
from conformance.oracle.draw import Draw
from conformance.oracle.rounding import coarse_roundoff

#: In standard deviations of the token that is disturbed most. A normal error passes 6 once in 5 x 10^8.
DEVIATIONS = 6.0
#: How many roundings each op's MUST bound counts. A scan's limit is 8 roundoffs, which is 64 / 3 as a variance.
ROUNDINGS = {
    "rms_norm": 6,
    "linear": 4,
    "rope": 3,
    "varlen_attention": 10,
    "swiglu": 5,
    "add": 1,
    "route": 9,
    "causal_conv": 11,
    "delta_rule": 64,
    "ssm_scan": 64,
    "gated_rms_norm": 11,
    "l2_norm": 6,
    "sigmoid": 4,
    "softplus": 4,
}


@dataclass
class Reference:
    """The parts of a layer, for sequences end to end. They are made of the references that judge each kernel."""

    shape: Shape
    lengths: list[int]
    noise: Draw | None

    @cached_property
    def ends(self) -> Tensor:
        return totals(self.lengths)

    @cached_property
    def rope(self) -> tuple[Tensor, ...]:
        positions = torch.cat([torch.arange(length) for length in self.lengths])
        return positions, *self.shape.tables(max(self.lengths))

    def disturbed(self, op: str, out: Tensor) -> Tensor:
        if self.noise:
            # A rounding is spread over plus and minus one roundoff at most, so its variance is a third of the square.
            spread = coarse_roundoff(self.shape.dtype) * (ROUNDINGS[op] / 3) ** 0.5
            out.addcmul_(out, self.noise.normal(out.shape, torch.float64, spread))
        return out

    def run(self, op: str, *args: Any, **kwargs: Any) -> Tensor:
        """The op's first result."""
        found = reference_of(op)(*args, **kwargs)
        return self.disturbed(op, (found[0] if isinstance(found, tuple) else found).values())

    def normed(self, t: Tensor, weight: Tensor) -> Tensor:
        return self.run("rms_norm", t, weight, eps=self.shape.eps)

    def attention(self, w: Weights, t: Tensor) -> Tensor:
        shape, run = self.shape, self.run
        t = run("linear", t, w["qkv_proj"])
        if shape.qkv_bias:
            t = run("add", t, w["qkv_bias"].double())
        q, k, v = (part.unflatten(1, (-1, shape.head)) for part in t.split(shape.qkv, 1))
        if shape.qk_norm:
            q, k = self.normed(q, w["q_norm"]), self.normed(k, w["k_norm"])
        q, k = (run("rope", part.clone(), *self.rope) for part in (q, k))
        options = {"scale": shape.head**-0.5, "causal": True, "window": shape.window}
        return run("varlen_attention", q, k, v, self.ends, self.ends, **options)

    def latent(self, w: Weights, t: Tensor) -> Tensor:
        heads, run = self.shape.heads[0], self.run
        queries = run("linear", t, w["q_proj"]).unflatten(1, (heads, -1))
        q, q_rope = queries.split([LATENT_HEAD, LATENT_ROTARY], 2)
        latent, k_rope = run("linear", t, w["kv_a_proj"]).split([LATENT, LATENT_ROTARY], 1)
        expanded = run("linear", self.normed(latent, w["kv_a_norm"]), w["kv_b_proj"])
        k, v = expanded.unflatten(1, (heads, -1)).chunk(2, 2)
        q_rope, k_rope = (run("rope", part.clone(), *self.rope, interleaved=True) for part in (q_rope, k_rope[:, None]))
        q, k = torch.cat([q, q_rope], 2), torch.cat([k, k_rope.expand(-1, heads, -1)], 2)
        return run("varlen_attention", q, k, v, self.ends, self.ends, scale=LATENT_SCALE, causal=True)

    def afresh(self, *state: int) -> tuple[Tensor, ...]:
        """The last arguments of a recurrent op, for sequences that have no state of this shape yet."""
        count = len(self.lengths)
        return torch.zeros(count, *state), torch.arange(count), self.ends, torch.zeros(count, dtype=torch.bool)

    def recurrence(self, w: Weights, t: Tensor) -> Tensor:
        shape, run = self.shape, self.run
        heads = RECURRENT_HEADS[shape.mixer]
        x, z, gates = run("linear", t, w["in_proj"]).split(shape.recurrent_inputs, 1)
        x = run("causal_conv", x, w["conv"], *self.afresh(TAPS - 1, CONV_CHANNELS), bias=w["conv_bias"])
        q, k, v = x.split(CONVOLVED, 1)
        q, k = q.unflatten(1, (KEY_HEADS, -1)), k.unflatten(1, (KEY_HEADS, -1))
        v = v.unflatten(1, (heads, -1))
        batch = self.afresh(heads, INNER // heads, STATE)
        if shape.mixer == "ssm":
            dt = run("softplus", gates, w["rate"])
            t = run("ssm_scan", v, dt, w["A"], k, q, *batch, D=w["D"]).flatten(1)
            options = {"eps": shape.eps, "gate_first": True, "group": INNER // KEY_HEADS}
            return run("gated_rms_norm", t, z, w["gated_norm"], **options)
        g = run("softplus", gates[:, :heads], w["rate"])
        beta = run("sigmoid", gates[:, heads:])
        t = run("delta_rule", run("l2_norm", q), run("l2_norm", k), v, g, beta, *batch, scale=STATE**-0.5)
        return run("gated_rms_norm", t, z.reshape(t.shape), w["gated_norm"], eps=shape.eps)

    def dense(self, t: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
        return self.run("linear", self.run("swiglu", self.run("linear", t, w_in)), w_out)

    def mlp(self, w: Weights, t: Tensor) -> Tensor:
        out = self.dense(t, w["gate_up_proj"], w["down_proj"])
        if self.shape.mlp == "dense":
            return out
        weights, ids = route(self.run("linear", t, w["router"]), **self.shape.routing(w))
        shares = self.disturbed("route", weights.values())
        routed = torch.zeros_like(t)
        for expert in ids.unique():
            tokens, turn = (ids == expert).nonzero().unbind(1)
            own = self.dense(t[tokens], w["w_in"][expert], w["w_out"][expert])
            routed.index_add_(0, tokens, own * shares[tokens, turn, None])
        return self.run("add", routed, out)


def logits(shape: Shape, weights: Weights, sequences: list[Tensor], noise: Draw | None = None) -> Tensor:
    """For every token, with the sequences end to end."""
    model = Reference(shape, [len(tokens) for tokens in sequences], noise)
    mixers = {"attention": model.attention, "latent": model.latent} | dict.fromkeys(RECURRENT_HEADS, model.recurrence)
    x = weights["embedding"][torch.cat(sequences)].double()
    for number, mixer in enumerate(shape.mixers):
        w = of_layer(weights, number) | shape.constants()
        t = mixers[mixer](w, model.normed(x, w["input_norm"]))
        x = model.run("add", x, model.run("linear", t.flatten(1), w["o_proj"]))
        x = model.run("add", x, model.mlp(w, model.normed(x, w["post_attention_norm"])))
    return model.run("linear", model.normed(x, weights["final_norm"]), weights["lm_head"])


def logits_and_limit(shape: Shape, weights: Weights, sequences: list[Tensor], draw: Draw) -> tuple[Tensor, float]:
    want = logits(shape, weights, sequences)
    change = logits(shape, weights, sequences, draw) - want
    spread = change.square().mean(1).max().sqrt()
    return want, DEVIATIONS * float(spread)
