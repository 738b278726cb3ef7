"""Calling a kernel on a few rows that lie as far apart as those of a tensor past 2^31 elements."""

from typing import TYPE_CHECKING

from conformance.device.calling import Outcome, PlacedCall
from conformance.device.watched import Watched

if TYPE_CHECKING:
    from conformance.ops.declaration import Call

#: With these, the last two rows start past 2^31 elements.
ROWS, STRIDE = 35, 65_075_264


def exercise(backend: Watched, call: "Call") -> Outcome:
    """The rows of the first argument are cut from reserved memory, of which only they are touched."""
    kernel = PlacedCall(backend, call)
    rows = kernel.on_device[call.op.first]
    buffer = backend.reserve_tensor((len(rows), STRIDE), rows.dtype)
    spread = buffer[:, : rows[0].numel()].view(rows.shape)
    # Row by row, since the device's own indexing is in doubt at this size.
    for number in range(len(rows)):
        spread[number].copy_(rows[number])
    kernel.on_device = kernel.on_device.given(**{call.op.first: spread})
    return Outcome([kernel.read(kernel.launch())], kernel.changed())
