"""Giving up on a kernel that never works."""

from collections import defaultdict

from reports.record import Case

GIVE_UP_CASES, GIVE_UP_SECONDS = 5, 300.0


class Setbacks:
    """Each error costs a new process, and each hang the whole time limit. Over hundreds of cases that is a night."""

    def __init__(self) -> None:
        self._cases: dict[tuple[str, ...], list[Case]] = defaultdict(list)

    def note(self, place: str, case: Case) -> None:
        # An empty batch may never reach the kernel.
        if case.op and case.status not in ("unsupported", "not-run") and case.rule != "edges.empty":
            self._cases[place, case.op, case.dtype].append(case)

    def reason_to_give_up(self, place: str, case: Case) -> str | None:
        """Only where the op has never given an answer in this dtype, and always for the same cause."""
        before = self._cases[place, case.op, case.dtype]
        if len(before) < GIVE_UP_CASES or any(c.status not in ("error", "crashed", "timeout") for c in before):
            return None
        if len({c.cause for c in before}) > 1 or sum(c.seconds for c in before) < GIVE_UP_SECONDS:
            return None
        return f"given up, since every case of this op and dtype so far has ended with: {before[0].cause}"
