"""Collectives across the ranks of a group: the judges, the programs of each rank, and the reference for sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.spec import dtype_name
from conformance.device.placing import Placed, fetch
from conformance.device.watched import Watched
from conformance.harness.device import Device
from conformance.harness.launcher import Launcher, together
from conformance.oracle.compare import check_close, check_same
from conformance.oracle.draw import Draw
from conformance.oracle.rounding import Expected, Part, chunks, roundoff, underflow
from conformance.oracle.tensors import dense, same_bits

LAYERS = 32
IN_PLACE = ("all_reduce", "broadcast")


def exchange(ranks: list[Device], what: str, op: str, inputs: list[Tensor], *args: int) -> list[Tensor]:
    answers = together(ranks, take_part, [(op, t, *args) for t in inputs])
    for rank, (_, intact) in enumerate(answers):
        ranks[rank].check("effects.memory", intact, f"{op} of {what} changed rank {rank}'s input or memory by it")
    return [result for result, _ in answers]


def judge_all(launcher: Launcher, ranks: list[Device], draw: Draw, dtype: torch.dtype, rows: int, width: int) -> None:
    """The four collectives, with `rows` for each rank. No term is so small that its loss could hide in the bound."""
    world = len(ranks)
    shape = world * rows, width
    what = f"{list(shape)} {dtype_name(dtype)}"
    if dtype.is_floating_point:
        terms = [draw.signed(shape, dtype) for _ in ranks]
    else:
        terms = [draw.integers(shape, 2**31 // world).to(dtype) for _ in ranks]

    def place(op: str, rank: int) -> str:
        return f"in {op} of {what}, on rank {rank} of {world}, "

    sums = exchange(ranks, what, "all_reduce", terms)
    for rank, got in enumerate(sums):
        if rank == 0 or not same_bits(got, sums[0]):
            where = place("all_reduce", rank)
            check_close(launcher.observed, got, total(terms), "collectives.sum", where)
            launcher.check("collectives.agree", rank == 0, f"{where}the bits differ from rank 0's")
    for rank, got in enumerate(exchange(ranks, what, "reduce_scatter", terms)):
        expected = total([t.chunk(world)[rank] for t in terms])
        check_close(launcher.observed, got, expected, "collectives.sum", place("reduce_scatter", rank))
    whole = draw.raw(shape, dtype)
    for rank, got in enumerate(exchange(ranks, what, "all_gather", list(whole.chunk(world)))):
        check_same(got, whole, "collectives.copy", place("all_gather", rank))
    # Every rank is the source once, unless the tensor is large.
    sources = range(world) if whole.numel() < 1 << 18 else [world - 1]
    for source in sources:
        inputs = [whole if rank == source else t for rank, t in enumerate(terms)]
        for rank, got in enumerate(exchange(ranks, what, "broadcast", inputs, source)):
            check_same(got, whole, "collectives.copy", place(f"broadcast from rank {source}", rank))


def judge_order(ranks: list[Device], draw: Draw, dtype: torch.dtype) -> None:
    """The ranks' weights add up to a rotation of the channels, so every step is exact and none can be left out."""
    width, world = 256, len(ranks)
    state = (draw.integers((16, width), 127) + 1).to(dtype)
    rotation = torch.eye(width, dtype=dtype).roll(1, 0)
    mixers = [rotation * (torch.arange(width) % world == rank) for rank in range(world)]
    for rank, got in enumerate(together(ranks, relay, [(state, mixer, LAYERS) for mixer in mixers])):
        context = f"after {LAYERS} matmuls and all-reduces, on rank {rank} of {world}, "
        check_same(got, state.roll(LAYERS, 1), "collectives.order", context)


def take_part(backend: Watched, op: str, t: Tensor, *args: int) -> tuple[Tensor, bool]:
    """Gives the result, and whether the memory that the call must not write is intact. Engines pass slices."""
    placed = Placed(backend, t, "offset")
    result = fetch(backend, getattr(backend, op)(placed.tensor, *args))
    if op not in IN_PLACE:
        return result, placed.intact()
    # Callers of an in-place collective read the tensor that they passed.
    content, guard_intact = placed.read_back()
    return dense(content), guard_intact


def relay(backend: Watched, t: Tensor, mixer: Tensor, layers: int) -> Tensor:
    """A matmul and then an all-reduce for each layer, as tensor parallelism queues them, with no wait between."""
    raw = backend.raw
    backend.note("linear", "all_reduce")
    state, weight = backend.to_device(t), backend.to_device(mixer)
    for _ in range(layers):
        state = raw.all_reduce(raw.linear(state, weight))
    return fetch(backend, state)


def meet(backend: Watched) -> Tensor:
    """The number of ranks that took part."""
    return fetch(backend, backend.all_reduce(backend.to_device(torch.ones(1024))))


def total(terms: Sequence[Tensor]) -> Expected:
    """Rings and trees send partial sums in the storage type, so each of the n - 1 additions rounds once.

    In any order a term passes through at most n - 1 of them, which gives ((1 + u)^(n-1) - 1) times the sum of the
    magnitudes. Each term and each partial sum may also underflow. Integers are exact.
    """
    dtype, count, size = terms[0].dtype, len(terms), terms[0].numel()
    relative = tiny = 0.0
    if dtype.is_floating_point:
        relative, tiny = (1 + roundoff(dtype)) ** (count - 1) - 1, 2 * count * underflow(dtype)

    def part(where: slice) -> Part:
        block = torch.stack([t.reshape(-1)[where] for t in terms]).double()
        want = block.sum(0)
        return Part((where,), want, block.abs_().sum(0).mul_(relative).add_(tiny), lambda: torch.zeros(()))

    return Expected(tuple(terms[0].shape), dtype, (size,), map(part, chunks(size, count)))
