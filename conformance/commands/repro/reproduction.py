"""A failing case, cut down to the calls that show its fault."""

import re
from dataclasses import dataclass
from pathlib import Path

from conformance.device.tracing import Trace
from conformance.ops.declaration import Call
from reports import secrets
from reports.record import Case, Mode, Stack, split_mode

RAISED = "the device raised "
#: Where an error may differ the next time: at a number, a path, a masked secret, a new line or the suite's own remark.
VARYING = re.compile(r"(?<!\w)\d|[/*\n]| \(and ")


@dataclass(frozen=True)
class Reproduction:
    case: Case
    stack: Stack
    calls: list[Call]
    traces: list[Trace]
    variables: dict[str, str]  #: The adapter's own.
    adapter_files: list[tuple[Path, Path]]  #: Each with the root that it is imported from.

    @property
    def exception(self) -> str | None:
        """How the error starts, if the call raised one."""
        if self.case.status == "error" or self.case.message.startswith(RAISED):
            start = VARYING.split(self.case.message.removeprefix(RAISED))[0]
            return start[:200].strip()
        return None

    @property
    def mode(self) -> Mode:
        return split_mode(self.case.backend)[1]

    @property
    def is_a_choice(self) -> bool:
        """Whether several results are right."""
        return bool(self.calls[0].op.for_choice)

    @property
    def gave_results(self) -> bool:
        return self.case.status in ("failed", "degraded") and not self.exception

    @property
    def secret_variables(self) -> list[str]:
        return [name for name, value in self.variables.items() if secrets.is_secret(name, value)]
