"""What became of each specimen, and the table that sums it up."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Result:
    name: str
    area: str
    kind: str
    is_fault: bool
    cases: int = 0
    seconds: float = 0.0
    caught_by: str = ""
    in_bfloat16: bool = False
    #: For a variant, each false alarm. For a fault, each case that ended otherwise than the fault deserves.
    remarks: list[str] = field(default_factory=list)

    @property
    def right(self) -> bool:
        return bool(self.caught_by) if self.is_fault else self.cases > 0 and not self.remarks


def table(title: str, results: list[Result], key: Callable[[Result], str]) -> list[str]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    lines = [f"{title:<13}{'faults caught':>15}{'in bfloat16':>13}{'variants accepted':>19}"]
    for name, group in [*sorted(groups.items()), ("all", results)]:
        faults, variants = ([r for r in group if r.is_fault == wanted] for wanted in (True, False))
        caught, accepted = (f"{sum(r.right for r in rs)}/{len(rs)}" if rs else "-" for rs in (faults, variants))
        lines.append(f"{name:<13}{caught:>15}{sum(r.in_bfloat16 for r in faults) if faults else '-':>13}{accepted:>19}")
    return [*lines, ""]


def summary(results: list[Result]) -> str:
    lines = [*table("area", results, lambda r: r.area), *table("kind", results, lambda r: r.kind)]
    for result in (result for result in results if not result.right):
        lines.append(f"{'MISSED' if result.is_fault else 'FALSE ALARM'} {result.name}, after {result.cases} cases")
        lines += [f"    {remark}" for remark in result.remarks[:3]]
    return "\n".join(lines).rstrip()
