"""When to give up on an op. Each error costs a new process, and each hang the whole time limit: in all, a night."""

from collections import defaultdict

from reports.record import Case

GIVE_UP_CASES, GIVE_UP_SECONDS = 5, 300.0
NO_ANSWER = ("error", "crashed", "timeout")


class FailureStreaks:
    def __init__(self) -> None:
        self._cases: dict[tuple[str, ...], list[Case]] = defaultdict(list)

    def note(self, place: str, case: Case) -> None:
        # An empty batch may never reach the kernel.
        if case.op and case.status not in ("unsupported", "not-run") and case.rule != "edges.empty":
            self._cases[place, case.op, case.dtype].append(case)

    def reason_to_give_up(self, place: str, case: Case) -> str | None:
        """Only where the op has never given an answer in this dtype, and always for the same cause."""
        before = self._cases[place, case.op, case.dtype]
        if len(before) < GIVE_UP_CASES or any(each.status not in NO_ANSWER for each in before):
            return None
        causes = {each.cause for each in before}
        if len(causes) > 1 or sum(each.seconds for each in before) < GIVE_UP_SECONDS:
            return None
        return f"given up, since every case of this op and dtype so far has ended with: {before[0].cause}"
