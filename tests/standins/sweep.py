"""Send every default case's calls to adapters in this process, and see what becomes of each. No value is judged.

    found = sweep([Target("a2", adapter, around=lambda: chip("a2")), ...])
    assert problems(found["a2"]) == []

Tensors reach an adapter through its `to_device`, and may come out of it fake. Huge ones come from its
`reserve_tensor`, and the sweep neither writes nor reads them. It reads no result either.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from traceback import extract_tb
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from backends.base import Backend
from backends.spec import Unsupported
from conformance.device.watched import Watched
from conformance.harness.catalogue import CaseSpec, catalogue
from conformance.harness.options import Options
from reports.outcome import NARROW
from tests.standins.sent import sent_by

#: From the best to the worst. A case has the status of its worst call.
STATUSES = ("served", "declined", "raised")


@dataclass(frozen=True)
class Target:
    name: str
    adapter: Backend  #: It has acquired its card.
    #: Entered around everything that the adapter is asked: it can select a chip, or a FakeTensorMode.
    around: Callable[[], AbstractContextManager] = nullcontext
    #: In `graph` or `compiled`, that mode's cases are sent with `static` set. Nothing is captured or compiled.
    mode: str = "eager"

    def takes(self, spec):
        # A decoder mixes static steps with others.
        return spec.runs_in(self.mode) and (self.mode == "eager" or spec.area != "model")


class Answer(NamedTuple):
    status: Literal["served", "declined", "raised"]
    reason: str = ""
    kernels: frozenset[str] = frozenset()


class Swept(NamedTuple):
    spec: CaseSpec
    status: Literal["served", "declined", "raised"]
    reason: str
    kernels: frozenset[str]


def default_cases():
    """All but those that start processes of their own, or need no device."""
    in_process = {"device", "draw", "observed"}
    return [spec for spec in catalogue(Options()) if "device" in spec.fixtures and set(spec.fixtures) <= in_process]


def placed(adapter, value):
    if isinstance(value, tuple | list):
        return type(value)(placed(adapter, item) for item in value)
    if isinstance(value, torch.Generator):
        generator = adapter.generator()
        generator.manual_seed(0)
        return generator
    if not isinstance(value, Tensor):
        return value
    base = value if value._base is None else value._base
    if not base.is_contiguous() or base.dtype != value.dtype:  # A kernel's result, which a decoder hands on.
        return adapter.to_device(value)
    buffer = adapter.reserve_tensor(base.shape, base.dtype) if base.is_meta else adapter.to_device(base)
    if base is value:
        return buffer
    return buffer.as_strided(value.shape, value.stride(), value.storage_offset() - base.storage_offset())


def described(error):
    place = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename.rpartition('/')[2]}:{place.lineno})"


class Sweeper:
    """One target, and the answers that it has given."""

    def __init__(self, target):
        self.target = target
        self.answers = {}
        self.backend = Watched()
        self.backend.watch(target.adapter)
        with target.around():
            self.traits = target.adapter.traits()

    def send(self, sent):
        adapter, method = self.target.adapter, getattr(self.backend, sent.method)
        if self.target.mode != "eager":
            method = adapter.statically(method)
        self.backend.forget()
        try:
            is_from_host = sent.method == "to_device"
            args = sent.args if is_from_host else placed(adapter, sent.args)
            method(*args, **{name: placed(adapter, value) for name, value in sent.kwargs.items()})
        except Unsupported as limit:
            return Answer("declined", str(limit))
        except Exception as error:
            limit = adapter.documented_limit(error)
            return Answer("declined", limit) if limit else Answer("raised", described(error))
        return Answer("served", kernels=frozenset(self.backend.kernels))

    def unmet(self, spec):
        return spec.needs.unmet(self.target.adapter.device_type, 1, self.traits)

    def in_its_dtypes(self, spec):
        """The twin that a run would put in the case's place, or else the case."""
        twins = spec.twins() if self.unmet(spec) else ()
        others = (twin for twin in twins if twin.id not in twin.siblings or twin.depth == "full")
        return next((twin for twin in others if not self.unmet(twin)), spec)

    def case(self, spec, calls):
        if unmet := self.unmet(spec):
            return Swept(spec, *Answer("declined", unmet))
        for key, sent in calls.items():
            if key not in self.answers:
                with self.target.around():
                    self.answers[key] = self.send(sent)
        answers = [self.answers[key] for key in calls]
        worst = max(answers, key=lambda answer: STATUSES.index(answer.status), default=Answer("served"))
        return Swept(spec, worst.status, worst.reason, frozenset().union(*(answer.kernels for answer in answers)))


def sweep(targets, specs=None):
    """By the name of each target, what became of each case. Inputs are made once for all targets."""
    sweepers = [Sweeper(target) for target in targets]
    found = {target.name: [] for target in targets}
    for spec in default_cases() if specs is None else specs:
        takers = [sweeper for sweeper in sweepers if sweeper.target.takes(spec)]
        calls = {}
        for sweeper in takers:
            own = sweeper.in_its_dtypes(spec)
            if own.id not in calls:
                calls[own.id] = sent_by(own)
            found[sweeper.target.name].append(sweeper.case(own, calls[own.id]))
    return found


def problems(swept):
    """Each case that raised, and each core call that is declined in every 16-bit dtype and block size."""
    found = [f"{case.spec.id} raised {case.reason}" for case in swept if case.status == "raised"]
    variants = defaultdict(list)
    for case in swept:
        if case.spec.group.core and case.spec.dtype in (*NARROW, ""):
            variants[case.spec.group.core].append(case)
    for core, cases in variants.items():
        if all(case.status == "declined" for case in cases):
            found.append(f"the core call '{core}' is always declined: {cases[0].reason}")
    return found


def summary(swept):
    """For a person to read: how many cases had each status and reason."""
    counts = Counter((case.status, case.spec.op, case.reason) for case in swept if case.status != "served")
    served = sum(case.status == "served" for case in swept)
    lines = [f"{count} {status}, {op}: {reason}" for (status, op, reason), count in sorted(counts.items())]
    return "\n".join([f"{served} of {len(swept)} served", *lines])
