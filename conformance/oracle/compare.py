"""Compare an output with its reference, element by element."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformance.oracle.rounding import Expected, Part
from conformance.oracle.rules import RULES, Observations, Violation
from conformance.oracle.tensors import Sparse, bits, same_bits
from reports.record import UNBOUNDED, Worst

#: The SHOULDs that let a result leave the MUST bound, each with the elements that it speaks of.
EXCUSES: dict[str, Callable[[Tensor, Part], Tensor]] = {
    "range.nan": lambda got, part: got.isnan(),
    "edges.nan-slots": lambda got, part: got.isnan(),
    "range.float32": lambda got, part: ~part.in_range() if part.in_range else torch.tensor(True),
}


@dataclass
class Excess:
    """The elements over one bound."""

    count: int = 0
    ratio: float = 0.0
    worst: Worst | None = None

    def add(self, got: Tensor, part: Part, bound: Tensor, expected: Expected, only: Tensor | None = None) -> bool:
        """Take in one part, and say whether any of it is over."""
        ratio = (got - part.want).abs_().div_(bound)
        if only is not None:
            ratio.masked_fill_(~only, 0.0)
        top = float(ratio.max())
        if math.isnan(top):
            # 0/0 and inf - inf are agreement, and so is NaN for NaN.
            agree = (got == part.want) | (got.isnan() & part.want.isnan())
            ratio = ratio.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0.0)
            top = float(ratio.max())
        if top > max(1.0, self.ratio):
            local = tuple(int(i) for i in np.unravel_index(int(ratio.argmax()), ratio.shape))
            values = [f"{float(t.expand_as(ratio)[local]):.9g}" for t in (part.want, got, bound)]
            self.worst = Worst(index_in_output(local, part, expected), *values)
        self.ratio = max(self.ratio, top)
        if top > 1:
            self.count += int((ratio > 1).sum())
        return top > 1

    def violation(self, rule: str, level: str, total: int, context: str) -> Violation:
        assert self.worst
        worst = self.worst
        times = f"{self.ratio:.3g} times" if self.ratio < UNBOUNDED else "not within"
        message = (
            f"{context}{self.count} of {total} elements are over the {level} bound. At {worst.index}: expected "
            f"{worst.expected}, got {worst.got}; the error is {times} the bound of {worst.bound}"
        )
        return Violation(rule, message, worst)


def index_in_output(local: tuple[int, ...], part: Part, expected: Expected) -> list[int]:
    axes = torch.meshgrid(*map(torch.arange, expected.grouped), indexing="ij")
    grouped = tuple(int(axis[part.where][local]) for axis in axes)
    flat = np.ravel_multi_index(grouped, expected.grouped)
    return [int(i) for i in np.unravel_index(flat, expected.shape)]


def check_form(got: Tensor | Sparse, want: Tensor | Sparse | Expected) -> None:
    if tuple(got.shape) != tuple(want.shape) or got.dtype != want.dtype:
        message = f"expected {list(want.shape)} of {want.dtype}, got {list(got.shape)} of {got.dtype}"
        raise Violation("form.result", message)


def rules_at_stake(got: Tensor, part: Part, rule: str) -> dict[str, Tensor]:
    """For each rule, the elements that break it if they are over the MUST bound."""
    nan_expected = part.want.isnan()
    if rule not in EXCUSES:
        return {rule: ~nan_expected, "range.nan": nan_expected}
    excused = EXCUSES[rule](got, part) | nan_expected
    must = "range.serving" if rule == "range.float32" else "precision.bound"
    return {must: ~excused, rule: excused}


def check_close(observed: Observations, got: Tensor, expected: Expected, rule: str, context: str = "") -> None:
    """An element over the MUST bound breaks `rule`. One between the two bounds is a matter of precision."""
    check_form(got, expected)
    if not got.numel():
        return
    grouped = got.reshape(expected.grouped)
    over_must: dict[str, Excess] = defaultdict(Excess)
    over_should, keyless = Excess(), Excess()
    for part in expected.parts:
        block = bits(grouped)[part.where].view(got.dtype).double()
        if part.unjudged is not None:
            block = torch.where(part.unjudged, part.want, block)
        keyed = None
        if part.keyless is not None:
            keyless.add(block, part, part.bound, expected, part.keyless)
            keyed = ~part.keyless
        if over_should.add(block, part, part.bound, expected, keyed):
            must_bound = part.bound + part.coarse()
            for name, elements in rules_at_stake(block, part, rule).items():
                judged = elements if keyed is None else elements & keyed
                over_must[name].add(block, part, must_bound, expected, judged)
    observed.measured(min(over_should.ratio, UNBOUNDED))
    findings = [(name, "MUST", excess) for name, excess in over_must.items()]
    findings += [(expected.should, "SHOULD", over_should), ("edges.no-key", "SHOULD", keyless)]
    for name, level, excess in findings:
        if excess.count:
            observed.breach(excess.violation(name, level, got.numel(), context))


def check_same(got: Tensor | Sparse, want: Tensor | Sparse, rule: str, context: str, any_nan: bool = False) -> None:
    """Bit for bit, which only a MUST asks for. With `any_nan`, one NaN is as good as another."""
    assert RULES[rule].level == "MUST"
    check_form(got, want)
    total, ids = math.prod(want.shape), None
    if isinstance(got, Sparse) or isinstance(want, Sparse):
        assert isinstance(got, Sparse)
        assert isinstance(want, Sparse)
        ids = torch.cat([got.ids, want.ids]).unique()
        got, want = got[ids], want[ids]
    if same_bits(got, want):
        return
    differs = (bits(got) != bits(want)).numpy()
    if any_nan:
        differs &= ~(got.float().isnan() & want.float().isnan()).numpy()
    if not differs.any():
        return
    first = tuple(int(i) for i in np.unravel_index(differs.argmax(), differs.shape))
    index = list(first) if ids is None else [int(ids[first[0]]), *first[1:]]
    example = f"At {index}: expected {with_bits(want[first])}, got {with_bits(got[first])}"
    raise Violation(rule, f"{context}{differs.sum()} of {total} elements differ. {example}")


def with_bits(element: Tensor) -> str:
    pattern = int(bits(element)) % 256 ** element.element_size()
    return f"{element.item()} ({pattern:#x})"
