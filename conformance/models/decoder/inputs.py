"""A small decoder's shape, and a ragged batch as an engine schedules it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from conformance.models.decoder.sizes import (
    CONV_CHANNELS,
    EXPERTS,
    GROUPS,
    INNER,
    LATENT,
    LATENT_ROTARY,
    RECURRENT_HEADS,
    STATE,
    TAPS,
    TOP_K,
)
from conformance.ops.attention.inputs import totals
from conformance.oracle.draw import Draw

Weights = dict[str, Tensor]

BLOCK = 128
#: The first crosses into a new block while it decodes, and the last while it prefills. All are even, so that both
#: chunks have the same shapes: some devices compile each shape anew.
PROMPTS, DECODED = (126, 4, 140), 3
#: For the layers whose references cost more. The chunks of the second are shorter than a convolution's state.
SHORT_PROMPTS = (12, 4, 6)
#: A pool of states has one slot more than sequences. The first and the last are live, since stray padding hits those.
SPARE_SLOT = 1
#: What a cache or a state holds at first. Reading it by mistake shows, and a kernel may rely on its size.
STALE = 50.0


@dataclass(frozen=True)
class Shape:
    """A decoder, by default like Llama. The defaults are sizes that every vendor serves, on one card or two."""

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
    #: Beside experts, the dense layer is the shared expert.
    mlp: Literal["dense", "experts"] = "dense"
    #: Recurrent layers take turns with attention. Of the settings of attention, `latent` reads only the query heads.
    mixer: Literal["attention", "latent", "delta", "ssm"] = "attention"

    @property
    def is_llama(self) -> bool:
        return self.mlp == "dense" and self.mixer == "attention"

    @property
    def is_hybrid(self) -> bool:
        return self.mixer in RECURRENT_HEADS

    @property
    def mixers(self) -> list[str]:
        """By layer."""
        return ["attention" if self.is_hybrid and number % 2 else self.mixer for number in range(self.layers)]

    @property
    def recurrent_inputs(self) -> list[int]:
        """The widths of the convolution's input, the norm's gate, and each head's decay and beta, or its step."""
        gates_per_head = 2 if self.mixer == "delta" else 1
        return [CONV_CHANNELS, INNER, gates_per_head * RECURRENT_HEADS[self.mixer]]

    def routing(self, w: Weights) -> dict[str, Any]:
        """The options of `route`: DeepSeek's beside latent attention, and else Qwen's."""
        options: dict[str, Any] = {"top_k": TOP_K, "renormalize": True}
        if self.mixer == "latent":
            options |= {"scoring": "sigmoid", "bias": w["router_bias"], "groups": GROUPS, "top_groups": 1, "scale": 2.5}
        return options

    def constants(self) -> Weights:
        """What every layer has in float32. A state fades over 4 to 30 tokens, so that it counts in the next chunk."""
        if self.mixer == "latent":
            return {"router_bias": (torch.arange(EXPERTS) % 3 - 1) / 64}
        if not self.is_hybrid:
            return {}
        share = torch.arange(1, RECURRENT_HEADS[self.mixer] + 1) / RECURRENT_HEADS[self.mixer]
        if self.mixer == "delta":
            return {"rate": -share / 4}
        return {"rate": torch.full_like(share, 1 / 16), "A": -4 * share, "D": 2 - share}

    def share(self, world: int) -> "Shape":
        """The same with one rank's heads."""
        return replace(self, heads=(self.heads[0] // world, self.heads[1] // world))

    @property
    def qkv(self) -> list[int]:
        """The widths of a token's queries, keys and values."""
        return [count * self.head for count in (*self.heads, self.heads[1])]

    def tables(self, positions: int) -> tuple[Tensor, Tensor]:
        """Rope's cosines and sines."""
        rotary = LATENT_ROTARY if self.mixer == "latent" else self.rotary or self.head
        half = rotary // 2
        frequencies = self.theta ** (-torch.arange(half).double() / half)
        angle = torch.arange(positions).double()[:, None] * frequencies
        return angle.cos().to(self.dtype), angle.sin().to(self.dtype)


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
        cos, sin = shape.tables(max(map(len, self.sequences)))
        held = {"cos": cos, "sin": sin} | shape.constants()
        for number, mixer in enumerate(shape.mixers):
            held |= {f"{number}.{name}": t for name, t in self.pools(shape, mixer).items()}
        return held

    def pools(self, shape: Shape, mixer: str) -> Weights:
        """One layer's caches or states."""
        if mixer in RECURRENT_HEADS:
            slots, heads = len(self.sequences) + 1, RECURRENT_HEADS[mixer]
            return {
                "conv_states": torch.full((slots, TAPS - 1, CONV_CHANNELS), STALE, dtype=shape.dtype),
                "states": torch.full((slots, heads, INNER // heads, STATE), STALE),
            }
        heads, head = shape.heads[1], shape.head
        if mixer == "latent":
            # `write_kv_cache` takes a latent as heads of a size that every kernel serves. No op reads the second cache.
            heads, head = (LATENT + LATENT_ROTARY) // LATENT_ROTARY, LATENT_ROTARY
        cache = torch.full((self.blocks, BLOCK, heads, head), STALE, dtype=shape.dtype)
        return {"k_cache": cache, "v_cache": cache}


def schedule(draw: Draw, shape: Shape, sequences: list[Tensor]) -> Job:
    """All tokens in one prefill; then again, as two chunks and `DECODED` steps through the paged cache.

    The tokens to decode are given, not sampled, so that both ways and the reference see the same ones.
    """
    lengths = torch.tensor([len(tokens) for tokens in sequences])
    starts = lengths.cumsum(0) - lengths
    beginning = torch.zeros_like(lengths)
    width = math.ceil(int(lengths.max()) / BLOCK)
    # Block 0 stays unused, as engines keep it for padding.
    table = 1 + draw.permutation(len(lengths) * width).view(-1, width)
    state_slots = torch.tensor([slot for slot in range(len(lengths), -1, -1) if slot != SPARE_SLOT]).int()

    def places(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The row, position and cache slot of each token from `first` up to `last` in its sequence."""
        owner = torch.arange(len(lengths)).repeat_interleave(last - first)
        position = torch.cat([torch.arange(a, b) for a, b in zip(first.tolist(), last.tolist(), strict=True)])
        slots = table[owner, position // BLOCK] * BLOCK + position % BLOCK
        return starts[owner] + position, position, slots.int()

    def step(name: str, first: Tensor, last: Tensor) -> Step:
        rows, positions, slots = places(first, last)
        inputs = {"tokens": torch.cat(sequences)[rows].int(), "positions": positions}
        if last is not lengths:  # The one-shot prefill uses no cache.
            inputs["slots"] = slots
        if shape.is_hybrid:
            inputs |= {"state_slots": state_slots, "ends": totals((last - first).tolist()), "has_state": first > 0}
        if name.startswith("decode"):
            return Step(name, rows, inputs | {"block_table": table.int(), "seq_lens": last.int()})
        inputs |= {"cu_seqlens_q": totals((last - first).tolist()), "cu_seqlens_k": totals(last.tolist())}
        if first.any():
            _, _, inputs["context"] = places(beginning, last)
        return Step(name, rows, inputs)

    prompts = lengths - DECODED
    steps = [
        step("one-shot prefill", beginning, lengths),
        step("prefill chunk 1", beginning, prompts // 2),
        step("prefill chunk 2", prompts // 2, prompts),
        *(step(f"decode step {turn + 1}", prompts + turn, prompts + turn + 1) for turn in range(DECODED)),
    ]
    return Job(shape, sequences, steps, table.numel() + 1)


def typical(draw: Draw, shape: Shape, prompts: Sequence[int] = ()) -> Job:
    prompts = prompts or (PROMPTS if shape.is_llama else SHORT_PROMPTS)
    return schedule(draw, shape, [draw.integers([length + DECODED], shape.vocabulary) for length in prompts])
