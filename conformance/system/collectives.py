"""Collectives across the ranks of a group: the judges, and the reference for sums.

Copies and integer sums must be exact, but for a NaN's payload in all-to-all. Only the hardening case `wide_integers`
has sums past 2^24. Libraries send partial sums in the storage type, so with unit roundoff u a sum over n ranks must be
within `((1 + u)^(n-1) - 1) * sum|x|` of the float64 sum, plus 2n underflows. That holds for any order of addition.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backends.spec import Unsupported, dtype_name
from conformance.harness.device import Device
from conformance.harness.lockstep import together
from conformance.oracle.compare import check_close, check_same
from conformance.oracle.draw import Draw
from conformance.oracle.rounding import Expected, Part, chunks, roundoff, underflow
from conformance.oracle.tensors import same_bits
from conformance.system.ranks import PLAIN, form_subgroups, relay, take_part

#: A rank's result, and words that say where it comes from.
Answer = tuple[Tensor, str]
#: From this many elements on, only one rank is tried as the source of a broadcast.
LARGE = 1 << 18


class RefusedView(Unsupported):
    """Every rank is still in step, so other layouts can be tried."""


class Ranks:
    """The processes of a group, as one team or as subgroups of one size that work side by side."""

    def __init__(
        self, devices: list[Device], draw: Draw, teams: list[list[int]] | None = None, integer_bits: int = 24
    ) -> None:
        #: What a sum of integers stays under.
        self.integer_limit = 2**integer_bits
        self.devices, self.draw = devices, draw
        self.observed = devices[0].observed
        self.teams = teams or [list(range(len(devices)))]
        self.team_of = {rank: team for team in self.teams for rank in team}
        self.size = len(self.teams[0])
        self.in_subgroups = bool(teams)
        if teams:
            together(devices, form_subgroups, [(teams,)] * len(devices))

    def exchange(self, op: str, inputs: list[Tensor], layout: str, args: Sequence[Sequence[Any]] = ()) -> list[Answer]:
        """One collective, with each rank's input and any further arguments of its own."""
        each = []
        for rank, t in enumerate(inputs):
            team = tuple(self.team_of[rank]) if self.in_subgroups else None
            each.append((op, t, layout, team, *(args[rank] if args else ())))
        replies = together(self.devices, take_part, each)
        for reply in replies:
            if isinstance(reply, str):
                raise RefusedView(f"{op} refuses the layout {layout}: {reply}")
        answers = []
        for rank, (result, intact) in enumerate(replies):
            what = self.describe(op, inputs[rank], layout, rank)
            message = f"{what} changed rank {rank}'s input, memory by it, or its last result"
            self.observed.check("effects.memory", intact, message)
            answers.append((result, f"in {what}, on rank {rank} of {len(inputs)}, "))
        return answers

    def describe(self, op: str, t: Tensor, layout: str, rank: int) -> str:
        what = f"{op} of {list(t.shape)} {dtype_name(t.dtype)}"
        if layout != PLAIN:
            what += f" in the layout {layout}"
        if self.in_subgroups:
            what += f" among the ranks {self.team_of[rank]}"
        return what

    def place_of(self, rank: int) -> int:
        """Within its team."""
        return self.team_of[rank].index(rank)

    def terms(self, shape: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
        """No term is so small that its loss could hide in the bound."""
        if dtype.is_floating_point:
            return [self.draw.signed(shape, dtype) for _ in self.devices]
        return [self.draw.integers(shape, self.integer_limit // self.size).to(dtype) for _ in self.devices]


def judge_all(ranks: Ranks, dtype: torch.dtype, rows: int, width: int) -> None:
    """The collectives whose parts are equal, with `rows` for each rank."""
    shape = ranks.size * rows, width
    terms = ranks.terms(shape, dtype)
    judge_all_reduce(ranks, terms)
    judge_reduce_scatter(ranks, terms)
    whole_of: dict[int, Tensor] = {}
    for team in ranks.teams:
        whole_of |= dict.fromkeys(team, ranks.draw.raw(shape, dtype))
    everyone = range(len(terms))
    judge_all_gather(ranks, [whole_of[rank].chunk(ranks.size)[ranks.place_of(rank)] for rank in everyone])
    sources = range(ranks.size) if math.prod(shape) < LARGE else [ranks.size - 1]
    for place in sources:
        inputs = [whole_of[rank] if ranks.place_of(rank) == place else terms[rank] for rank in everyone]
        judge_broadcast(ranks, inputs, place=place)


def judge_all_reduce(ranks: Ranks, terms: list[Tensor], layout: str = PLAIN) -> None:
    answers = ranks.exchange("all_reduce", terms, layout)
    for team in ranks.teams:
        first = team[0]
        for rank in team:
            got, where = answers[rank]
            if rank == first or not same_bits(got, answers[first][0]):
                expected = total([terms[peer] for peer in team])
                check_close(ranks.observed, got, expected, "collectives.sum", where)
                ranks.observed.check("collectives.agree", rank == first, f"{where}the bits differ from rank {first}'s")


def judge_reduce_scatter(ranks: Ranks, terms: list[Tensor], layout: str = PLAIN) -> None:
    for rank, (got, where) in enumerate(ranks.exchange("reduce_scatter", terms, layout)):
        place = ranks.place_of(rank)
        expected = total([terms[peer].tensor_split(ranks.size)[place] for peer in ranks.team_of[rank]])
        check_close(ranks.observed, got, expected, "collectives.sum", where)


def judge_all_gather(ranks: Ranks, parts: list[Tensor], layout: str = PLAIN) -> None:
    for rank, (got, where) in enumerate(ranks.exchange("all_gather", parts, layout)):
        check_same(got, torch.cat([parts[peer] for peer in ranks.team_of[rank]]), "collectives.copy", where)


def judge_broadcast(ranks: Ranks, inputs: list[Tensor], layout: str = PLAIN, place: int = -1) -> None:
    """From the rank at this place in each team."""
    sources = [ranks.team_of[rank][place] for rank in range(len(inputs))]
    answers = ranks.exchange("broadcast", inputs, layout, [(source,) for source in sources])
    for source, (got, where) in zip(sources, answers, strict=True):
        where = where.replace("broadcast", f"broadcast from rank {source}")
        check_same(got, inputs[source], "collectives.copy", where)


def judge_all_to_all(ranks: Ranks, inputs: list[Tensor], layout: str = PLAIN) -> None:
    """Each rank cuts its rows at random, and in half of the calls so that one peer gets none, as idle experts do."""
    idle = int(ranks.draw.integers([], 2 * ranks.size))
    peers = torch.tensor([place for place in range(ranks.size) if place != idle])
    sent = []
    for t in inputs:
        destinations = peers[ranks.draw.integers([len(t)], len(peers))]
        sent.append(destinations.bincount(minlength=ranks.size).tolist())
    arriving = []
    for rank in range(len(inputs)):
        place = ranks.place_of(rank)
        arriving.append([inputs[peer].split(sent[peer])[place] for peer in ranks.team_of[rank]])
    args = [(sent[rank], list(map(len, parts))) for rank, parts in enumerate(arriving)]
    for parts, (got, where) in zip(arriving, ranks.exchange("all_to_all", inputs, layout, args), strict=True):
        # A library may send 16-bit floats as float32, which keeps every value and changes only a NaN's payload.
        context = f"{where}which gets {list(map(len, parts))} rows, "
        check_same(got, torch.cat(parts), "collectives.copy", context, any_nan=True)


JUDGES: dict[str, Callable[..., None]] = {
    "all_reduce": judge_all_reduce,
    "reduce_scatter": judge_reduce_scatter,
    "all_gather": judge_all_gather,
    "broadcast": judge_broadcast,
    "all_to_all": judge_all_to_all,
}


def judge_order(ranks: Ranks, dtype: torch.dtype, layers: int = 32) -> None:
    """The ranks' weights add up to a rotation of the channels, so every step is exact and none can be left out."""
    width, world = 256, ranks.size
    state = (ranks.draw.integers((16, width), 127) + 1).to(dtype)
    rotation = torch.eye(width, dtype=dtype).roll(1, 0)
    mixers = [rotation * (torch.arange(width) % world == rank) for rank in range(world)]
    for rank, got in enumerate(together(ranks.devices, relay, [(state, mixer, layers) for mixer in mixers])):
        context = f"after {layers} matmuls and all-reduces, on rank {rank} of {world}, "
        check_same(got, state.roll(layers, 1), "collectives.order", context)


def total(terms: Sequence[Tensor]) -> Expected:
    """Rings and trees send partial sums in the storage type, so each of the n - 1 additions rounds once.

    In any order a term passes through at most n - 1 of them, which gives ((1 + u)^(n-1) - 1) times the sum of the
    magnitudes. Each term and each partial sum may also underflow. Integers are exact.
    """
    dtype, size = terms[0].dtype, terms[0].numel()
    count = len(terms)
    relative = tiny = 0.0
    if dtype.is_floating_point:
        relative = (1 + roundoff(dtype)) ** (count - 1) - 1
        tiny = 2 * count * underflow(dtype)

    def part(where: slice) -> Part:
        block = torch.stack([t.reshape(-1)[where] for t in terms]).double()
        want = block.sum(0)
        bound = block.abs_().sum(0).mul_(relative).add_(tiny)
        return Part((where,), want, bound, lambda: torch.zeros(()))

    return Expected(tuple(terms[0].shape), dtype, (size,), map(part, chunks(size, count)))
