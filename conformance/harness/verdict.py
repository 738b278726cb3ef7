"""What one case has found so far, and the ways in which a case can end early."""

from dataclasses import dataclass, field

from backends.spec import Finding
from conformance.rules import RULES
from reports.record import Status, Worst


class Violation(AssertionError):
    """A broken rule. Raised, it ends the case: as `failed` for a MUST, as `degraded` for a SHOULD."""

    def __init__(self, rule: str, message: str, worst: Worst | None = None, finding: Finding | None = None) -> None:
        super().__init__(message)
        self.rule, self.worst, self.finding = rule, worst, finding


class DeviceFault(Exception):
    """The device raised (`error`), its process died (`crashed`) or it never answered (`timeout`)."""

    def __init__(self, status: Status, message: str, *, op: str = "", signal: str = "", stderr: str = "") -> None:
        super().__init__(message)
        self.status, self.op, self.signal, self.stderr = status, op, signal, stderr


class HostFault(Exception):
    """The suite or the host did not see a case through: `not-run`, and never the vendor's fault."""


@dataclass
class Verdict:
    shortfalls: list[Violation] = field(default_factory=list)
    ratio: float | None = None
    flaky: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    timings: list[float] = field(default_factory=list)
    kernels: dict[str, bool] = field(default_factory=dict)
    methods: set[str] = field(default_factory=set)

    def breach(self, violation: Violation) -> None:
        """A broken MUST ends the case. A broken SHOULD lets it go on, since a MUST may yet be broken."""
        if RULES[violation.rule].level == "MUST":
            raise violation
        self.shortfalls.append(violation)

    def check(self, rule: str, holds: object, message: str, finding: Finding | None = None) -> None:
        if rule not in RULES:
            raise KeyError(rule)
        if not holds:
            self.breach(Violation(rule, message, finding=finding))

    def measured(self, ratio: float) -> None:
        self.ratio = max(ratio, self.ratio or 0.0)
