"""Dense, packed and paged attention, the merge of two results, and the write that fills the cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from conformance.ops.attention import cache, inputs, merge, reference
from conformance.ops.declaration import Argument, Indices, Lengths, Mask, Op, Totals, Values
from conformance.oracle.grids import E4M3
from conformance.oracle.sizes import DRAFTS

#: Engines keep tokens before heads and heads before tokens, and pass the one as a view of the other.
EITHER_ORDER = ["permuted"]
CACHE = Values("n s Hkv d", served_as=EITHER_ORDER)
SINKS = Values("Hkv*G")
SOFTMAX_OPTIONS: dict[str, dict[str, Any]] = {"softcap": {"softcap": 1.5}, "sinks": {"sinks": True}}
#: The two scales come together, so each stands for one kind of cache.
SCALES = {"k_scale": {"cache": E4M3}, "v_scale": {"cache": torch.int8}}


def form(name: str, arguments: dict[str, Argument], bias_heads: tuple[int, int], **fields: Any) -> Op:
    """One of the three forms of attention. `bias_heads` are enough heads to fill its `bias_sample`."""
    return Op(
        name,
        area="attention",
        arguments=arguments,
        reference=getattr(reference, name),
        sample=partial(inputs.small, op=name),
        other_sample=partial(inputs.small, op=name, turn=1),
        # Few keys, so that outputs spread over many steps of the dtype.
        bias_sample=partial(inputs.single, op=name, recipe="positive", keys=16, heads=bias_heads),
        **fields,
    )


def is_dense_decode(queries: int | None = None, keys: int = 1, **_: object) -> bool:
    """A case that names no `queries` has one for each key."""
    return (queries or keys) <= DRAFTS


def is_paged_decode(queries: int | Sequence[int] | None = None, **_: object) -> bool:
    return bool(np.max(queries or 1) <= DRAFTS)


DENSE = form(
    "attention",
    {
        "q": Values("B Hkv*G Q d", served_as=EITHER_ORDER),
        "k": Values("B Hkv K d", served_as=EITHER_ORDER),
        "v": Values("B Hkv K e", served_as=EITHER_ORDER),
        "mask": Mask("B Hkv*G Q K", served_as=[*EITHER_ORDER, "expanded"]),
        "sinks": SINKS,
    },
    bias_heads=(16, 16),
    options=SOFTMAX_OPTIONS,
    is_decode=is_dense_decode,
    revision=1,
)
PACKED = form(
    "varlen_attention",
    {
        "q": Values("Q Hkv*G d", served_as=EITHER_ORDER),
        "k": Values("K Hkv d", served_as=EITHER_ORDER),
        "v": Values("K Hkv e", served_as=EITHER_ORDER),
        "cu_seqlens_q": Totals("B", of="Q"),
        "cu_seqlens_k": Totals("B", of="K"),
        "sinks": SINKS,
    },
    bias_heads=(16, 16),
    options=SOFTMAX_OPTIONS | {"lse": {"lse": True}},
    outputs_with={"lse": ["out", "lse"]},
    decode=None,
    revision=1,
)
PAGED = form(
    "paged_attention",
    {
        "q": Values("Q Hkv*G d", served_as=EITHER_ORDER),
        "k_cache": CACHE,
        "v_cache": CACHE,
        "block_table": Indices("B m", into="n"),
        "seq_lens": Lengths("B", within="m*s"),
        "sinks": SINKS,
        "cu_seqlens_q": Totals("B", of="Q"),
    },
    bias_heads=(128, 16),
    options=SOFTMAX_OPTIONS | {"cu_seqlens_q": {"queries": (3, 6)}} | SCALES,
    is_decode=is_paged_decode,
    revision=1,
)
FORMS = [DENSE.name, PACKED.name, PAGED.name]
#: The forms that take keys and values as they are, and those that take sequences of several lengths.
UNPAGED, RAGGED = [DENSE.name, PACKED.name], [PACKED.name, PAGED.name]

MERGE = Op(
    "merge_attention",
    area="attention",
    arguments={
        "out_a": Values("T H D", served_as=EITHER_ORDER),
        # FlashAttention gives them heads first.
        "lse_a": Values("T H", served_as=["transposed"]),
        "out_b": Values("T H D", served_as=EITHER_ORDER),
        "lse_b": Values("T H", served_as=["transposed"]),
    },
    outputs=["out", "lse"],
    reference=merge.reference,
    sample=merge.typical,
    bias_sample=partial(merge.typical, tokens=32),
    is_served=lambda head=128, **_: head % 8 == 0,
    revision=1,
)
WRITE = Op(
    "write_kv_cache",
    area="attention",
    arguments={
        "k": Values("T Hkv d", served_as=EITHER_ORDER),
        "v": Values("T Hkv d", served_as=EITHER_ORDER),
        "k_cache": CACHE,
        "v_cache": CACHE,
        "slots": Indices("T", into="n*s"),
    },
    outputs=["k_cache", "v_cache"],
    reference=cache.reference,
    sample=cache.sample,
    options=SCALES,
    rule="cache.write",
    revision=1,
)
