"""Calls of latent attention and of the indexer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.ops.attention import scores
from conformance.ops.attention.inputs import STALE_KEY, STALE_VALUE, block_table, near_blocks, totals
from conformance.ops.attention.scores import LOUD, RECIPES, Batch, places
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


def folded(draw: Draw, recipe: str, batch: Batch, value_size: int) -> tuple[Tensor, Tensor, Tensor, float]:
    """One of attention's recipes with its keys and values in one row. Gives q, the rows, a stale row and the scale."""
    if recipe == "terms" or recipe in KEYS_ALONE:
        # With `terms` a score has few terms and a tight bound, so that every channel of a key counts.
        q, k, _, scale = scores.lopsided(draw, batch, 1.0) if recipe == "terms" else RECIPES[recipe](draw, batch)
        return q, k, torch.full([batch.head], STALE_KEY), scale
    # Spread over the row from its end, so that both the latent and the rotated part steer the scores.
    scoring = batch.head - 1 - torch.arange(SCORING) * (batch.head // SCORING)
    is_value = (torch.arange(batch.head) < value_size).index_fill(0, scoring, False)
    width = int(is_value.sum())
    wide_q, k, v, scale = RECIPES[recipe](draw, replace(batch, head=width))
    q = torch.zeros(batch.q_shape, dtype=batch.dtype).index_add_(2, scoring[torch.arange(width) % SCORING], wide_q)
    # Channels that are neither take the next ones of k, which no query reads.
    source = torch.full([batch.head], width + SCORING)
    source[is_value], source[scoring] = torch.arange(width), width + torch.arange(SCORING)
    joined = bits(torch.cat([v, k[..., : SCORING + 1]], -1)).numpy()
    rows = torch.from_numpy(joined.take(source.numpy(), -1)).view(batch.dtype)  # Several times quicker than torch.
    return q, rows, torch.full([batch.head], STALE_VALUE).index_fill(0, scoring, 0.0), scale


def pages(
    draw: Draw, rows: Tensor, lengths: Tensor, stale: Tensor, block: int, blocks: int | None = None, prefix: int = 0
) -> dict[str, Any]:
    """The cache, table and lengths that hold these keys. A cache of so many `blocks` is only reserved."""
    needed = (lengths + block - 1) // block
    count = blocks or int(needed.sum()) + 3
    ids, _ = near_blocks(draw, int(needed.sum()), count, block * rows.shape[1], spare_entry=True)
    table = block_table(ids, needed, spare_entry=True)
    held = ids.sort().values if blocks else torch.arange(count)
    content = stale.to(rows.dtype).repeat(len(held) * block, 1)
    owner, position = torch.arange(len(lengths)).repeat_interleave(lengths), places(lengths)
    content.index_copy_(0, torch.searchsorted(held, table[owner, position // block]) * block + position % block, rows)
    content = content.unflatten(0, (-1, block))
    table[1:, :prefix] = table[:1, :prefix]
    cache = Sparse(blocks, held, content, None) if blocks else content
    return {"cache": cache, "block_table": table.int(), "seq_lens": lengths.int()}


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
    q[..., -width:], rows[:, -width:], stale[-width:] = 0.0, 0.0, LOUD
    sequences = rows.split(batch.keys.tolist())
    owners = torch.arange(len(sequences)).repeat_interleave(batch.queries)
    for token, (owner, turn) in enumerate(zip(owners.tolist(), places(batch.queries).tolist(), strict=True)):
        key = torch.arange(len(sequences[owner]))
        is_hidden = key > len(key) - batch.queries[owner] + turn
        if indices is not None:
            is_hidden |= ~torch.isin(key, indices[token])
        q[token, :, -1 - turn], sequences[owner][is_hidden, -1 - turn] = LOUD, LOUD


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
    batch = Batch(dtype, counts, lengths, heads, 1, head[0])
    q, rows, unused, scale = folded(draw, recipe, batch, head[1])
    rows = rows[:, 0]
    options: dict[str, Any] = {}
    if queries is not None:
        options["cu_seqlens_q"] = totals(queries)
    if chosen:
        own_length = lengths.repeat_interleave(counts)
        positions = own_length - counts.repeat_interleave(counts) + places(counts)
        options["indices"] = choose(draw, positions, own_length + min(block, 3), chosen, padding)
    if stale == "loud":
        make_loud(q, rows, unused, batch, options.get("indices"))
        scale = 1.0
    elif stale == "nan":
        unused = unused * math.nan
    elif stale == "live":  # At the ends of the score range, no other key is within the contract.
        unused = rows[0]
    args = {"q": q} | pages(draw, rows, lengths, unused, block, **paging)
    return Call("latent_attention", args, {"scale": scale, "value_size": head[1]} | options)


def small(draw: Draw, dtype: torch.dtype, turn: int = 0, packed: bool = False, chosen: int | None = None) -> Call:
    """Another `turn` has the same shapes with other lengths and scale."""
    queries = [[2, 3], [4, 1]][turn] if packed else None
    call = latent(draw, dtype, "terms", [[20, 9], [19, 12]][turn], queries, block=16, chosen=chosen)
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
        q, rows, weights = draw.uniform(q_shape, dtype, 1, 2), draw.uniform(k_shape, dtype, 1, 2), weights.abs()
        if recipe == "swamp":  # A narrow sum over the heads stops growing after the first.
            weights = torch.full_like(weights, 2.0**-9).index_fill(1, torch.tensor([0]), 2.0)
    else:
        turn = min(heads, 16)
        q = draw.signed(q_shape, dtype) * ((torch.arange(heads)[:, None] + torch.arange(head)) % turn == 0)
        channels = draw.integers((sum(keys), 1 if recipe == "loud" else 3), head)
        rows = torch.zeros(k_shape, dtype=dtype).scatter_(1, channels, draw.signed(channels.shape, dtype))
    if recipe == "loud":  # Dot products of nearly 10^5, or of what float16 holds, since they are multiplied again.
        q, rows = q * 4096, rows * (3.5 if dtype == torch.float16 else 6)
    elif recipe == "extreme":
        size = 2.0**14 if dtype == torch.float16 else 2.0**50
        q, rows = q * size, rows * size
    args = {"q": q, "weights": weights} | pages(draw, rows, lengths, torch.full([head], stale), block, **paging)
    return Call("index_scores", args)


def small_indexer(draw: Draw, dtype: torch.dtype, turn: int = 0) -> Call:
    return indexer(draw, dtype, keys=[[70, 40], [71, 25]][turn], heads=16, stale=STALE_KEY)
