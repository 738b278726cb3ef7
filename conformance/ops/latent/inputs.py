"""Calls of latent attention and of the indexer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.ops.attention import pages
from conformance.ops.attention.inputs import totals
from conformance.ops.attention.pages import STALE_KEY, STALE_VALUE
from conformance.ops.attention.scores import LOUD, RECIPES, Batch, lopsided, places, scattered
from conformance.ops.declaration import Call, check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32
from conformance.oracle.tensors import Sparse, bits

#: The recipes whose keys serve as values too. Each of the others needs channels of its own for its values.
KEYS_ALONE = ("normal", "peaked", "loud-q", "loud-k", "extreme-q", "extreme-k")
#: The channels that those others then have for their scores.
SCORING = 64
#: A prime, so that its multiples visit every position of any sequence once.
STRIDE = 1_299_709
#: A prime number of blocks of 64, for `stretched`.
KEYS_TO_STRETCH = 61 * 64


def folded(draw: Draw, recipe: str, batch: Batch, value_size: int) -> tuple[Tensor, Tensor, Tensor, float]:
    """One of attention's recipes with its keys and values in one row. Gives q, the rows, a stale row and the scale."""
    if recipe == "terms" or recipe in KEYS_ALONE:
        # With `terms` a score has few terms and a tight bound, so that every channel of a key counts.
        q, k, _, scale = lopsided(draw, batch, 1.0) if recipe == "terms" else RECIPES[recipe](draw, batch)
        return q, k, torch.full([batch.head], STALE_KEY), scale
    # Spread over the row from its end, so that both the latent and the rotated part steer the scores.
    scoring = batch.head - 1 - torch.arange(SCORING) * (batch.head // SCORING)
    is_value = (torch.arange(batch.head) < value_size).index_fill(0, scoring, False)
    width = int(is_value.sum())
    wide_q, k, v, scale = RECIPES[recipe](draw, replace(batch, head=width))
    # The recipe's few channels of q wrap around the scoring ones.
    q = torch.zeros(batch.q_shape, dtype=batch.dtype)
    q.index_add_(2, scoring[torch.arange(width) % SCORING], wide_q)
    # Each channel of a row has its source in v, in the first channels of k, or else in the next, which no query reads.
    joined = bits(torch.cat([v, k[..., : SCORING + 1]], -1)).numpy()
    source = torch.full([batch.head], width + SCORING)
    source[is_value] = torch.arange(width)
    source[scoring] = width + torch.arange(SCORING)
    rows = torch.from_numpy(joined.take(source.numpy(), -1)).view(batch.dtype)  # Several times quicker than torch.
    stale_row = torch.full([batch.head], STALE_VALUE).index_fill(0, scoring, 0.0)
    return q, rows, stale_row, scale


def in_pages(
    draw: Draw, rows: Tensor, lengths: Tensor, stale: Tensor, block: int, blocks: int | None = None, prefix: int = 0
) -> dict[str, Any]:
    """The cache, table and lengths that hold these keys. A cache of so many `blocks` is only reserved."""
    needed = pages.blocks_needed(lengths, block)
    used = int(needed.sum())
    count = blocks or used + 3
    ids = pages.spread(draw, used + 1, count)
    # The stale block is a middling one, so that the cache's last block is live.
    stale_id = ids.median()
    table = pages.block_table(ids[ids != stale_id], stale_id, needed)
    held = ids.sort().values if blocks else torch.arange(count)
    content = stale.to(rows.dtype).repeat(len(held), block, 1)
    content.flatten(0, 1).index_copy_(0, pages.slots(table, lengths, block, held), rows)
    cache = Sparse(blocks, held, content, None) if blocks else content
    return {"cache": cache, "block_table": pages.with_shared_prefix(table, prefix), "seq_lens": lengths.int()}


def choose(draw: Draw, positions: Tensor, ends: Tensor, count: int, padding: str) -> Tensor:
    """`count` distinct indices, in no order, for each of the queries at these positions.

    With the padding at the `end` they are as top-k leaves them. `mixed` has it anywhere, in whole tiles too, and
    names hidden positions up to `ends`.
    """
    check_recipe(padding, "end", "mixed")
    token, column = torch.arange(len(positions))[:, None], torch.arange(count)
    span = (positions + 1 if padding == "end" else ends).clamp(min=1)[:, None]
    # In turn, a query surely names its own key, the next one, which is hidden or wraps, and the first.
    start = torch.where(token % 3 == 2, 0, positions[:, None] + token % 3)
    indices = ((start + column * STRIDE) % span).masked_fill(column >= span, -1)
    if padding == "mixed":
        is_dropped = (draw.integers(indices.shape, 4) == 0) & (column > 0)
        indices = indices.masked_fill(is_dropped, -1)[:, draw.permutation(count)]
        indices[3::4, : count // 2] = -1
    return indices.int()


def make_loud(q: Tensor, rows: Tensor, stale: Tensor, batch: Batch, indices: Tensor | None) -> None:
    """Give every key a huge score wherever it is hidden, in one channel for each query of a sequence."""
    width = int(batch.queries.max())
    q[..., -width:] = rows[:, -width:] = 0.0
    stale[-width:] = LOUD
    token = 0
    for keys, queries in zip(rows.split(batch.keys.tolist()), batch.queries.tolist(), strict=True):
        position = torch.arange(len(keys))
        for number in range(queries):
            is_hidden = position > len(keys) - queries + number
            if indices is not None:
                is_hidden |= ~torch.isin(position, indices[token])
            channel = -1 - number
            q[token, :, channel] = keys[is_hidden, channel] = LOUD
            token += 1


def latent(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    keys: Sequence[int] = (70, 1, 129),
    queries: Sequence[int] | None = None,
    heads: int = 4,
    head: tuple[int, int] = (576, 512),
    block: int = 64,
    chosen: int | None = None,
    padding: str = "mixed",
    stale: str = "large",
    **paging: int,
) -> Call:
    """`head` has the sizes of a key and of its value. With `chosen`, each query has so many indices."""
    check_recipe(stale, "large", "loud", "nan", "live")
    lengths = torch.tensor(keys, dtype=torch.int64)
    counts = torch.ones_like(lengths) if queries is None else torch.tensor(queries, dtype=torch.int64)
    key_size, value_size = head
    batch = Batch(dtype, counts, lengths, heads, kv_heads=1, head=key_size)
    q, rows, stale_row, scale = folded(draw, recipe, batch, value_size)
    rows = rows[:, 0]
    options: dict[str, Any] = {}
    if queries is not None:
        options["cu_seqlens_q"] = totals(queries)
    if chosen:
        own_length = lengths.repeat_interleave(counts)
        positions = own_length - counts.repeat_interleave(counts) + places(counts)
        options["indices"] = choose(draw, positions, own_length + min(block, 3), chosen, padding)
    if stale == "loud":
        make_loud(q, rows, stale_row, batch, options.get("indices"))
        scale = 1.0
    elif stale == "nan":
        stale_row = stale_row * math.nan
    elif stale == "live":  # At the ends of the score range, no other key is within the contract.
        stale_row = rows[0]
    args = {"q": q} | in_pages(draw, rows, lengths, stale_row, block, **paging)
    return Call("latent_attention", args, {"scale": scale, "value_size": value_size} | options)


def small(draw: Draw, dtype: torch.dtype, turn: int = 0, packed: bool = False, chosen: int | None = None) -> Call:
    """`turn` 1 has the same shapes with other lengths and scale."""
    keys, queries = ([19, 12], [4, 1]) if turn else ([20, 9], [2, 3])
    call = latent(draw, dtype, "terms", keys, queries if packed else None, block=16, chosen=chosen)
    return call.given(scale=call["scale"] * (1 + turn / 2))


def stretched(call: Call, length: int) -> Call:
    """One sequence of whole blocks, repeated to this length. With a prime number of them, any wrap changes the key."""
    block = call["cache"].shape[1]
    blocks = call["block_table"][:, : int(call["seq_lens"]) // block]
    table = blocks[:, torch.arange(length // block + 1) % blocks.shape[1]]
    return call.given(block_table=table, seq_lens=torch.tensor([length], dtype=torch.int32))


def with_nan_padding(call: Call) -> Call:
    """As in a captured batch: the sequences without a key have queries of NaN."""
    is_padding = call["seq_lens"] == 0
    if "cu_seqlens_q" in call.kwargs:
        is_padding = is_padding.repeat_interleave(call["cu_seqlens_q"].diff())
    return call.given(q=call["q"].masked_fill(is_padding[:, None, None], math.nan))


def indexer(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "terms",
    keys: Sequence[int] = (70, 1, 129),
    heads: int = 64,
    head: int = 128,
    block: int = 64,
    stale: float = STALE_VALUE,
    **paging: int,
) -> Call:
    """With `terms`, a key has three channels and meets a few heads, so that every head and channel counts."""
    check_recipe(recipe, "terms", "normal", "positive", "swamp", "loud", "extreme")
    lengths = torch.tensor(keys, dtype=torch.int64)
    q_shape, k_shape = (len(keys), heads, head), (sum(keys), head)
    weights = draw.signed(q_shape[:2], FP32, 0.05, 0.2)
    if recipe == "normal":
        q, rows = draw.normal(q_shape, dtype), draw.normal(k_shape, dtype)
    elif recipe in ("positive", "swamp"):
        q, rows = draw.uniform(q_shape, dtype, 1, 2), draw.uniform(k_shape, dtype, 1, 2)
        weights = weights.abs()
        if recipe == "swamp":  # A narrow sum over the heads stops growing after the first.
            weights[:, 0] = 2.0
            weights[:, 1:] = 2.0**-9
    else:
        is_read = (torch.arange(heads)[:, None] + torch.arange(head)) % min(heads, 16) == 0
        q = draw.signed(q_shape, dtype) * is_read
        channels = draw.integers((sum(keys), 1 if recipe == "loud" else 3), head)
        rows = scattered(k_shape, channels, draw.signed(channels.shape, dtype))
    if recipe == "loud":  # Dot products of nearly 10^5, or of what float16 holds, since they are multiplied again.
        q, rows = q * 4096, rows * (3.5 if dtype == torch.float16 else 6)
    elif recipe == "extreme":
        size = 2.0**14 if dtype == torch.float16 else 2.0**50
        q, rows = q * size, rows * size
    args = {"q": q, "weights": weights} | in_pages(draw, rows, lengths, torch.full([head], stale), block, **paging)
    return Call("index_scores", args)


def small_indexer(draw: Draw, dtype: torch.dtype, turn: int = 0) -> Call:
    return indexer(draw, dtype, keys=[71, 25] if turn else [70, 40], heads=16, stale=STALE_KEY)
