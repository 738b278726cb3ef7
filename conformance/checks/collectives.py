"""Judge collectives across the ranks of a group."""

import torch
from torch import Tensor

from backends.spec import dtype_name
from conformance.checks.elements import check_close, check_form
from conformance.harness.device import Device
from conformance.harness.lab import Lab, together
from conformance.harness.verdict import Violation
from conformance.inputs.draw import Draw, bits
from conformance.programs import collectives
from conformance.programs.layouts import same_bits
from conformance.reference.collectives import total

LAYERS = 32


def exchange(ranks: list[Device], what: str, op: str, inputs: list[Tensor], *args: int) -> list[Tensor]:
    answers = together(ranks, collectives.exchange, [(op, t, *args) for t in inputs])
    for rank, (_, intact) in enumerate(answers):
        ranks[rank].check("effects.memory", intact, f"{op} of {what} changed rank {rank}'s input or memory by it")
    return [result for result, _ in answers]


def check_copy(got: Tensor, want: Tensor, rule: str, context: str) -> None:
    check_form(got, tuple(want.shape), want.dtype)
    if not same_bits(got, want):
        wrong = (bits(got) != bits(want)).nonzero()
        first = tuple(wrong[0].tolist())
        detail = f"At {list(first)}: expected {want[first].item()}, got {got[first].item()}"
        raise Violation(rule, f"{context}{len(wrong)} of {want.numel()} elements differ. {detail}")


def judge_all(lab: Lab, ranks: list[Device], draw: Draw, dtype: torch.dtype, rows: int, width: int) -> None:
    """The four collectives, with `rows` for each rank. No term is so small that its loss could hide in the bound."""
    world = len(ranks)
    shape = world * rows, width
    what = f"{list(shape)} {dtype_name(dtype)}"
    terms = [
        draw.signed(shape, dtype) if dtype.is_floating_point else draw.integers(shape, 2**31 // world).to(dtype)
        for _ in ranks
    ]

    def place(op: str, rank: int) -> str:
        return f"in {op} of {what}, on rank {rank} of {world}, "

    sums = exchange(ranks, what, "all_reduce", terms)
    for rank, got in enumerate(sums):
        if not rank or not same_bits(got, sums[0]):
            check_close(lab.verdict, got, total(terms), "collectives.sum", place("all_reduce", rank))
            lab.check("collectives.agree", not rank, f"{place('all_reduce', rank)}the bits differ from rank 0's")
    for rank, got in enumerate(exchange(ranks, what, "reduce_scatter", terms)):
        expected = total([t.chunk(world)[rank] for t in terms])
        check_close(lab.verdict, got, expected, "collectives.sum", place("reduce_scatter", rank))
    whole = draw.raw(shape, dtype)
    for rank, got in enumerate(exchange(ranks, what, "all_gather", list(whole.chunk(world)))):
        check_copy(got, whole, "collectives.copy", place("all_gather", rank))
    # Every rank is the source once, unless the tensor is large.
    for source in range(world) if whole.numel() < 1 << 18 else [world - 1]:
        inputs = [whole if rank == source else t for rank, t in enumerate(terms)]
        for rank, got in enumerate(exchange(ranks, what, "broadcast", inputs, source)):
            check_copy(got, whole, "collectives.copy", place(f"broadcast from rank {source}", rank))


def judge_order(ranks: list[Device], draw: Draw, dtype: torch.dtype) -> None:
    """The ranks' weights add up to a rotation of the channels, so every step is exact and none can be left out."""
    width, world = 256, len(ranks)
    state = (draw.integers((16, width), 127) + 1).to(dtype)
    rotation = torch.eye(width, dtype=dtype).roll(1, 0)
    mixers = [rotation * (torch.arange(width) % world == rank) for rank in range(world)]
    for rank, got in enumerate(together(ranks, collectives.relay, [(state, mixer, LAYERS) for mixer in mixers])):
        context = f"after {LAYERS} matmuls and all-reduces, on rank {rank} of {world}, "
        check_copy(got, state.roll(LAYERS, 1), "collectives.order", context)
