"""Whether a machine is large enough for a model. Where it is not, no op is to blame."""

import contextlib
from collections.abc import Iterator

import psutil

from backends.spec import Unsupported
from conformance.harness.device import Device
from conformance.harness.verdict import HostFault, Verdict
from conformance.models.answer import TOO_SMALL
from conformance.programs import rank
from markers import GiB, Needs

#: Of a tensor under test: the worker's, the device process's, the one read back and, on the host, the card's.
HOST_COPIES = 4


@contextlib.contextmanager
def sizing(verdict: Verdict) -> Iterator[None]:
    """Tells the answer that an `unsupported` from here is the machine's size."""
    try:
        yield
    except Unsupported as limit:
        verdict.notes[TOO_SMALL] = str(limit)
        raise


def need_room(device: Device, size: int) -> None:
    """Before making inputs of this many bytes: running out of memory later would look like the vendor's crash."""
    with sizing(device.verdict):
        if reason := Needs(memory=size).unmet("", 1, device.run(rank.card)[0]):
            raise Unsupported(f"a case {reason}")
    if HOST_COPIES * size > (free := psutil.virtual_memory().available):
        raise HostFault(f"needs {HOST_COPIES * size / GiB:.1f} GiB of host memory, and {free / GiB:.1f} GiB are free")


def check_weights_fit(device: Device, weights: int, tp: int) -> None:
    traits, is_host = device.run(rank.card)
    size, where = (weights * tp, "in all") if is_host else (weights, "on each card")
    found = f"the weights take {size / GiB:.1f} GiB {where}, and {traits.name} has {traits.memory / GiB:.1f} GiB"
    device.verdict.notes["memory"] = found
    with sizing(device.verdict):
        if size > traits.memory:
            raise Unsupported(found)
