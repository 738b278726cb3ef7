"""A whole decoder in float64, with no cache and no ranks, and a limit for the error of its logits.

A worst-case bound grows with every matrix until it admits any answer. So the limit is probabilistic: the decoder runs
once more, with each op's result disturbed as by all the roundings that the MUST rule allows that op.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.models.decoder.inputs import Shape, Weights
from conformance.ops.attention.inputs import totals
from conformance.ops.declaration import declared
from conformance.oracle.draw import Draw
from conformance.oracle.rounding import Expected, Part, coarse_roundoff, roundoff
from conformance.system.collectives import total

#: In standard deviations of the token that is disturbed most. A normal error passes 6 once in 5 x 10^8.
DEVIATIONS = 6.0


def add(a: Tensor, b: Tensor) -> Expected:
    """SHOULD is the nearest value, and MUST either neighbour, as for a cast."""
    expected = total([a, b.expand_as(a)])
    more = 2 * coarse_roundoff(a.dtype) / roundoff(a.dtype) - 1

    def lenient(part: Part) -> Part:
        return replace(part, coarse=lambda: part.bound * more)

    return replace(expected, parts=map(lenient, expected.parts))


#: How many roundings each op's MUST bound counts.
ROUNDINGS = {"rms_norm": 6, "linear": 4, "rope": 3, "varlen_attention": 10, "swiglu": 5, "add": 1}


def reference_of(op: str) -> Callable[..., Any]:
    return add if op == "add" else declared()[op].reference


def logits(shape: Shape, weights: Weights, sequences: list[Tensor], noise: Draw | None = None) -> Tensor:
    """For every token, with the sequences end to end. It is made of the references that judge each kernel."""
    lengths = [len(tokens) for tokens in sequences]
    ends, positions = totals(lengths), torch.cat([torch.arange(length) for length in lengths])
    tables = shape.tables(max(lengths))

    def run(op: str, *args: Any, **kwargs: Any) -> Tensor:
        out = reference_of(op)(*args, **kwargs).values()
        if noise:
            # A rounding is spread over plus and minus one roundoff at most, so its variance is a third of the square.
            spread = coarse_roundoff(shape.dtype) * (ROUNDINGS[op] / 3) ** 0.5
            out.addcmul_(out, noise.normal(out.shape, torch.float64, spread))
        return out

    def normed(t: Tensor, name: str) -> Tensor:
        return run("rms_norm", t, weights[name], eps=shape.eps)

    x = weights["embedding"][torch.cat(sequences)].double()
    for n in range(shape.layers):
        t = run("linear", normed(x, f"{n}.input_norm"), weights[f"{n}.qkv_proj"])
        if shape.qkv_bias:
            t = run("add", t, weights[f"{n}.qkv_bias"].double())
        q, k, v = (part.unflatten(1, (-1, shape.head)) for part in t.split(shape.qkv, 1))
        if shape.qk_norm:
            q, k = normed(q, f"{n}.q_norm"), normed(k, f"{n}.k_norm")
        q, k = (run("rope", part.clone(), positions, *tables) for part in (q, k))
        t = run("varlen_attention", q, k, v, ends, ends, scale=shape.head**-0.5, causal=True, window=shape.window)
        x = run("add", x, run("linear", t.flatten(1), weights[f"{n}.o_proj"]))
        t = run("swiglu", run("linear", normed(x, f"{n}.post_attention_norm"), weights[f"{n}.gate_up_proj"]))
        x = run("add", x, run("linear", t, weights[f"{n}.down_proj"]))
    return run("linear", normed(x, "final_norm"), weights["lm_head"])


def logits_and_limit(shape: Shape, weights: Weights, sequences: list[Tensor], draw: Draw) -> tuple[Tensor, float]:
    want = logits(shape, weights, sequences)
    spread = (logits(shape, weights, sequences, draw) - want).square().mean(1).max().sqrt()
    return want, DEVIATIONS * float(spread)
