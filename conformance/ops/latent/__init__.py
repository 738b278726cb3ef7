"""Latent and sparse attention, and the indexer that scores keys for it."""

from functools import partial

from conformance.ops.declaration import Argument, Indices, Lengths, Op, Totals, Values
from conformance.ops.latent import inputs, reference

PAGES = {
    "cache": Values("n s d"),
    "block_table": Indices("B m", into="n"),
    "seq_lens": Lengths("B", within="m*s"),
}

LATENT = Op(
    "latent_attention",
    area="latent",
    arguments={
        # The product that takes a query into the latent leaves heads before tokens.
        "q": Values("T H d", served_as=["permuted"]),
        **PAGES,
        "cu_seqlens_q": Totals("B", of="T"),
        "indices": Argument("T C"),
    },
    reference=reference.latent_attention,
    sample=inputs.small,
    other_sample=partial(inputs.small, turn=1),
    # Few keys, so that outputs spread over many steps of the dtype.
    bias_sample=partial(inputs.latent, recipe="positive", keys=[16], heads=64),
    options={"cu_seqlens_q": {"packed": True}, "indices": {"chosen": 32}},
    revision=1,
)
INDEXER = Op(
    "index_scores",
    area="latent",
    arguments={"q": Values("B H d"), "weights": Values("B H"), **PAGES},
    reference=reference.index_scores,
    sample=inputs.small_indexer,
    other_sample=partial(inputs.small_indexer, turn=1),
    revision=1,
)
