"""Collectives. A group is slow to start, so each case does much in one.

`exchange` runs all-reduce, reduce-scatter, all-gather and broadcast in bfloat16, float16, float32 and int32, from one
element to 8 MiB (256 MiB at `full` depth). It then queues 32 matmuls and all-reduces with no wait between them. One
case has two ranks and one has all the run's cards; the notes name the cards. The CPU runs two and three processes over
gloo, on loopback. Gaudi takes groups of 2, 4 or 8 only, so choose such a set with `--devices`.

The other cases add:

- `all_to_all`: Uneven splits, as tokens go to experts, with ranks that send or get no row.
- `subgroups`: Four ranks as two pairs of neighbours, two strided pairs and one group, in turn. It needs four cards.
- `padded_and_queued`: Rows of NaN, both zeros and subnormals; empty tensors; 1,100 matmuls and all-reduces with no
  wait.
- `views`: Tensors with gaps, and transposed ones. It is `hardening`, so a clean refusal is `unsupported`.

No call may change its input, the memory beside it or the result of an earlier call. `Backend` copies a view into one
piece before it calls the library.

`dead_rank` kills one of two ranks. The other is told to wait 30 s, or a quarter of `--timeout` if that is less. It must
raise, or be ended by its watchdog, within `--timeout`. Gaudi's HCCL takes no time limit, so there the case is
`unsupported`.
"""

import time
from collections.abc import Sequence
from itertools import product

import torch

import markers
from backends.spec import dtype_name
from conformance.harness.catalogue import cases, rule
from conformance.harness.errors import DeviceFault
from conformance.harness.launcher import Launcher
from conformance.harness.lockstep import together
from conformance.oracle.draw import Draw
from conformance.oracle.grids import grid
from conformance.oracle.rules import Violation
from conformance.system.collectives import JUDGES, Ranks, RefusedView, judge_all, judge_all_to_all, judge_order
from conformance.system.health import narrow_dtype
from conformance.system.ranks import meet, require_time_limit

REVISION = 2
#: Processes that stand for `all` the cards on the host, which is one device. Not a power of two.
HOST_RANKS = 3
#: How long a rank is told to wait for a peer. It has the rest of the case's time to act on that.
PATIENCE_SECONDS = 30.0
DECODE_STEPS = 16
#: A matmul and an all-reduce each, so that over 2,048 calls are queued.
QUEUED_LAYERS = 1100
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
DTYPES = (*FLOATS, torch.int32)
SHAPES = ((1, 1), (3, 1021), (2, 8192))


def world_of(launcher: Launcher, ranks: int | str) -> int:
    if isinstance(ranks, int):
        return ranks
    return HOST_RANKS if launcher.installation.is_host else max(2, len(launcher.cards))


def offered(launcher: Launcher, dtypes: Sequence[torch.dtype] = DTYPES) -> list[torch.dtype]:
    return [dtype for dtype in dtypes if dtype_name(dtype) in launcher.traits.dtypes]


@rule("collectives.sum", uses=["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
@markers.capability("collectives")
@markers.devices(1)
@cases([{"ranks": 2, "mib": 1}, {"ranks": "all", "mib": 8}], smoke=1)
@cases([{"ranks": "all", "mib": 256}], markers.memory(4 * markers.GiB), depth="full")
def test_exchange(launcher: Launcher, draw: Draw, ranks: int | str, mib: int) -> None:
    """Libraries change algorithm with the size: one element, a ragged few, a decode step, and then a prefill."""
    group = Ranks(launcher.open_group(world_of(launcher, ranks)), draw)
    for dtype in offered(launcher):
        for rows, width in SHAPES:
            judge_all(group, dtype, rows, width)
    dtype = narrow_dtype(launcher)
    rows = mib * markers.MiB // (4096 * dtype.itemsize * group.size) + 1
    judge_all(group, dtype, rows, 4096)
    # One shape again and again, as in decoding, where a buffer left from the last step would go unnoticed.
    for _ in range(DECODE_STEPS):
        judge_all(group, dtype, 1, 512)
    judge_order(group, dtype)


@rule("collectives.sum", uses=["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
@markers.capability("collectives")
@markers.devices(1)
@cases(grid(dtype=torch.int32, ranks=2), reach="hardening")
def test_wide_integers(launcher: Launcher, draw: Draw, dtype: torch.dtype, ranks: int) -> None:
    """A library may sum integers as float32. Engines sum only counts of tokens, which that holds exactly."""
    group = Ranks(launcher.open_group(ranks), draw, integer_bits=31)
    for rows, width in SHAPES:
        judge_all(group, dtype, rows, width)


@rule("collectives.copy", "all_to_all")
@markers.capability("collectives")
@markers.devices(1)
@cases([{"ranks": "all"}])
def test_all_to_all(launcher: Launcher, draw: Draw, ranks: int | str) -> None:
    """Tokens on their way to experts. Ranks hold unequal numbers of them, and some hold none."""
    group = Ranks(launcher.open_group(world_of(launcher, ranks)), draw)

    def dispatch(dtype: torch.dtype, tokens: list[int], width: int) -> None:
        held = [tokens[rank % len(tokens)] for rank in range(group.size)]
        judge_all_to_all(group, [draw.raw((count, width), dtype) for count in held])

    for dtype in offered(launcher, (*DTYPES, torch.int8)):
        for tokens, width in (([1], 1), ([0, 5], 1021), ([37, 0, 2], 2880), ([0], 8)):
            dispatch(dtype, tokens, width)
    dispatch(narrow_dtype(launcher), [601, 3, 64], 7168)
    for _ in range(DECODE_STEPS):
        dispatch(narrow_dtype(launcher), [8], 512)


@rule("collectives.sum", uses=list(JUDGES))
@markers.capability("collectives")
@markers.devices(1)
@cases([{"ranks": 4}])
def test_subgroups(launcher: Launcher, draw: Draw, ranks: int) -> None:
    """Tensor-parallel neighbours, data-parallel strides and the whole group take turns with tensors of one shape."""
    devices, dtype = launcher.open_group(ranks), narrow_dtype(launcher)
    groups = [Ranks(devices, draw, teams) for teams in ([[0, 1], [2, 3]], [[0, 2], [1, 3]], None)]
    for rows, width in ((4, 1021), (256, 4096), (4, 1021)):
        for group in groups:
            judge_all(group, dtype, rows // group.size, width)
            judge_all_to_all(group, group.terms((rows, width), dtype))


@rule("collectives.sum", uses=list(JUDGES))
@markers.capability("collectives")
@markers.devices(1)
@cases()
def test_padded_and_queued(launcher: Launcher, draw: Draw) -> None:
    """Libraries that poll for data reserve a value, such as -0.0 or a NaN, to mean that none has come yet."""
    group = Ranks(launcher.open_group(2), draw)
    for dtype in offered(launcher, FLOATS):
        terms = group.terms((8, 512), dtype)
        for t in terms:
            t[1], t[2] = 0.0, -0.0
            t[3] = -torch.finfo(dtype).smallest_normal / 4
        terms[0][5] = terms[1][6] = torch.nan
        for judge in JUDGES.values():
            judge(group, terms)
            judge(group, [t[:0] for t in terms])
    judge_order(group, narrow_dtype(launcher), QUEUED_LAYERS)


@rule("layout.aligned", uses=list(JUDGES))
@markers.capability("collectives")
@markers.devices(1)
@cases(reach="hardening")
def test_views(launcher: Launcher, draw: Draw) -> None:
    """NCCL refuses a tensor with gaps, so engines pass none on. To take it for one without gaps is wrong."""
    group = Ranks(launcher.open_group(2), draw)
    refusals = []
    for judge, layout in product(JUDGES.values(), ("rows", "columns", "steps", "transposed")):
        try:
            judge(group, group.terms((6, 40), narrow_dtype(launcher)), layout)
        except RefusedView as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]


@rule("collectives.dead-rank", "all_reduce")
@markers.capability("collectives")
@markers.devices(1)
@cases()
def test_dead_rank(launcher: Launcher) -> None:
    """A watchdog that ends the process counts as an error: an engine's supervisor sees either."""
    patience = min(PATIENCE_SECONDS, launcher.seconds / 4)
    survivor, victim = group = launcher.open_group(2, seconds=patience)
    survivor.run(require_time_limit)
    together(group, meet, [(), ()])
    victim.process.kill()
    start = time.monotonic()
    try:
        survivor.run(meet)
    except DeviceFault as fault:
        waited = f"{time.monotonic() - start:.1f} s"
        launcher.observed.notes["error"] = f"after {waited}: {str(fault)[:300]}"
        message = f"told to wait {patience:g} s for a dead peer, a rank was still waiting after {waited}"
        launcher.check("collectives.dead-rank", fault.status != "timeout", message)
    else:
        raise Violation("collectives.dead-rank", "an all-reduce with a dead rank gave a result")
    finally:
        survivor.process.kill()
