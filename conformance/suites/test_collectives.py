"""All-reduce, all-gather, reduce-scatter and broadcast. A group is slow to start, so each case does much in one."""

import time

import torch

import markers
from backends.spec import dtype_name
from conformance.harness.catalogue import cases, rule
from conformance.harness.errors import DeviceFault
from conformance.harness.launcher import Launcher, together
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Violation
from conformance.system import collectives
from conformance.system.collectives import judge_all, judge_order
from conformance.system.health import narrow_dtype

#: Processes that stand for `all` the cards on the host, which is one device. Not a power of two.
HOST_RANKS = 3
#: How long a rank is told to wait for a peer. It has the rest of the case's time to act on that.
PATIENCE_SECONDS = 30.0
DECODE_STEPS = 16
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int32)


def world_of(launcher: Launcher, ranks: int | str) -> int:
    if isinstance(ranks, int):
        return ranks
    return HOST_RANKS if launcher.installation.is_host else max(2, len(launcher.cards))


@rule("collectives.sum", uses=["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
@markers.capability("collectives")
@markers.devices(1)
@cases([{"ranks": 2, "mib": 1}, {"ranks": "all", "mib": 8}], smoke=1)
@cases([{"ranks": "all", "mib": 256}], markers.memory(2 * markers.GiB), depth="full")
def test_exchange(launcher: Launcher, draw: Draw, ranks: int | str, mib: int) -> None:
    """Libraries change algorithm with the size: one element, a ragged few, a decode step, and then a prefill."""
    group = launcher.open_group(world_of(launcher, ranks))
    for dtype in (dtype for dtype in DTYPES if dtype_name(dtype) in launcher.traits.dtypes):
        for rows, width in ((1, 1), (3, 1021), (2, 8192)):
            judge_all(launcher, group, draw, dtype, rows, width)
    dtype = narrow_dtype(launcher)
    rows = mib * markers.MiB // (4096 * dtype.itemsize * len(group)) + 1
    judge_all(launcher, group, draw, dtype, rows, 4096)
    # One shape again and again, as in decoding, where a buffer left from the last step would go unnoticed.
    for _ in range(DECODE_STEPS):
        judge_all(launcher, group, draw, dtype, 1, 512)
    judge_order(group, draw, dtype)


@rule("collectives.dead-rank", "all_reduce")
@markers.capability("collectives")
@markers.devices(1)
@cases()
def test_dead_rank(launcher: Launcher) -> None:
    """A watchdog that ends the process counts as an error: an engine's supervisor sees either."""
    patience = min(PATIENCE_SECONDS, launcher.seconds / 4)
    survivor, victim = group = launcher.open_group(2, seconds=patience)
    together(group, collectives.meet, [(), ()])
    victim.process.kill()
    start = time.monotonic()
    try:
        survivor.run(collectives.meet)
    except DeviceFault as fault:
        waited = f"{time.monotonic() - start:.1f} s"
        launcher.observed.notes["error"] = f"after {waited}: {str(fault)[:300]}"
        message = f"told to wait {patience:g} s for a dead peer, a rank was still waiting after {waited}"
        launcher.check("collectives.dead-rank", fault.status != "timeout", message)
    else:
        raise Violation("collectives.dead-rank", "an all-reduce with a dead rank gave a result")
    finally:
        survivor.process.kill()
