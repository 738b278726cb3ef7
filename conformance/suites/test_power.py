"""Serving-like bursts on all cards in step. They can switch the host off, so nothing selects them by default."""

from collections.abc import Callable

import markers
from conformance.harness.catalogue import Row, cases, rule
from conformance.harness.launcher import Launcher
from conformance.harness.options import Options
from conformance.oracle.draw import Draw
from conformance.system.power import Ramp, check_history


def asked_for(**row: object) -> Callable[[Options], list[Row]]:
    return lambda options: [row] if "power" in options.area and options.power_budget else []


@rule("power.supply", "linear")
@markers.devices(1)
@markers.memory(markers.GiB)
@cases(asked_for(seconds=0.2, hertz=(10,)), smoke=1)
@cases(asked_for(seconds=2, hertz=(1, 10, 50)))
@cases(asked_for(seconds=10, hertz=(0.2, 0.5, 2, 5, 20, 100)), depth="full")
def test_ramp(launcher: Launcher, draw: Draw, options: Options, seconds: float, hertz: tuple[float, ...]) -> None:
    """A host that a step has taken down gets no more load until someone has looked at it."""
    check_history(launcher.installation, launcher.observed, "power.supply")
    assert options.power_budget
    Ramp(launcher, draw, options.power_budget, seconds).climb(hertz)
