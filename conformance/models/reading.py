"""What the readers of all kinds of layer share."""

from dataclasses import dataclass, field

from conformance.models.families import Family
from conformance.models.fields import Fields
from reports.outcome import UsageError

#: Beyond these, a config is taken to be wrong.
MOST_HEADS, WIDEST_HEAD = 1024, 1024


@dataclass(frozen=True)
class Reading:
    text: Fields
    kind: str  #: The `model_type`, without `_text`.
    family: Family
    hidden: int
    positions: int
    tp: int
    expert_parallel: bool
    untested: list[str] = field(default_factory=list)  #: The readers add what they find no case for.

    def split(self, name: str, size: int) -> int:
        """One rank's share of a size. `name` is for the error."""
        if size % self.tp:
            raise UsageError(f"--tp {self.tp} does not divide {self.text.path}{name}, which is {size}")
        return size // self.tp

    def share(self, name: str) -> int:
        return self.split(name, self.text.size(name))

    def share_or_copy(self, name: str, size: int) -> int:
        """Where there are more ranks than heads, several ranks hold a copy of each."""
        return 1 if self.tp % size == 0 else self.split(name, size)
