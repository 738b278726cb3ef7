"""The references of latent attention and the indexer against the specification, written out element by element."""

import math

import pytest
import torch

from conformance.ops import axes
from conformance.ops.latent import inputs
from conformance.oracle.compare import check_close
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FP32
from conformance.oracle.rules import Observations, Violation


def key(call, sequence, position):
    block, offset = divmod(position, call["cache"].shape[1])
    return call["cache"][call["block_table"][sequence, block], offset].tolist()


def dot(a, b):
    return math.fsum(x * y for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("queries", [None, [2, 0, 3, 9, 1]])
@pytest.mark.parametrize("chosen", [None, 6])
def test_latent_attention(queries, chosen):
    lengths, shape = [9, 5, 9, 9, 0], {"heads": 2, "head": (12, 8), "block": 4, "chosen": chosen}
    call = inputs.latent(Draw(0, ""), FP32, "normal", lengths, queries, **shape)
    got, token = call.expected().values(), 0
    for sequence, (length, count) in enumerate(zip(lengths, queries or [1] * 5, strict=True)):
        for number in range(count):
            seen = [p for p in range(length - count + number + 1) if not chosen or p in call["indices"][token]]
            keys = [key(call, sequence, position) for position in seen]
            for head, q in enumerate(call["q"][token].tolist()):
                weights = [math.exp(call["scale"] * dot(q, k)) for k in keys]
                want = [dot(weights, [k[channel] for k in keys]) / (sum(weights) or 1) for channel in range(8)]
                assert got[token, head].tolist() == pytest.approx(want, abs=1e-12)
            token += 1
    assert token == len(got)


def test_index_scores():
    call = inputs.indexer(Draw(0, ""), FP32, "normal", [9, 0, 5, 9], heads=3, head=8, block=4)
    got = call.expected().values()
    assert got.shape == (4, call["block_table"].shape[1] * 4)
    for sequence, length in enumerate(call["seq_lens"].tolist()):
        for position in range(length):
            active = [max(0, dot(q, key(call, sequence, position))) for q in call["q"][sequence].tolist()]
            assert got[sequence, position] == pytest.approx(dot(call["weights"][sequence].tolist(), active), abs=1e-12)


def test_index_scores_are_judged_up_to_the_length_and_no_further():
    call = inputs.indexer(Draw(0, ""), BF16, keys=[9])
    got = call.expected().values().float()
    got[0, 9:] = math.nan
    check_close(Observations(), got, call.expected(), "precision.bound")
    got[0, 8] += 1
    with pytest.raises(Violation):
        check_close(Observations(), got, call.expected(), "precision.bound")


@pytest.mark.parametrize("padding", ["end", "mixed"])
def test_indices_are_distinct_and_within_the_table(padding):
    shape = {"keys": [64, 3, 200], "queries": [4, 3, 5], "block": 1, "chosen": 100, "padding": padding}
    call = inputs.latent(Draw(0, ""), BF16, **shape)
    assert call["indices"].max() < call["block_table"].shape[1]
    for row in call["indices"]:
        assert len(row[row >= 0].unique()) == (row >= 0).sum()


def test_without_totals_each_query_is_a_sequence():
    call = axes.cut(inputs.small(Draw(0, ""), BF16, chosen=8), "B", 1, 1)
    assert [len(call[name]) for name in ("q", "block_table", "seq_lens", "indices")] == [1] * 4


@pytest.mark.parametrize("head", [(576, 512), (512, 512)])
def test_losing_one_key_of_thousands_breaks_the_bound(head):
    call = inputs.latent(Draw(0, ""), BF16, keys=[3000], heads=2, head=head)
    for lost in range(0, 3000, 331):
        indices = torch.arange(3000).index_fill(0, torch.tensor(lost), -1)[None]
        got = call.given(indices=indices).expected().values().to(BF16)
        with pytest.raises(Violation):
            check_close(Observations(), got, call.expected(), "precision.bound")
