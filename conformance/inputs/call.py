"""One call of a kernel, with the reference that judges it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.reference.rounding import Expected


@dataclass(frozen=True)
class Call:
    op: str
    reference: Callable[..., Expected]
    args: dict[str, Any]  #: Passed by position, in this order.
    kwargs: dict[str, Any] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)  #: The arguments that the kernel gets as views.

    def __getitem__(self, name: str) -> Any:
        return (self.args | self.kwargs)[name]

    def expected(self) -> Expected:
        return self.reference(*self.args.values(), **self.kwargs)

    def given(self, **values: Any) -> "Call":
        """The same call with other values for some arguments."""
        args = {name: values.pop(name, value) for name, value in self.args.items()}
        return replace(self, args=args, kwargs=self.kwargs | values)

    def viewing(self, name: str, layout: str) -> "Call":
        """The same call with one argument, or `all` that are tensors, in another memory layout."""
        names = [
            n
            for n, value in (self.args | self.kwargs).items()
            if n == name or (name == "all" and hasattr(value, "shape"))
        ]
        call = self.given(**{n: self[n][:1].expand_as(self[n]) for n in names}) if layout == "expanded" else self
        return replace(call, layouts=dict.fromkeys(names, layout))
