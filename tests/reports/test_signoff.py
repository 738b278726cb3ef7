import random
from datetime import date

import pytest
from msgspec import structs

from reports.record import FAILURES, STATUSES, BackendInfo
from reports.signoff import sheet, speed
from reports.signoff.policy import Options, Scope
from reports.signoff.verdict import decide
from tests.reports.records import DENSE, IDS, SPEED, SWIGLU, WRONG, as_released, change, core_id, core_run, make_run

TODAY = date(2026, 3, 10)


@pytest.fixture
def old():
    return make_run(1)


@pytest.fixture
def new():
    return make_run(2, driver="560.28.03")


def judge(old, new, scope=None, **options):
    return decide(old, new, [], scope, Options(TODAY, **options))


def outcome(old, new, scope=None, **options):
    verdict = judge(old, new, scope, **options)
    return verdict.verdict, *sorted({change.kind for change in verdict.changes})


def keep(run, wanted):
    run.cases = list(filter(wanted, run.cases))
    return run


def test_a_clean_upgrade_is_approved_with_its_stack_change_shown(old, new):
    assert outcome(old, new) == ("approved",)
    assert "550.54.15 -> 560.28.03" in sheet.as_text(judge(old, new))


@pytest.mark.parametrize("after", STATUSES)
@pytest.mark.parametrize("before", STATUSES)
def test_every_transition(old, new, before, after):
    rejected = {("passed", "degraded"), ("passed", "unsupported"), ("degraded", "unsupported")}
    if after in FAILURES or (before, after) in rejected:
        expected = "rejected"
    elif after in ("skipped", "not-run") or (before in ("skipped", "not-run") and after != "passed"):
        expected = "incomplete"
    else:
        expected = "approved"
    assert judge(change(old, SWIGLU, status=before), change(new, SWIGLU, status=after)).verdict == expected


def test_a_wrong_answer_that_comes_and_goes_is_rejected(old, new):
    assert outcome(old, change(new, DENSE, flaky=True)) == ("rejected", "intermittent")


def test_a_card_unlike_its_siblings_is_rejected_even_if_it_always_was(old, new):
    for run in (old, new):
        change(run, DENSE, "1", status="degraded")
    assert outcome(old, new) == ("rejected", "sibling")
    for run in (old, new):
        run.stack.backends["cuda"].cards[1].name = "Card Y"
    assert outcome(old, new) == ("approved",)


def add_backend(run, name="hpu", status="passed"):
    other = make_run(backend=name, model="Card H")
    run.stack.backends |= other.stack.backends
    run.cases += [structs.replace(case, status=status) for case in other.cases]


def hide_card(run):
    keep(run, lambda case: case.device == "0").stack.backends["cuda"].cards.pop()


def shrink(run, wanted):
    keep(run, lambda case: wanted(case.id)).catalogue = list(filter(wanted, run.catalogue))


def rename(run, name):
    run.stack.backends = {name: run.stack.backends["cuda"]}
    run.cases = [structs.replace(case, backend=name) for case in run.cases]


def both(action):
    return lambda old, new: [action(old), action(new)]


SHORTCUTS = {
    "one area": (both(lambda run: keep(run, lambda case: case.area == "swiglu")), "missing 11 required cases"),
    "one case less": (both(lambda run: keep(run, lambda case: case.id != SPEED)), f"missing {SPEED}"),
    "one row less": (lambda old, new: new.cases.pop(), "cuda:1: the candidate is missing collectives/basic"),
    "one card selected": (both(lambda run: keep(run, lambda case: case.device == "0")), "cuda:1"),
    "one card hidden": (lambda old, new: hide_card(new), "saw 1 card and the baseline 2"),
    "no rows": (lambda old, new: new.cases.clear(), "no case was run"),
    "smoke": (lambda old, new: setattr(new.settings, "depth", "smoke"), "smoke"),
    "same id": (lambda old, new: setattr(new, "id", old.id), "same run"),
    "killed": (lambda old, new: setattr(new, "finished", None), "cut short"),
    "interrupted": (lambda old, new: new.problems.append("interrupted"), "interrupted"),
    "no catalogue": (both(lambda run: run.catalogue.clear()), "does not list the cases"),
    "area left out of the catalogue": (both(lambda run: shrink(run, lambda name: "rope" not in name)), "area rope"),
    "smaller catalogue": (lambda old, new: shrink(new, lambda name: name != SPEED), "is smaller"),
    "older candidate": (lambda old, new: setattr(new, "started", "2026-02-01T00:00:00Z"), "older than the baseline"),
    "another card model": (
        lambda old, new: [setattr(card, "name", "Card Y") for card in new.stack.backends["cuda"].cards],
        "ran on Card X and the candidate on Card Y",
    ),
    "smaller catalogue of a newer suite": (
        lambda old, new: [shrink(new, lambda name: name != SPEED), setattr(new.stack, "suite", "9.0")],
        "is smaller",
    ),
    "backend left out": (lambda old, new: add_backend(old), "no result for the backend hpu"),
    "backend without a baseline": (lambda old, new: add_backend(new), "hpu: the two runs have no results"),
    "backend swapped": (lambda old, new: rename(new, "cuda-flash"), "no result for the backend cuda"),
    "backend absent": (both(lambda run: add_backend(run, status="skipped")), "hpu: 28 cases skipped"),
    "backend broken": (lambda old, new: new.stack.backends.update(npu=BackendInfo("broken")), "npu"),
    "simulated candidate": (lambda old, new: change(new, DENSE, simulated=True), "candidate is simulated"),
    "simulated baseline": (
        lambda old, new: setattr(old.stack.backends["cuda"], "simulated", True),
        "baseline is simulated",
    ),
    "empty baseline": (lambda old, new: old.cases.clear(), "no results to compare"),
    "another seed": (lambda old, new: setattr(new.settings, "seed", 7), "--seed 0"),
    "no attention in 16 bits": (both(lambda run: change(run, DENSE, status="unsupported")), "every 16-bit case"),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_no_way_of_running_less_is_approved(old, new, name):
    shorten, words = SHORTCUTS[name]
    shorten(old, new)
    verdict = judge(old, new)
    assert verdict.verdict == "incomplete"
    assert words in "\n".join(verdict.gaps)


def test_a_copy_of_the_baseline_under_another_id_is_the_same_run(old):
    assert judge(old, structs.replace(old, id="copy")).verdict == "incomplete"


def test_a_failure_wins_over_a_gap(old, new):
    new.finished = None
    assert judge(old, change(new, DENSE, **WRONG)).verdict == "rejected"


def test_a_worsening_is_found_under_another_backend_name(old, new):
    rename(change(new, DENSE, status="degraded"), "mine:Backend")
    assert outcome(old, new) == ("rejected", "worse")


def test_a_thin_baseline_cannot_hide_a_worsening(old, new):
    keep(old, lambda case: case.id != DENSE)
    assert outcome(old, new) == ("approved", "new")
    assert outcome(old, change(new, DENSE, status="degraded")) == ("incomplete", "unjudged")


def test_a_thin_baseline_cannot_hide_a_composed_kernel_or_a_slowdown():
    name = core_id("rope", "rope")
    old = keep(core_run(1), lambda case: case.id != name)
    new = change(core_run(2), name, kernels={"mul, cat": False}, timings=[1.0] * 3)
    assert outcome(old, new) == ("incomplete", "new", "unjudged", "untimed")
    for case in old.cases + new.cases:
        case.kernels = {"mul, cat": False}
    assert outcome(old, new) == ("approved", "new", "untimed")


DEGRADED = {"status": "degraded", "rule": "precision.float32", "ratio": 439.0}
FALLS = {
    "a lower status": ({}, DEGRADED),
    "a refusal": ({}, {"status": "unsupported"}),
    "another rule": (DEGRADED, DEGRADED | {"rule": "range.nan"}),
    "one more rule": (DEGRADED, DEGRADED | {"also_broken": ["effects.repeat"]}),
    "ten times the error": (DEGRADED, DEGRADED | {"ratio": 4390.0}),
    "a composed kernel": ({"kernels": {"flash": True}}, {"kernels": {"matmul, softmax": False}}),
    "its last fused part": ({"kernels": {"gather": False, "sdpa": True}}, {"kernels": {"gather": False, "bmm": False}}),
    "a composed origin": ({"kernels": {"a": True}, "origin": "own"}, {"kernels": {"a": True}, "origin": "composed"}),
}


@pytest.mark.parametrize("name", FALLS)
def test_a_fall_rejects_and_across_a_revision_is_incomplete(old, new, name):
    before, after = FALLS[name]
    change(old, SWIGLU, **before)
    assert judge(old, change(new, SWIGLU, **after)).verdict == "rejected"
    assert judge(old, change(new, SWIGLU, fingerprint="any")).verdict == "rejected"
    assert judge(old, change(new, SWIGLU, revision=2)).verdict == "incomplete"
    change(new, SWIGLU, revision=1).stack.backends["cuda"].revision = 2
    assert outcome(old, new) == ("incomplete", "unjudged")
    assert judge(old, change(new, SWIGLU, status="failed")).verdict == "rejected"


def test_less_than_ten_times_the_error_and_another_fused_kernel_are_only_shown(old, new):
    change(old, SWIGLU, **DEGRADED, kernels={"flash2": True})
    change(new, SWIGLU, **DEGRADED | {"ratio": 4389.0}, kernels={"flash3": True})
    assert outcome(old, new) == ("approved", "grew", "kernel")


def test_composed_kernels_lead_the_sheet_and_each_origin_is_named():
    new = change(core_run(2), core_id("rope", "rope"), kernels={"mul, cat": False}, origin="inherited")
    verdict = judge(core_run(1), new)
    assert sheet.sections(verdict)[0].title == "Kernels that became composed"
    assert verdict.candidate.results["cuda, inherited"] == "rope"
    for render in (sheet.as_text, sheet.as_markdown, sheet.as_html):
        for words in ("2 became composed", "inherited: mul, cat (composed)", "52 own, 2 inherited", "(serving)"):
            assert words in render(verdict)


@pytest.mark.parametrize("age", [as_released, lambda run: run])
def test_two_runs_that_decline_a_core_op_are_not_approved(age):
    old, new = (age(core_run(day)) for day in (1, 2))
    for case in old.cases + new.cases:
        if case.op == "rms_norm":
            case.status = "unsupported"
    verdict = judge(old, new)
    assert verdict.verdict == "incomplete"
    assert "rms_norm" in verdict.gaps[0]
    assert "6 unsupported" in sheet.as_text(verdict)


@pytest.mark.parametrize("status", ["passed", "failed", "unsupported"])
def test_a_case_beyond_the_default_run_must_be_repeated_or_excluded(new, status):
    old = change(make_run(1, ids=[*IDS, "model/rank_rope"]), "model/rank_rope", status=status)
    old.catalogue.pop()
    assert "cuda:0: the candidate is missing model/rank_rope" in judge(old, new).gaps
    assert outcome(old, new, Scope(exclude=["model/rank_*"])) == ("approved", "dropped")


def test_a_scope_can_admit_a_rollback_or_another_card_model(old, new):
    assert outcome(new, old, Scope(other_cards=True)) == ("incomplete",)
    assert outcome(new, old, Scope(older_candidate=True)) == ("approved",)
    other = make_run(2, model="Card Y")
    assert outcome(old, other, Scope(older_candidate=True)) == ("incomplete",)
    assert outcome(old, other, Scope(other_cards=True)) == ("approved",)


def test_a_card_is_compared_with_itself_at_any_index(old, new):
    first, second = new.stack.backends["cuda"].cards
    first.id, second.id = second.id, first.id
    change(old, SWIGLU, "0", **DEGRADED)
    change(old, SWIGLU, "1", **DEGRADED | {"ratio": 2.0})
    change(new, SWIGLU, "1", **DEGRADED)
    assert outcome(old, change(new, SWIGLU, "0", **DEGRADED | {"ratio": 2.0})) == ("approved",)
    assert outcome(old, change(new, SWIGLU, "0", **DEGRADED)) == ("rejected", "worse")


def test_another_card_stands_in_for_a_healthy_one_only(old, new):
    new.stack.backends["cuda"].cards[0].id = "spare"
    assert outcome(old, new) == ("approved",)
    change(old, DENSE, "0", **WRONG)
    (gap,) = judge(old, new).gaps
    assert "id id-0 failed in the baseline" in gap
    assert outcome(old, new, Scope(other_cards=True)) == ("approved",)


def test_a_blocked_model_is_noted_and_is_no_regression(old, new):
    new.blockers = ["M on cuda: blocked by rope"]
    assert outcome(old, new) == ("approved",)
    assert "blocked by rope" in sheet.as_text(judge(old, new))


def test_selecting_fewer_cards_is_not_blamed_on_the_driver(old, new):
    change(keep(new, lambda case: case.device == "0"), "collectives/basic", status="unsupported")
    assert outcome(old, new) == ("incomplete", "unjudged")


def test_a_baseline_outlives_a_suite_update(old):
    new = make_run(2, ids=[*IDS, "rope/added"])
    new.stack.revision = "def456"
    change(change(new, "rope/added", status="degraded"), DENSE, revision=2)
    assert outcome(old, new) == ("approved", "changed", "new")
    assert all(name in sheet.as_markdown(judge(old, new)) for name in ("rope/added", DENSE))
    assert judge(old, change(new, "rope/added", status="failed")).verdict == "rejected"


def test_fixes_and_growing_error_are_shown_and_do_not_block(old, new):
    change(old, DENSE, **WRONG)
    assert outcome(old, change(new, SWIGLU, ratio=0.59)) == ("approved", "fixed")
    assert outcome(old, change(new, SWIGLU, ratio=0.6)) == ("approved", "fixed", "grew")


def test_a_scope_narrows_what_is_required_and_is_printed(old, new):
    add_backend(old)
    keep(new, lambda case: case.area == "swiglu" and case.device == "0" and case.id != SPEED)
    scope = Scope("we serve only this", ["cuda"], [0], ["swiglu"], exclude=["*/speed/*"])
    verdict = judge(old, new, scope)
    assert verdict.verdict == "approved"
    for render in (sheet.as_text, sheet.as_markdown, sheet.as_html):
        assert all(words in render(verdict) for words in ("we serve only this", "/speed/", "narrowed scope"))
    for field in ("backends", "devices", "areas", "exclude"):
        assert judge(old, new, structs.replace(scope, **{field: []})).verdict == "incomplete"


@pytest.mark.parametrize(
    "scope",
    [
        Scope(exclude=["*"]),
        Scope(cases=["swiglu/*", "atention/*"]),
        Scope(backends=["cuda", "hpu"]),
        Scope(backends=["cdua"]),
        Scope(devices=[0, 5]),
        Scope(areas=["swiglu", "power"]),
    ],
)
def test_a_scope_that_names_what_is_not_there_approves_nothing(old, new, scope):
    assert judge(old, new, scope).verdict == "incomplete"


def test_a_scope_excuses_no_failure(old, new):
    assert judge(old, change(new, DENSE, **WRONG), Scope(areas=["swiglu"])).verdict == "rejected"


def timings(seconds, jitter=0.01):
    return [seconds * (1 + jitter * step) for step in range(7)]


def test_a_slowdown_is_reported_and_blocks_on_request(old, new):
    change(old, SPEED, timings=timings(1e-3))
    change(new, SPEED, timings=timings(1.3e-3))
    assert outcome(old, new) == ("approved", "slower")
    assert "1 ms to 1.3 ms: 30% slower" in sheet.as_text(judge(old, new))
    assert outcome(old, new, block_slowdowns=True) == ("rejected", "slower")
    assert outcome(old, new, block_slowdowns=True, slowdown=40) == ("approved",)
    assert outcome(old, change(new, SPEED, timings=timings(1.3e-3, jitter=0.2))) == ("approved",)


def test_speed_is_not_compared_across_card_models(old):
    change(old, SPEED, timings=timings(1e-3))
    new = change(make_run(2, model="Card Y"), SPEED, timings=timings(5e-3))
    assert outcome(old, new, Scope(other_cards=True)) == ("approved",)
    assert outcome(old, new, Scope(other_cards=True), block_slowdowns=True) == ("incomplete",)


@pytest.mark.parametrize("samples", [timings(1e-3, jitter=115), [1e-3], []], ids=["noisy", "few", "none"])
def test_speed_that_cannot_be_compared_is_said_so(old, new, samples):
    change(old, SPEED, timings=timings(1e-3))
    change(new, SPEED, timings=samples)
    assert outcome(old, new) == ("approved", "untimed")
    assert "Speed could not be compared for 2 results" in sheet.as_text(judge(old, new))
    assert outcome(old, new, block_slowdowns=True) == ("incomplete", "untimed")


def test_noise_between_runs_does_not_trip_and_does_not_hide_a_real_slowdown():
    rng = random.Random(0)

    def pairs(factors, sigma):
        return [(timings(rng.lognormvariate(0, sigma)), timings(rng.lognormvariate(0, sigma) * f)) for f in factors]

    assert not any(pace.slower(10) for _ in range(20) for pace in speed.compare(pairs([1] * 30, 0.15)))
    for slowed in (1, 15, 30):
        found = speed.compare(pairs([1.4] * slowed + [1] * (30 - slowed), 0.01))
        assert [pace.slower(10) for pace in found] == [True] * slowed + [False] * (30 - slowed)


def test_a_busy_host_that_slows_every_call_of_one_case_does_not_trip():
    short_cases = [(timings(1e-4), timings(1e-4, jitter=0.6))] * 6
    assert not any(pace.slower(10) for pace in speed.compare([*short_cases, (timings(0.02), timings(0.05))]))
