"""Seeded properties of sign-off: ordinary upgrades are approved, and none still is after one harmful edit."""

import random
from copy import deepcopy
from datetime import date

import pytest
from msgspec import structs

from reports.record import FAILURES
from reports.signoff.policy import Options, Waiver
from reports.signoff.verdict import decide
from tests.reports.records import SWIGLU, WRONG, as_released, change, core_run

SEEDS = range(25)
OPTIONS = Options(date(2026, 3, 10), block_slowdowns=True)
KNOWN_FAULT = "attention/dense/dtype=float32,keys=129"
TERMS = {"backend": "*", "driver": "*", "owner": "lab", "ticket": "1", "reason": "known", "expires": date.max}
WAIVERS = [Waiver(case=KNOWN_FAULT, status="failed", **TERMS)]


def upgrade(rng):
    """A baseline with some limits and a waived fault, and a candidate that differs only in harmless ways."""
    old = change(core_run(1, cards=rng.randint(1, 3)), KNOWN_FAULT, **WRONG)
    spare = sorted({case.id for case in old.cases if "/other/" in case.id})
    first, second, declined, deep = rng.sample(spare, 4)
    for name in (first, second):
        change(old, name, status="degraded", rule="precision.float32", ratio=rng.uniform(1.1, 500))
    change(old, declined, status="unsupported", ratio=None, kernels={})
    change(old, SWIGLU, timings=[1.0, 1.01, 1.02])
    old.catalogue.remove(deep)

    new = deepcopy(old)
    new.id, new.started, new.stack.revision = "new", "2026-03-02T02:00:00Z", str(rng.random())
    new.stack.host = rng.choice(["lab-1", "lab-2"])
    info = new.stack.backends["cuda"]
    info.versions, info.revision = {"driver": "560.1"}, rng.choice([1, 1, 2])
    for card, other in zip(info.cards, rng.sample(old.stack.backends["cuda"].cards, len(info.cards)), strict=True):
        card.id = other.id
    for case in new.cases:
        if case.ratio:
            case.ratio *= rng.uniform(0.5, 3)
        if rng.random() < 0.1:
            case.revision = 2
        if rng.random() < 0.1:
            case.kernels = {f"{name}_v2": fused for name, fused in case.kernels.items()}
    for name in rng.sample([second, KNOWN_FAULT], rng.randint(0, 2)):
        change(new, name, status="passed")
    new.catalogue.append("rope/added")
    added = {"id": "rope/added", "status": rng.choice(["passed", "degraded", "unsupported"]), "op": "added"}
    new.cases += [structs.replace(case, **added) for case in new.cases if case.id == "rope/basic"]
    rng.shuffle(new.cases)
    return rng.choice([old, as_released(deepcopy(old))]), new


def passing(case):
    return case.status == "passed" and case.id not in (KNOWN_FAULT, "rope/added")


def degraded(case):
    return case.status == "degraded" and case.id != "rope/added"


def fused(case):
    return case.kernels and case.status == "passed"


def timed(case):
    return case.timings


#: Each has the rows that it applies to, and their new fields.
ROW_EDITS = {
    **{status: (passing, {"status": status}) for status in [*sorted(FAILURES), "unsupported", "skipped", "not-run"]},
    "degraded": (lambda case: passing(case) and case.core, {"status": "degraded"}),
    "declined": (degraded, {"status": "unsupported"}),
    "another rule": (degraded, {"rule": "range.nan"}),
    "larger error": (degraded, {"ratio": 5000.0}),
    "no error": (degraded, {"ratio": None}),
    "flaky": (passing, {"flaky": True}),
    "simulated": (passing, {"simulated": True}),
    "composed": (fused, {"kernels": {"mul, add": False}}),
    "no kernels": (fused, {"kernels": {}}),
    "renamed": (passing, {"id": "rope/renamed"}),
    "slower": (timed, {"timings": [2.0, 2.01, 2.02]}),
    "noisy": (timed, {"timings": [1.0, 300.0, 400.0]}),
    "no timings": (timed, {"timings": []}),
    "another failure": (lambda case: case.id == KNOWN_FAULT, {"status": "crashed"}),
}


def drop_row(rng, run):
    run.cases.remove(rng.choice(run.cases))


def drop_case(rng, run):
    name = rng.choice([case.id for case in run.cases if case.id != "rope/added"])
    run.cases = [case for case in run.cases if case.id != name]
    run.catalogue = [each for each in run.catalogue if each != name]


def drop_card(rng, run):
    cards = run.stack.backends["cuda"].cards
    gone = cards.pop(rng.randrange(len(cards)))
    run.cases = [case for case in run.cases if case.device != gone.device]


RUN_EDITS = {
    "row": drop_row,
    "case": drop_case,
    "card": drop_card,
    "catalogue": lambda rng, run: run.catalogue.clear(),
    "stack": lambda rng, run: run.stack.backends.clear(),
    "end": lambda rng, run: setattr(run, "finished", None),
    "date": lambda rng, run: setattr(run, "started", "2026-02-01T02:00:00Z"),
    "seed": lambda rng, run: setattr(run.settings, "seed", 1),
    "model": lambda rng, run: setattr(rng.choice(run.stack.backends["cuda"].cards), "name", "Card Y"),
    "problem": lambda rng, run: run.problems.append("interrupted"),
}


def verdict(old, new):
    return decide(old, new, WAIVERS, None, OPTIONS).verdict


@pytest.mark.parametrize("seed", SEEDS)
def test_an_ordinary_upgrade_is_approved(seed):
    assert verdict(*upgrade(random.Random(seed))) == "approved"


@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_that_worsens_a_result_is_approved(seed):
    rng = random.Random(seed)
    old, new = upgrade(rng)
    for name, (applies, fields) in ROW_EDITS.items():
        case = rng.choice(list(filter(applies, new.cases)))
        edited = structs.replace(new, cases=list(new.cases))
        # On every card too, so that no sibling gives it away.
        change(edited, case.id, rng.choice([case.device, None]), **fields)
        assert verdict(old, edited) != "approved", name


@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_that_removes_evidence_is_approved(seed):
    rng = random.Random(seed)
    old, new = upgrade(rng)
    for name, edit in RUN_EDITS.items():
        edited = deepcopy(new)
        edit(rng, edited)
        assert verdict(old, edited) != "approved", name


@pytest.mark.parametrize("seed", SEEDS)
def test_removing_the_baselines_result_hides_no_worsening(seed):
    rng = random.Random(seed)
    old, new = upgrade(rng)
    for name, (applies, fields) in ROW_EDITS.items():
        case = rng.choice([case for case in new.cases if applies(case) and case.id in old.catalogue])
        if name not in ("no kernels", "no timings"):
            edited = change(structs.replace(new, cases=list(new.cases)), case.id, **fields)
            thinner = structs.replace(old, cases=[each for each in old.cases if each.id != case.id])
            assert verdict(thinner, edited) != "approved", name
