"""A small decoder's shape, and a ragged batch as an engine schedules it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.ops.attention.inputs import totals
from conformance.oracle.draw import Draw

Weights = dict[str, Tensor]

BLOCK = 128
#: The first crosses into a new block while it decodes, and the last while it prefills. All are even, so that both
#: chunks have the same shapes: some devices compile each shape anew.
PROMPTS, DECODED = (126, 4, 140), 3
#: What the cache holds at first. Reading it by mistake shows, and the contract lets a kernel rely on its size.
STALE = 50.0


@dataclass(frozen=True)
class Shape:
    """A Llama-like decoder. The defaults are sizes that every vendor serves, on one card or two."""

    dtype: torch.dtype
    layers: int = 2
    hidden: int = 256
    intermediate: int = 512
    vocabulary: int = 512
    heads: tuple[int, int] = (4, 2)
    head: int = 128
    rotary: int | None = None
    window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    eps: float = 1e-5
    theta: float = 1e4

    def share(self, world: int) -> "Shape":
        """The same with one rank's heads."""
        return replace(self, heads=(self.heads[0] // world, self.heads[1] // world))

    @property
    def qkv(self) -> list[int]:
        return [count * self.head for count in (*self.heads, self.heads[1])]

    def tables(self, positions: int) -> tuple[Tensor, Tensor]:
        half = (self.rotary or self.head) // 2
        angle = torch.arange(positions).double()[:, None] * self.theta ** (-torch.arange(half).double() / half)
        return angle.cos().to(self.dtype), angle.sin().to(self.dtype)


@dataclass(frozen=True)
class Parameter:
    """A dummy weight: uniform within `middle` plus or minus `reach`."""

    shape: tuple[int, ...]
    reach: float
    middle: float = 0.0
    axis: int | None = None  #: Along which the ranks split it.
    fused: Sequence[int] = ()  #: The sizes of its parts along that axis, where each part is split.


def parameters(shape: Shape, world: int) -> dict[str, Parameter]:
    """One rank's. Engines' dummy range of 1e-3 would make attention flat, so these keep activations near size 1."""
    hidden, inner, qkv = shape.hidden, shape.intermediate // world, shape.share(world).qkv
    reach = (3 / hidden) ** 0.5

    def gain(width: int) -> Parameter:
        return Parameter((width,), 0.5, 1.0)

    layer = {
        "input_norm": gain(hidden),
        "qkv_proj": Parameter((sum(qkv), hidden), reach, axis=0, fused=qkv),
        # Attention averages its values, so this one is larger, to make attention count in the logits.
        "o_proj": Parameter((hidden, qkv[0]), 2 * (3 / shape.qkv[0]) ** 0.5, axis=1),
        "post_attention_norm": gain(hidden),
        "gate_up_proj": Parameter((2 * inner, hidden), reach, axis=0, fused=[inner, inner]),
        "down_proj": Parameter((hidden, inner), (3 / shape.intermediate) ** 0.5, axis=1),
    }
    if shape.qkv_bias:
        layer["qkv_bias"] = Parameter((sum(qkv),), 0.5, axis=0, fused=qkv)
    if shape.qk_norm:
        layer |= {"q_norm": gain(shape.head), "k_norm": gain(shape.head)}
    return {
        "embedding": Parameter((shape.vocabulary, hidden), 1.5),
        **{f"{number}.{name}": value for number in range(shape.layers) for name, value in layer.items()},
        "final_norm": gain(hidden),
        "lm_head": Parameter((shape.vocabulary // world, hidden), reach, axis=0),
    }


def joined(shape: Shape, shares: list[Weights]) -> Weights:
    """The whole model that the ranks' shares make."""
    whole = dict(shares[0])
    for name, parameter in parameters(shape, len(shares)).items():
        if (axis := parameter.axis) is not None:
            sizes = list(parameter.fused or [parameter.shape[axis]])
            parts = [share[name].split(sizes, axis) for share in shares]
            whole[name] = torch.cat([piece for pieces in zip(*parts, strict=True) for piece in pieces], axis)
    return whole


@dataclass(frozen=True)
class Step:
    """One forward pass."""

    name: str
    rows: Tensor  #: Where its tokens stand when all sequences are laid end to end.
    inputs: dict[str, Tensor]


@dataclass(frozen=True)
class Job:
    shape: Shape
    sequences: list[Tensor]
    steps: list[Step]
    blocks: int

    def state(self, world: int) -> Weights:
        """What a rank holds besides its weights, before the first step."""
        shape = self.shape.share(world)
        cache = torch.full((self.blocks, BLOCK, shape.heads[1], shape.head), STALE, dtype=shape.dtype)
        cos, sin = shape.tables(max(map(len, self.sequences)))
        caches = {f"{layer}.{name}_cache": cache for layer in range(shape.layers) for name in "kv"}
        return {"cos": cos, "sin": sin} | caches


def schedule(draw: Draw, shape: Shape, sequences: list[Tensor]) -> Job:
    """All tokens in one prefill; then again, as two chunks and `DECODED` steps through the paged cache.

    The tokens to decode are given, not sampled, so that both ways and the reference see the same ones.
    """
    lengths = torch.tensor([len(tokens) for tokens in sequences])
    starts, width = lengths.cumsum(0) - lengths, math.ceil(int(lengths.max()) / BLOCK)
    # Block 0 stays unused, as engines keep it for padding.
    table = 1 + draw.permutation(len(lengths) * width).view(-1, width)

    def places(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        owner = torch.arange(len(lengths)).repeat_interleave(last - first)
        position = torch.cat([torch.arange(a, b) for a, b in zip(first.tolist(), last.tolist(), strict=True)])
        slots = table[owner, position // BLOCK] * BLOCK + position % BLOCK
        return starts[owner] + position, position, slots.int()

    def step(name: str, first: Tensor, last: Tensor) -> Step:
        rows, positions, slots = places(first, last)
        inputs = {"tokens": torch.cat(sequences)[rows].int(), "positions": positions}
        if last is not lengths:  # The one-shot prefill uses no cache.
            inputs["slots"] = slots
        if name.startswith("decode"):
            return Step(name, rows, inputs | {"block_table": table.int(), "seq_lens": last.int()})
        inputs |= {"cu_seqlens_q": totals((last - first).tolist()), "cu_seqlens_k": totals(last.tolist())}
        if first.any():
            _, _, inputs["context"] = places(0 * first, last)
        return Step(name, rows, inputs)

    prompts = lengths - DECODED
    steps = [
        step("one-shot prefill", 0 * lengths, lengths),
        step("prefill chunk 1", 0 * lengths, prompts // 2),
        step("prefill chunk 2", prompts // 2, prompts),
        *(step(f"decode step {turn + 1}", prompts + turn, prompts + turn + 1) for turn in range(DECODED)),
    ]
    return Job(shape, sequences, steps, table.numel() + 1)


def typical(draw: Draw, shape: Shape) -> Job:
    return schedule(draw, shape, [draw.integers([length + DECODED], shape.vocabulary) for length in PROMPTS])
