"""Compare an output with its reference, element by element."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformance.harness.verdict import Verdict, Violation
from conformance.reference.rounding import Expected, Part
from reports.record import UNBOUNDED, Worst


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
            axes = torch.meshgrid(*map(torch.arange, expected.grouped), indexing="ij")
            flat = np.ravel_multi_index(tuple(int(axis[part.where][local]) for axis in axes), expected.grouped)
            values = (f"{float(t.expand_as(ratio)[local]):.9g}" for t in (part.want, got, bound))
            self.worst = Worst([int(i) for i in np.unravel_index(flat, expected.shape)], *values)
        self.ratio = max(self.ratio, top)
        self.count += int((ratio > 1).sum()) if top > 1 else 0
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


def check_form(got: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tuple(got.shape) != shape or got.dtype != dtype:
        raise Violation("form.result", f"expected {list(shape)} of {dtype}, got {list(got.shape)} of {got.dtype}")


def check_close(verdict: Verdict, got: Tensor, expected: Expected, rule: str, context: str = "") -> None:
    """Over the MUST bound breaks `rule`, which may be only a SHOULD. Between the bounds is a matter of precision."""
    check_form(got, expected.shape, expected.dtype)
    grouped = got.reshape(expected.grouped)
    must, should, keyless = Excess(), Excess(), Excess()
    for part in expected.parts if got.numel() else ():
        block, keyed = grouped[part.where].double(), None
        if part.keyless is not None:
            keyless.add(block, part, part.bound, expected, part.keyless)
            keyed = ~part.keyless
        if should.add(block, part, part.bound, expected, keyed):
            must.add(block, part, part.bound + part.coarse(), expected, keyed)
    verdict.measured(min(should.ratio, UNBOUNDED))
    if must.count:
        verdict.breach(must.violation(rule, "MUST", got.numel(), context))
    if should.count:
        verdict.breach(should.violation("precision.float32", "SHOULD", got.numel(), context))
    if keyless.count:
        verdict.breach(keyless.violation("edges.no-key", "SHOULD", got.numel(), context))
