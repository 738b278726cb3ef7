"""Judge drawn tokens."""

import numpy as np
import torch
from torch import Tensor

from conformance.harness.device import Device
from conformance.ops.declaration import Call
from conformance.ops.generator.checks import Stream, check_that, sampler_for
from conformance.ops.generator.programs import CLASSES
from conformance.ops.sampling import inputs, programs
from conformance.ops.sampling.reference import Nucleus, nucleus
from conformance.oracle import statistics
from conformance.oracle.statistics import Array

#: Each kind of row takes three statistical tests, and the false-alarm budget gives a case 34.
MOST_TESTS = 34


class Tokens(Stream):
    """A stream whose draws are tokens. By default they are those of `multinomial`'s equal classes."""

    def __init__(self, device: Device, seed: int | None, default: bool = False, filters: bool = False) -> None:
        super().__init__(device, sampler_for("multinomial"), seed, default)
        self.even = Call("sample", {"logits": torch.zeros(1, CLASSES)})
        if filters:  # They cut off as many tokens again.
            logits = torch.cat([torch.zeros(1, CLASSES), torch.full((1, CLASSES), -5.0)], 1)
            settings = {"top_k": torch.tensor([CLASSES], dtype=torch.int32), "top_p": torch.tensor([0.99])}
            self.even = Call("sample", {"logits": logits}, settings)

    def picks(self, call: Call, calls: int = 1) -> Tensor:
        return self.device.run(programs.picks, self.generator, call, calls)

    def draw(self, *shape: int, calls: int = 1) -> Tensor:
        (rows,) = shape
        return self.picks(inputs.in_rows(self.even, rows), calls).flatten()


def odd_counts(row: Nucleus, counts: Array, order: Array, edges: Array) -> str | None:
    """Test the count between every two edges, among the tokens that may stay, taken in this order."""
    edges = np.unique(edges[(edges > 0) & (edges < len(order))])
    if not len(edges):
        return None
    below = counts[order].cumsum()[edges - 1]
    return statistics.odd_interval(edges, below, int(counts.sum()), *row.chance_below(order, edges))


def check_row(device: Device, row: Nucleus, counts: Array, rule: str, context: str) -> None:
    size = len(row.tokens)
    evenly = np.arange(32) * size // 32
    # The best and the last sure token stand by themselves.
    singly = np.concatenate([np.arange(17), row.is_sure.sum() - np.arange(2)])
    residues = (row.tokens % 8).astype(np.int8)
    orders = {
        "by rank": (np.arange(size), np.concatenate([evenly, singly])),
        "by id": (np.argsort(row.tokens), evenly),
        # Narrow floats reach only every few tokens of a large vocabulary.
        "by id modulo 8": (np.argsort(residues, kind="stable"), np.bincount(residues).cumsum()),
    }
    for name, (order, edges) in orders.items():
        check_that(device, rule, odd_counts(row, counts, order, edges), f"{context}with its tokens numbered {name}, ")


def check_picks(device: Device, kinds: Call, picks: Tensor, rule: str = "") -> None:
    """`picks` `[calls,B]` come from the rows of `kinds` in turn. Whatever is wrong breaks `rule`, if one is given."""
    count, vocabulary = kinds["logits"].shape
    assert 3 * count <= MOST_TESTS
    impossible, unlikely = rule or "random.zero-class", rule or "random.distribution"
    outside = picks[(picks < 0) | (picks >= vocabulary)].tolist()
    device.check(impossible, not outside, f"{len(outside)} picks are no token of {vocabulary}: {outside[:5]}")
    for kind, logits in enumerate(kinds["logits"]):
        own = picks[:, kind::count].flatten().numpy()
        if not len(own) or logits.isnan().any():
            continue
        filters = {name: values[kind].item() for name, values in kinds.kwargs.items()}
        context = f"in row {kind} {filters}, " if filters else f"in row {kind}, "
        row = nucleus(logits, **filters)
        counts = np.bincount(own, minlength=vocabulary)[row.tokens]
        if counts.sum() < len(own):
            dead = own[~np.isin(own, row.tokens)].tolist()
            device.check(impossible, False, f"{context}{len(dead)} of {len(own)} picks cannot stay: {dead[:5]}")
        check_row(device, row, counts, unlikely, context)
