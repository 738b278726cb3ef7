"""What became of each specimen, and the score of them all."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from reports.outcome import Exit

TOO_DEEP = "it needs --depth full"
REMARKS_SHOWN = 3
ROW = "{:<13}{:>15}{:>13}{:>19}"


@dataclass
class Result:
    name: str
    area: str
    kind: str
    is_fault: bool
    report: str  #: The public bug report that it stands for, if any.
    not_tried: str = ""  #: Why the case that would catch it did not run. It is then neither caught nor missed.
    cases: int = 0
    seconds: float = 0.0
    caught_by: str = ""
    in_bfloat16: bool = False
    #: For a variant, each false alarm. For a fault, each case that ended otherwise than the fault deserves.
    remarks: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.report} {self.name}".lstrip()

    @property
    def right(self) -> bool:
        return bool(self.caught_by) if self.is_fault else self.cases > 0 and not self.remarks


def right_of_all(results: list[Result]) -> str:
    return f"{sum(result.right for result in results)}/{len(results)}" if results else "-"


def row(name: str, results: list[Result]) -> str:
    faults = [result for result in results if result.is_fault]
    variants = [result for result in results if not result.is_fault]
    in_bfloat16 = sum(fault.in_bfloat16 for fault in faults) if faults else "-"
    return ROW.format(name, right_of_all(faults), in_bfloat16, right_of_all(variants))


def table(title: str, results: list[Result], key: Callable[[Result], str]) -> list[str]:
    """No lines at all where there are no results."""
    if not results:
        return []
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    heading = ROW.format(title, "faults caught", "in bfloat16", "variants accepted")
    return [heading, *(row(name, groups[name]) for name in sorted(groups)), row("all", results), ""]


def summary(everything: list[Result]) -> str:
    tried = [result for result in everything if not result.not_tried]
    own = [result for result in tried if not result.report]
    reported = sorted((result for result in tried if result.report), key=attrgetter("report"))
    lines = table("area", own, attrgetter("area"))
    lines += table("kind", own, attrgetter("kind"))
    lines += table("public bugs", reported, attrgetter("area"))
    lines += [f"caught {result.title}" for result in reported if result.right]
    for result in tried:
        if not result.right:
            outcome = "MISSED" if result.is_fault else "FALSE ALARM"
            lines.append(f"{outcome} {result.title}, after {result.cases} cases")
            lines += [f"    {remark}" for remark in result.remarks[:REMARKS_SHOWN]]
    if untried := [result for result in everything if result.not_tried]:
        lines += [f"NOT TRIED {result.title}: {result.not_tried}" for result in untried]
        lines.append(f"{len(untried)} of {len(everything)} specimens were not tried, and are in no count above")
    return "\n".join(lines).rstrip()


def status(results: list[Result]) -> Exit:
    if not all(result.right or result.not_tried for result in results):
        return Exit.FAILED
    # Leaving out the deep ones is what the default asks for. A lack of memory is not.
    asked_for = [result for result in results if result.not_tried != TOO_DEEP]
    return Exit.OK if asked_for and all(result.right for result in asked_for) else Exit.INCOMPLETE
