"""A decoder's dummy weights, and how ranks share them.

The weights keep the limit for logits small and each op's bound sharp:

- A router reads 8 channels that only the embedding writes. They are positive for a token's two experts and negative for
  the others. No norm changes a sign, so no rounding flips a choice. Close choices are left to the `moe` area.
- Each output of an expert has four terms.
- A positive bias in the convolution makes queries lean toward keys, so that no head's output cancels before its norm.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from conformance.models.decoder.inputs import Shape, Weights
from conformance.models.decoder.sizes import (
    CONV_CHANNELS,
    EXPERT_WIDTH,
    EXPERTS,
    GROUPS,
    INNER,
    LATENT,
    LATENT_HEAD,
    LATENT_ROTARY,
    STATE,
    TAPS,
    TOP_K,
)
from conformance.oracle.draw import Draw

#: An expert's output has a term from one in so many of its channels. On dense weights, its bound hides every fault.
THINNING = 32


@dataclass(frozen=True)
class Parameter:
    """A dummy weight: uniform within `middle` plus or minus `reach`."""

    shape: tuple[int, ...]
    reach: float
    middle: float = 0.0
    axis: int | None = None  #: Along which the ranks split it.
    fused: Sequence[int] = ()  #: The sizes of its parts along that axis, where each part is split.

    @property
    def limits(self) -> tuple[float, float]:
        return self.middle - self.reach, self.middle + self.reach


def gain(width: int) -> Parameter:
    return Parameter((width,), 0.5, 1.0)


def neutral(terms: int) -> float:
    """The reach at which a sum of so many weighted terms keeps the size of one."""
    return float((3 / terms) ** 0.5)


def matrix(*shape: int) -> Parameter:
    return Parameter(shape, neutral(shape[-1]))


def of_attention(shape: Shape, world: int) -> dict[str, Parameter]:
    qkv = shape.share(world).qkv
    return {
        "qkv_proj": Parameter((sum(qkv), shape.hidden), neutral(shape.hidden), axis=0, fused=qkv),
        # Attention averages its values, so this one is larger, to make attention count in the logits.
        "o_proj": Parameter((shape.hidden, qkv[0]), 2 * neutral(shape.qkv[0]), axis=1),
    }


def of_latent(shape: Shape) -> dict[str, Parameter]:
    heads = shape.heads[0]
    return {
        "q_proj": matrix(heads * (LATENT_HEAD + LATENT_ROTARY), shape.hidden),
        "kv_a_proj": matrix(LATENT + LATENT_ROTARY, shape.hidden),
        "kv_a_norm": gain(LATENT),
        "kv_b_proj": matrix(heads * 2 * LATENT_HEAD, LATENT),
        "o_proj": Parameter((shape.hidden, heads * LATENT_HEAD), 2 * neutral(heads * LATENT_HEAD)),
    }


def of_recurrence(shape: Shape) -> dict[str, Parameter]:
    return {
        "in_proj": matrix(sum(shape.recurrent_inputs), shape.hidden),
        "conv": matrix(CONV_CHANNELS, TAPS),
        # It makes queries lean toward keys. Otherwise an output may cancel, and the norm then magnifies its error.
        "conv_bias": Parameter((CONV_CHANNELS,), 0.5, 0.75),
        "gated_norm": gain(STATE if shape.mixer == "delta" else INNER),
        "o_proj": matrix(shape.hidden, INNER),
    }


def of_layer(shape: Shape, world: int, mixer: str) -> dict[str, Parameter]:
    """Each is seeded by its place in this order."""
    hidden, inner = shape.hidden, shape.intermediate // world
    qkv = shape.share(world).qkv
    layer = {"input_norm": gain(hidden)}
    if mixer == "attention":
        layer |= of_attention(shape, world)
    elif mixer == "latent":
        layer |= of_latent(shape)
    else:
        layer |= of_recurrence(shape)
    layer |= {
        "post_attention_norm": gain(hidden),
        "gate_up_proj": Parameter((2 * inner, hidden), neutral(hidden), axis=0, fused=[inner, inner]),
        "down_proj": Parameter((hidden, inner), neutral(shape.intermediate), axis=1),
    }
    if mixer == "attention" and shape.qkv_bias:
        layer["qkv_bias"] = Parameter((sum(qkv),), 0.5, axis=0, fused=qkv)
    if mixer == "attention" and shape.qk_norm:
        layer |= {"q_norm": gain(shape.head), "k_norm": gain(shape.head)}
    if shape.mlp == "experts":
        layer["w_in"] = matrix(EXPERTS, 2 * EXPERT_WIDTH, hidden)
        layer["w_out"] = Parameter((EXPERTS, hidden, EXPERT_WIDTH), neutral(EXPERT_WIDTH // THINNING))
    return layer


def parameters(shape: Shape, world: int) -> dict[str, Parameter]:
    """One rank's. Engines' dummy range of 1e-3 would make attention flat, so these keep activations near size 1."""
    if world > 1 and not shape.is_llama:
        raise ValueError("only a decoder of attention and dense layers is split over ranks")
    wanted = {"embedding": Parameter((shape.vocabulary, shape.hidden), 1.5)}
    for number, mixer in enumerate(shape.mixers):
        wanted |= {f"{number}.{name}": value for name, value in of_layer(shape, world, mixer).items()}
    lm_head = Parameter((shape.vocabulary // world, shape.hidden), neutral(shape.hidden), axis=0)
    return wanted | {"final_norm": gain(shape.hidden), "lm_head": lm_head}


def with_routers(draw: Draw, shape: Shape, loaded: Weights) -> Weights:
    """The same with thinned experts, and with routers whose choice no rounding can flip.

    A router reads the first channels, one for each expert, which only the embedding writes. A token is positive in
    those of its experts, which share a group, and negative in the others. No norm changes a sign.
    """
    weights = {name: t.clone() for name, t in loaded.items()}
    size = EXPERTS // GROUPS
    group = draw.integers([shape.vocabulary, 1], GROUPS)
    shuffled = draw.raw([shape.vocabulary, size], torch.int64).argsort(stable=True)
    chosen = group * size + shuffled[:, :TOP_K]
    signs = torch.full((shape.vocabulary, EXPERTS), -1).scatter_(1, chosen, 1)
    weights["embedding"][:, :EXPERTS] = signs * draw.uniform(signs.shape, shape.dtype, 1, 2)
    is_term = (torch.arange(shape.hidden)[:, None] - torch.arange(EXPERT_WIDTH)) % THINNING == 0
    for number in range(shape.layers):
        # From layer to layer, a token moves on by one group.
        weights[f"{number}.router"] = 2 * torch.eye(EXPERTS, shape.hidden, dtype=shape.dtype).roll(number * size, 0)
        weights[f"{number}.w_out"].masked_fill_(~is_term, 0)
        for name in ("o_proj", "down_proj", "w_out"):
            weights[f"{number}.{name}"][..., :EXPERTS, :] = 0
    return weights


def joined(shape: Shape, shares: list[Weights]) -> Weights:
    """The whole model that the ranks' shares make."""
    whole = dict(shares[0])
    for name, parameter in parameters(shape, len(shares)).items():
        if (axis := parameter.axis) is not None:
            sizes = list(parameter.fused or [parameter.shape[axis]])
            parts = [share[name].split(sizes, axis) for share in shares]
            whole[name] = torch.cat([piece for pieces in zip(*parts, strict=True) for piece in pieces], axis)
    return whole
