"""A case's `device` with no process behind it, for benchmarks and the project's own tests."""

from collections.abc import Callable
from typing import Any

from backends.base import Backend
from conformance.device.server import Program
from conformance.device.watched import Watched
from conformance.harness.catalogue import CaseSpec
from conformance.harness.device import Judged
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations


class Direct:
    """Calls each program on the spot."""

    def __init__(self, adapter: Callable[[], Backend]) -> None:
        self.backend = Watched()
        self.backend.watch(adapter())
        self.observed = Observations()
        self.check = self.observed.check
        self.judged: list[Judged] = []

    def run(self, program: Program, *args: Any, **kwargs: Any) -> Any:
        return program(self.backend, *args, **kwargs)

    keep = run

    def take(self, spec: CaseSpec) -> None:
        """Run a case that needs no other fixture than `device` and `draw`."""
        fixtures = {"device": self, "draw": Draw(0, spec.id)}
        spec.test(**{name: fixtures[name] for name in spec.fixtures}, **spec.arguments)
