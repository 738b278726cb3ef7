"""Dense, packed and paged attention, and the write that fills the cache."""

from functools import partial

from conformance.ops.attention import cache, inputs, reference
from conformance.ops.declaration import Argument, Indices, Lengths, Mask, Op, Totals, Values

#: Engines keep tokens before heads and heads before tokens, and pass the one as a view of the other.
EITHER_ORDER = ["permuted"]
CACHE = Values("n s Hkv d", served_as=EITHER_ORDER)


def form(name: str, arguments: dict[str, Argument], bias_heads: tuple[int, int], revision: int) -> Op:
    return Op(
        name,
        area="attention",
        arguments=arguments,
        reference=getattr(reference, name),
        sample=partial(inputs.small, op=name),
        other_sample=partial(inputs.small, op=name, turn=1),
        # Few keys, so that outputs spread over many steps of the dtype.
        bias_sample=partial(inputs.single, op=name, recipe="positive", keys=16, heads=bias_heads),
        revision=revision,
    )


DENSE = form(
    "attention",
    {
        "q": Values("B Hkv*G Q d", served_as=EITHER_ORDER),
        "k": Values("B Hkv K d", served_as=EITHER_ORDER),
        "v": Values("B Hkv K d", served_as=EITHER_ORDER),
        "mask": Mask("B Hkv*G Q K", served_as=[*EITHER_ORDER, "expanded"]),
    },
    bias_heads=(16, 16),
    revision=1,
)
PACKED = form(
    "varlen_attention",
    {
        "q": Values("Q Hkv*G d", served_as=EITHER_ORDER),
        "k": Values("K Hkv d", served_as=EITHER_ORDER),
        "v": Values("K Hkv d", served_as=EITHER_ORDER),
        "cu_seqlens_q": Totals("B", of="Q"),
        "cu_seqlens_k": Totals("B", of="K"),
    },
    bias_heads=(16, 16),
    revision=1,
)
PAGED = form(
    "paged_attention",
    {
        "q": Values("B Hkv*G d", served_as=EITHER_ORDER),
        "k_cache": CACHE,
        "v_cache": CACHE,
        "block_table": Indices("B m", into="n"),
        "seq_lens": Lengths("B", within="m*s"),
    },
    bias_heads=(128, 16),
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
    sample=partial(cache.write, tokens=9, block=16, padding="mixed"),
    rule="cache.write",
    revision=1,
)
