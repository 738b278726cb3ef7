"""Faults and correct variants of `experts`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.moe import activated, dequantized, pick, repeated
from conformance.faults import Deserves, Replacement, add, fault, through, variant
from conformance.ops.faults import in_place, last_vector_dropped
from conformance.ops.formats.faults import MISREADINGS, Misread, requantized, with_codes, with_scales
from conformance.ops.formats.weight import BLOCK, EIGHT_BIT, Weight
from conformance.ops.matmul.faults import flushed, in_tiles, whole_tiles
from conformance.oracle.grids import E4M3, FP16

fault("experts", "shape")(last_vector_dropped)
fault("experts", "effects")(in_place)

ARGUMENTS = ["x", "w_in", "w_out", "weights", "ids"]
Arguments = dict[str, Any]


def changed(name: str, kind: str, change: Callable[[Arguments], Arguments], needs: str = "x") -> None:
    """A fault that acts as if some arguments were others, in the calls that have the argument `needs`."""

    def kernel(plain: Replacement, *args: Any, **options: Any) -> Any:
        given = dict(zip(ARGUMENTS, args, strict=True)) | options
        if needs in given:
            given |= change(given)
        return plain(**given)

    add(name, kind, "failed", {"experts": kernel})


def ids_become(name: str, kind: str, change: Callable[[Tensor], Tensor]) -> None:
    changed(name, kind, lambda given: {"ids": change(given["ids"])})


def lost(is_lost: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda ids: ids.masked_fill(is_lost(ids), -1)


def place_in_queue(ids: Tensor) -> Tensor:
    """How many earlier tokens chose the same expert."""
    ordered, order = ids.flatten().sort(stable=True)
    places = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return places[order.argsort()].view(ids.shape)


def pair_number(ids: Tensor) -> Tensor:
    return torch.arange(ids.numel()).view(ids.shape)


def offset_wraps(name: str, bits: int) -> Callable[[Arguments], Arguments]:
    def change(given: Arguments) -> Arguments:
        reachable = 2**bits // given[name][0].numel() + 1
        return {"ids": given["ids"].fmod(min(reachable, 2**30))}  # The divisor has to fit int32.

    return change


def without_lone_weight(given: Arguments) -> Arguments:
    return {"weights": torch.ones_like(given["weights"])} if given["ids"].shape[1] == 1 else {}


def renormalized_locally(given: Arguments) -> Arguments:
    weights = given["weights"]
    local = (weights * (given["ids"] >= 0)).sum(-1, keepdim=True)
    return {"weights": weights * weights.sum(-1, keepdim=True) / local}


def of_first_expert(t: Tensor) -> Tensor:
    return t[:1].expand_as(t)


changed("limit_ignored", "dropped", lambda given: {"limit": None})
changed("alpha_ignored", "dropped", lambda given: {"alpha": 1.0})
changed("beta_ignored", "dropped", lambda given: {"beta": 0.0})
changed("b_out_ignored", "dropped", lambda given: {"b_out": None})
changed("weight_input_ignored", "dropped", lambda given: {"weight_input": False})
changed("bias_ignored_beside_codes", "dropped", lambda given: {"b_in": None}, "format")
changed("limit_ignored_beside_codes", "dropped", lambda given: {"limit": None}, "format")
changed("limit_always_7", "convention", lambda given: {"limit": 7.0}, "limit")
changed("global_scales_swapped", "convention", lambda g: {"global_scales": g["global_scales"][::-1]}, "global_scales")
changed("b_out_of_first_expert", "dropped", lambda given: {"b_out": of_first_expert(given["b_out"])}, "b_out")
changed("s_out_of_first_expert", "dropped", lambda given: {"s_out": of_first_expert(given["s_out"])}, "s_out")
changed("weights_reversed", "convention", lambda given: {"weights": given["weights"].flip(1)})
changed("lone_weight_ignored", "dropped", without_lone_weight)
changed("weights_end_at_1", "range", lambda given: {"weights": given["weights"].clamp(max=1)})
changed("renormalized_locally", "convention", renormalized_locally)
changed("remote_is_last_expert", "special", lambda given: {"ids": given["ids"] % len(given["w_in"])})
changed("w_in_offset_wraps_at_31_bits", "int32", offset_wraps("w_in", 31))
changed("w_in_offset_wraps_at_32_bits", "int32", offset_wraps("w_in", 32))
changed("w_out_offset_wraps_at_31_bits", "int32", offset_wraps("w_out", 31))
ids_become("remote_is_first_expert", "special", lambda ids: ids.clamp(min=0))
ids_become("stops_at_first_remote", "special", lost(lambda ids: (ids < 0).cumsum(1) > 0))
ids_become("ids_of_8_bits", "int32", lambda ids: ids.fmod(256))
ids_become("first_512_experts", "shape", lost(lambda ids: ids >= 512))
ids_become("first_16_slots", "shape", lost(lambda ids: pair_number(ids) % ids.shape[1] >= 16))
ids_become("first_65536_pairs", "int32", lost(lambda ids: pair_number(ids) >= 65536))
ids_become("last_pair_lost", "shape", lost(lambda ids: pair_number(ids) == max(1000, ids.numel() - 1)))
ids_become("capacity_of_1024", "shape", lost(lambda ids: place_in_queue(ids) >= 1024))
ids_become("token_after_a_tile_lost", "shape", lost(lambda ids: place_in_queue(ids) == 64))


@dataclass(frozen=True)
class Steps:
    """Experts whose steps can each be replaced. Those that take `stored` may round to x's dtype with it."""

    read: Misread = lambda weight: weight
    #: `multiply(a, b, weight, stored)` is `a @ b`, where b has the values of `weight`.
    multiply: Callable[..., Tensor] = lambda a, b, weight, stored: a @ b
    activate: Callable[..., Tensor] = activated
    is_rounded: bool = False  #: Whether every intermediate is stored.
    weighs_early: bool = False  #: Whether the weight goes on the activation, which leaves out `b_out`.
    weighs_bias: bool = True

    def layer(self, side: int, expert: int, a: Tensor, given: Arguments) -> Tensor:
        """The first product of an expert at `side` 0, and the second at 1."""
        own, suffix = slice(expert, expert + 1), ("in", "out")[side]
        codes, scales = given[f"w_{suffix}"][own], pick(given.get(f"s_{suffix}"), own)
        zeros = given["zeros"][side][own] if "zeros" in given else None
        global_scales = given["global_scales"][side][own] if "global_scales" in given else None
        weight = self.read(Weight(codes, given.get("format"), scales, zeros, global_scales))
        scales = pick(weight.scales, 0)
        if scales is not None and weight.in_blocks:
            scales = repeated(scales.T, BLOCK).T[: weight.codes.shape[1]]
        b = dequantized(weight.codes[0], weight.format, scales, pick(weight.zeros, 0))
        if weight.global_scales is not None:
            b = b * weight.global_scales
        return self.multiply(a, b.T, weight, partial(through, dtype=given["x"].dtype))

    def experts(self, given: Arguments) -> Tensor:
        x, ids = given["x"], given["ids"]
        kept = partial(through, dtype=x.dtype if self.is_rounded else torch.float32)
        gate = given.get("activation", "silu"), given.get("limit"), given.get("alpha", 1.0), given.get("beta", 0.0)
        out = torch.zeros(x.shape)
        for expert in ids[ids >= 0].unique().tolist():
            token, slot = (ids == expert).nonzero().unbind(1)
            a, share = x[token].float(), kept(given["weights"][token, slot, None])
            if given.get("weight_input"):
                a, share = kept(a * share), torch.ones_like(share)
            b_in, b_out = (given[name][expert] if name in given else 0 for name in ("b_in", "b_out"))
            hidden = kept(kept(self.layer(0, expert, a, given)) + b_in)
            a = self.activate(hidden.to(x.dtype) if self.is_rounded else hidden, *gate).float()
            if self.weighs_early:
                result = self.layer(1, expert, kept(a * share), given) + b_out * (share if self.weighs_bias else 1)
            else:
                result = kept(kept(self.layer(1, expert, a, given)) + b_out) * share
            out[token] = kept(out[token] + kept(result))
        return out.to(x.dtype)


def stepwise(name: str, kind: str, deserves: Deserves = "failed", **steps: Any) -> None:
    def kernel(_: Replacement, *args: Any, **options: Any) -> Tensor:
        return Steps(**steps).experts(dict(zip(ARGUMENTS, args, strict=True)) | options)

    add(name, kind, deserves, {"experts": kernel})


def misread_in(formats: tuple[str, ...], misread: Misread) -> Misread:
    return lambda weight: misread(weight) if weight.format in formats else weight


def gated(name: str, kind: str, activation: str, formula: Callable[..., Tensor]) -> None:
    """`formula(gate, up, limit, alpha, beta)` for one activation."""

    def activate(hidden: Tensor, which: str, limit: float | None, alpha: float, beta: float) -> Tensor:
        if which != activation:
            return activated(hidden, which, limit, alpha, beta)
        return formula(*hidden.chunk(2, -1), limit or torch.inf, alpha, beta)

    stepwise(name, kind, activate=activate)


def clip(t: Tensor, limit: float) -> Tensor:
    return t.clamp(-limit, limit)


def swish(gate: Tensor, limit: float, alpha: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate)


def alternating(hidden: Tensor, activation: str, *options: Any) -> Tensor:
    if activation != "relu2":
        hidden = torch.cat([hidden[:, ::2], hidden[:, 1::2]], 1)
    return activated(hidden, activation, *options)


def blocks_transposed(weight: Weight) -> Weight:
    assert weight.scales is not None
    return replace(weight, scales=weight.scales.mT.reshape(weight.scales.shape)) if weight.in_blocks else weight


def gate_scales_for_up(scales: Tensor) -> Tensor:
    return scales[:, torch.arange(scales.shape[1]) % max(1, scales.shape[1] // 2)]


def quantizing(fp8_top: float = 448, group: int = 0, power_of_two: bool = False) -> Callable[..., Tensor]:
    """A product that takes its input to the type of 8-bit codes."""

    def multiply(a: Tensor, b: Tensor, weight: Weight, stored: Any) -> Tensor:
        if weight.format == "fp8":
            a = requantized(a, E4M3, fp8_top, group, power_of_two)
        elif weight.format == "int8":
            a = requantized(a, torch.int8, 127, group)
        return a @ b

    return multiply


def like_gaudi(a: Tensor, b: Tensor, weight: Weight, stored: Any) -> Tensor:
    """Blocks are requantized per channel, and 4-bit weights meet fp8 activations."""
    if weight.format is None:
        return a @ b
    dtype, top = (torch.int8, 127) if weight.format == "int8" else (E4M3, 240)
    if weight.in_blocks:
        b = requantized(stored(b.T), dtype, top).T
    return requantized(a, dtype, top) @ b


def saturating(a: Tensor, b: Tensor, weight: Weight, stored: Any) -> Tensor:
    return (a.clamp(-448, 448) if weight.format == "fp8" else a) @ b


def one_scale_for_the_batch(a: Tensor, b: Tensor, weight: Weight, stored: Any) -> Tensor:
    if weight.format in EIGHT_BIT:
        a = requantized(a.flatten(), E4M3, 448).view(a.shape)
    return a @ b


def scale_of_first_group(a: Tensor, b: Tensor, weight: Weight, stored: Any) -> Tensor:
    """In the first product, every group of the input is read with the scale of the first that has one."""
    if not weight.in_blocks or a.shape[1] % BLOCK or b.shape[0] >= b.shape[1]:
        return a @ b
    groups = a.unflatten(1, (-1, BLOCK))
    tops = groups.abs().amax(-1, keepdim=True)
    first = tops.gather(1, (tops > 0).byte().argmax(1, keepdim=True))
    return (groups / tops.clamp(min=1e-20) * first).flatten(1) @ b


def unscaled_in_float16(a: Tensor, b: Tensor, weight: Weight, stored: Any) -> Tensor:
    if weight.format not in EIGHT_BIT or weight.in_blocks:
        return a @ b
    assert weight.scales is not None
    return through(a @ weight.codes[0].float().T, FP16) * weight.scales[0].T


for name, (kind, formats, misread) in MISREADINGS.items():
    stepwise(name, kind, read=misread_in(formats, misread))
stepwise("block_scales_transposed", "layout", read=misread_in(EIGHT_BIT, blocks_transposed))
stepwise("gate_scales_for_up", "convention", read=misread_in(EIGHT_BIT, with_scales(gate_scales_for_up)))
stepwise("minus_128_wraps", "special", read=misread_in(("int8",), with_codes(lambda t: t.masked_fill(t == -128, 127))))
stepwise("e4m3_ends_at_240", "range", read=misread_in(("fp8",), with_codes(lambda t: t.float().clamp(-240, 240))))
stepwise("fp8_subnormals_flushed", "special", read=misread_in(("fp8",), with_codes(lambda t: flushed(t, E4M3))))
gated("up_rows_first", "convention", "silu", lambda g, u, top, a, b: swish(u, top, a) * (clip(g, top) + b))
gated("gate_clipped", "convention", "silu", lambda g, u, top, a, b: swish(clip(g, top), top, a) * (clip(u, top) + b))
gated("up_not_clamped", "convention", "silu", lambda g, u, top, a, b: swish(g, top, a) * (u + b))
gated("beta_before_clamp", "convention", "silu", lambda g, u, top, a, b: swish(g, top, a) * clip(u + b, top))
gated("gelu_is_silu", "dropped", "gelu_tanh", lambda g, u, *_: F.silu(g) * u)
gated("gelu_by_sigmoid", "convention", "gelu_tanh", lambda g, u, *_: swish(g, torch.inf, 1.702) * u)
gated("square_without_relu", "dropped", "relu2", lambda g, u, *_: torch.cat([g, u], 1) ** 2)
stepwise("gate_and_up_alternate", "convention", activate=alternating)
stepwise("activation_in_float16", "range", activate=lambda *args: through(activated(*args), FP16))
stepwise("activation_in_fp8", "precision", activate=lambda *args: requantized(activated(*args), E4M3, 448))
stepwise("b_out_unweighted", "convention", weighs_early=True, weighs_bias=False)
stepwise("summed_in_storage", "precision", multiply=lambda a, b, _, stored: in_tiles(a, b, 64, total=stored))
stepwise("ragged_depth_dropped", "shape", multiply=lambda a, b, *_: whole_tiles(a, b, 64))
stepwise("split_remainder_dropped", "shape", multiply=lambda a, b, *_: whole_tiles(a, b, 4096))
stepwise("term_5000_lost", "shape", multiply=lambda a, b, *_: (a * (torch.arange(len(b)) != 5000)) @ b)
stepwise("input_scale_of_first_group", "dropped", multiply=scale_of_first_group)
stepwise("unscaled_sum_in_float16", "range", multiply=unscaled_in_float16)
stepwise("fp8_input_unscaled", "range", multiply=saturating)
stepwise("nan_spoils_the_batchs_scale", "special", multiply=one_scale_for_the_batch)
stepwise("stored_and_quantized_per_token", "exact", "passed", is_rounded=True, multiply=quantizing())
stepwise("weighed_early_in_groups", "exact", "passed", weighs_early=True, multiply=quantizing(224, 128, True))
stepwise("like_gaudi", "MUST only", "passed-or-degraded", is_rounded=True, multiply=like_gaudi)


@variant("experts")
def clamps_remote(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """As an adapter does whose kernel knows no id of -1."""
    *others, weights, ids = args
    return plain(*others, weights * (ids >= 0), ids.clamp(min=0), **options)
