"""One process of a selftest: it runs cases just as a real run does."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch

from backends.base import METHODS
from conformance.commands.selftest import AREAS, earlier_catches
from conformance.commands.selftest.score import TOO_DEEP, Result
from conformance.faults import Specimen, specimens
from conformance.harness.case_run import CaseRun, assignments
from conformance.harness.catalogue import CaseSpec, catalogue
from conformance.harness.holder import CardHolder
from conformance.harness.options import Options
from conformance.harness.runtime import for_keeps
from conformance.harness.survey import Installation, survey
from reports.record import Case, Depth, with_mode

#: What a card that serves only in bfloat16 cannot run.
OTHER_FLOATS = {"float16", "float32", "float64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"}


@cache
def examiner(scratch: Path, seed: int, depth: Depth) -> "Examiner":
    torch.set_num_threads(1)
    with for_keeps():
        return Examiner(scratch, seed, depth)


class Examiner:
    def __init__(self, scratch: Path, seed: int, depth: Depth) -> None:
        self.scratch, self.options = scratch, Options(seed=seed, depth=depth, area=list(AREAS))
        self.specs = {spec.id: spec for spec in catalogue(self.options)}
        self.holder = CardHolder(scratch, 1)
        #: The host takes no lease, so the plain backend's process can stay there from one specimen to the next.
        self.host_holder = CardHolder(scratch, 1)
        self.installation = cache(lambda name: survey(scratch, Options(backend=[name]))[0])
        self.passes = cache(lambda backend, name: self.attempt(name, self.installation(backend)).status == "passed")

    def planted(self, specimen: Specimen) -> Installation:
        name = with_mode(f"conformance.faults:{specimen.name}", specimen.mode)
        if specimen.base == "cpu" and specimen.replacements.keys() <= METHODS:
            # It would say the same of the machine as its base, and asking takes longer than most catches.
            return replace(self.installation("cpu"), name=name, simulated=True)
        return self.installation(name)

    def start(self, name: str, installation: Installation) -> CaseRun:
        holder = self.host_holder if installation.name == "cpu" else self.holder
        # The last card, whose index is not 0 where there are several.
        return CaseRun(assignments(self.specs[name], installation)[-1], holder, self.options)

    def attempt(self, name: str, installation: Installation) -> Case:
        return self.start(name, installation).run()

    @cached_property
    def decoder_methods(self) -> dict[str, set[str]]:
        """The cases of the decoder name no method, so each is watched."""
        called = {}
        for spec in self.specs.values():
            if spec.area == "model" and spec.depth != "full":
                run = self.start(spec.id, self.installation("cpu"))
                run.run()
                called[spec.id] = {method for method, _ in run.observed.methods}
        return called

    def relevant(self, specimen: Specimen) -> Iterator[str]:
        """Its last catch, and the cases of its methods. A fault that those miss also meets the rest of its area."""
        last_catch = earlier_catches().get(specimen.name, "")
        if last_catch in self.specs:
            yield last_catch
        is_deep = specimen.depth == "full"
        at_its_depth = [spec for spec in self.specs.values() if (spec.depth == "full") == is_deep]
        specs = [spec for spec in at_its_depth if spec.runs_in(specimen.mode)]
        methods = specimen.replacements.keys()
        own = [spec for spec in specs if not methods.isdisjoint(spec.methods)]
        if not is_deep:
            own += [spec for spec in specs if not methods.isdisjoint(self.decoder_methods.get(spec.id, ()))]
        yield from likeliest_first(own, specimen.area)
        if not is_deep and (specimen.is_fault or not own):
            yield from likeliest_first([spec for spec in specs if spec.area == specimen.area], specimen.area)

    def examine(self, name: str) -> Result:
        specimen, start = specimens()[name], time.monotonic()
        result = Result(name, specimen.area, specimen.kind, specimen.is_fault, specimen.report)
        if specimen.depth == "full" and self.options.depth != "full":
            result.not_tried = TOO_DEEP
            return result
        installation = self.planted(specimen)
        plain = with_mode(specimen.base, specimen.mode)
        last_catch = earlier_catches().get(name)
        acceptable = {"passed", "unsupported"}
        if specimen.deserves == "passed-or-degraded":
            acceptable.add("degraded")
        tried = set()
        for case_id in self.relevant(specimen):
            if case_id in tried:
                continue
            tried.add(case_id)
            case = self.attempt(case_id, installation)
            # What the plain backend does not pass either says nothing of the specimen.
            if catches(specimen, case) and self.passes(plain, case_id):
                result.caught_by = case_id
                result.in_bfloat16 = in_bfloat16(self.specs[case_id])
                result.not_tried = ""
                break
            if lacked_memory(case):
                # Where the case that caught it last has run, a larger one that could not is no excuse.
                if specimen.is_fault and last_catch in (None, case_id):
                    result.not_tried = result.not_tried or f"{case_id} {case.message}"
                    if last_catch and specimen.depth == "full":
                        break  # The other deep cases would take minutes.
            elif case.status not in acceptable and self.passes(plain, case_id):
                result.remarks.append(f"{case.status} {case_id}: {case.message[:300]}")
        self.holder.close()
        result.cases, result.seconds = len(tried), time.monotonic() - start
        return result


def likeliest_first(specs: list[CaseSpec], area: str) -> list[str]:
    """Those of this area, in bfloat16 and of little memory. The tests take turns, since a fault shows in few."""
    turns: Counter[object] = Counter()
    order = {}
    for spec in specs:
        kind = spec.area != area, not in_bfloat16(spec), spec.needs.memory + spec.needs.reserved
        turns[spec.test, kind] += 1
        order[spec.id] = *kind, turns[spec.test, kind]
    return sorted(order, key=order.__getitem__)


def in_bfloat16(spec: CaseSpec) -> bool:
    return not OTHER_FLOATS & set(spec.needs.dtypes)


def lacked_memory(case: Case) -> bool:
    return case.status in ("unsupported", "not-run") and bool(re.match(r"needs [\d.]+ GiB", case.message))


def catches(specimen: Specimen, case: Case) -> bool:
    """A fault that breaks a MUST is caught only by `failed`, and no fault by an error that was not planted."""
    if specimen.deserves == "raises":
        return case.status in ("error", "crashed") and "Planted" in case.message + case.stderr
    if "the device raised" in case.message:
        return False
    if specimen.deserves == "degraded":
        return case.status in ("degraded", "failed")
    return specimen.deserves == "failed" and case.status == "failed"
