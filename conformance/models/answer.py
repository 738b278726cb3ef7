"""What a run says about each model that `--model` named."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import markers
from conformance.models.parts import FP8, Model
from conformance.models.plan import IN_EVERY_MODE, PREFIX, Planned, context, ops, plans
from reports.record import FAILURES, Case, Mode, ModelAnswer, Run, split_mode
from reports.text import line

#: Notes by which a case tells the answer the op that stopped it, or that it was the machine's size and no op.
OP, TOO_SMALL = "first wrong op", "machine too small"
#: How the engine's own refusal of a model starts.
REFUSED = "vLLM refuses"
#: The statuses of a case whose kernel gave a result.
COMPUTED = ("passed", "degraded", "failed")


@dataclass(frozen=True)
class Evidence:
    """The rows of one backend that bear on one model."""

    backend: str
    expected: dict[str, str]  #: The test of each case that the model needs, by the case's id.
    own: list[Case]  #: The rows of those cases.
    others: list[Case]  #: The rows of the cases that are for no model.
    in_float16: bool  #: The model is in bfloat16, which the cards lack.

    @property
    def mode(self) -> Mode:
        return split_mode(self.backend)[1]

    def with_status(self, *statuses: str) -> list[Case]:
        return [case for case in self.own if case.status in statuses]

    @property
    def declined(self) -> list[Case]:
        """Those that were not declined for the machine's size."""
        return [case for case in self.with_status("unsupported") if TOO_SMALL not in case.notes]

    @property
    def weights_do_not_fit(self) -> bool:
        return any(self.expected[case.id] == "memory" and TOO_SMALL in case.notes for case in self.own)


def twins(run: Run, backend: str, dtype: str) -> dict[str, str]:
    """For each model's case in a dtype that the cards lack, the id of the one that ran in its place.

    Another model may have a case with a twin's id. So the cards count as lacking the dtype only if they computed no
    model's case in it, in any mode.
    """
    eager = split_mode(backend)[0]
    of_models = [case for case in run.cases if case.id.startswith(PREFIX) and split_mode(case.backend)[0] == eager]
    if any(case.dtype == dtype and case.status in COMPUTED for case in of_models):
        return {}
    rows = [case for case in of_models if case.backend == backend]
    ids = {case.id for case in rows}
    declined_on_every_card = ids - {case.id for case in rows if case.status != "unsupported"}
    renamed = {name: markers.renamed(name, dtype, markers.SUBSTITUTES[dtype]) for name in declined_on_every_card}
    return {name: twin for name, twin in renamed.items() if twin != name and twin in ids}


def gather(plan: dict[str, Planned], probe: str, run: Run, backend: str) -> Evidence:
    in_float16 = twins(run, backend, "bfloat16")
    substituted = in_float16 | twins(run, backend, FP8)
    expected = {substituted.get(name, name): test for name, (test, _) in plan.items()}
    if probe:
        expected[probe] = "engine"
    cases = [case for case in run.cases if case.backend == backend]
    return Evidence(
        backend,
        expected,
        own=[case for case in cases if case.id in expected],
        others=[case for case in cases if not case.id.startswith((PREFIX, "engine/"))],
        in_float16=any(name in plan for name in in_float16),
    )


def subject(case: Case) -> str:
    """Its op, or else its test."""
    if op := case.notes.get(OP) or case.op:
        return op
    if case.id.startswith(PREFIX):
        return case.id.removeprefix(PREFIX).partition("/")[0]
    return case.area


def by_subject(cases: Iterable[Case]) -> dict[str, Case]:
    """The first case for each op, with those of a single op before the decoder's."""
    found: dict[str, Case] = {}
    for case in sorted(cases, key=lambda case: (not case.op, case.id)):
        found.setdefault(subject(case), case)
    return found


def explained(first: dict[str, Case]) -> list[str]:
    """A line for each thing that went wrong: a card that cannot be had stops every op in the same words."""
    stopped: dict[str, list[str]] = {}
    for op, case in first.items():
        stopped.setdefault(f"{case.status}: {line(case.message)}", []).append(op)
    return [f"{', '.join(names)}: {what} ({first[names[0]].id})" for what, names in stopped.items()]


def stops_serving(declined: Case, mode: Mode) -> bool:
    """An engine runs eagerly what a mode declines. And its probe is also declined for want of a reference."""
    if declined.area == "engine":
        return declined.message.startswith(REFUSED)
    return mode == "eager"


def blocking_cases(evidence: Evidence) -> dict[str, Case]:
    """The first for each op that stops the model."""
    declined = [case for case in evidence.declined if stops_serving(case, evidence.mode)]
    blocking = by_subject(evidence.with_status(*FAILURES) + declined)
    if len(blocking) > 1 and "decoder" in blocking and blocking["decoder"].status == "unsupported":
        del blocking["decoder"]  # The op that declined is named already.
    return blocking


def missing_cases(evidence: Evidence) -> list[str]:
    """A line on the cases that did not run on every card, if there are any."""
    expected = evidence.expected
    absent = expected.keys() - {case.id for case in evidence.own}
    if evidence.mode != "eager" and evidence.own:
        absent = {name for name in absent if expected[name] in IN_EVERY_MODE}
    lost = evidence.with_status("not-run", "skipped")
    tests = sorted({expected[name] for name in absent} | {expected[case.id] for case in lost})
    if not tests:
        return []
    why = f"not run ({lost[0].message})" if lost else "not selected"
    return [f"cases of {', '.join(tests)} were {why}"]


def related_cases(model: Model, evidence: Evidence) -> list[Case]:
    """Those of other areas that are in the model's ops and dtypes, or that name none."""
    used = {"", "stock_generator", *ops(model)}
    substitutes = {case.dtype for case in evidence.own} & set(markers.SUBSTITUTES.values())
    dtypes = {"", *model.dtypes, *substitutes}
    related = [case for case in evidence.others if case.dtype in dtypes and case.op in used]
    if model.tp == 1:
        return [case for case in related if case.area != "collectives"]
    return related


def reservations(model: Model, run: Run, evidence: Evidence) -> list[str]:
    """Why the model would be only partly tested, even if nothing blocks it."""
    own, mode = evidence.own, evidence.mode
    found = [f"not tested: {need}" for need in (*model.untested, *model.gaps)]
    found += dict.fromkeys(f"{TOO_SMALL}: {case.notes[TOO_SMALL]}" for case in own if TOO_SMALL in case.notes)
    related = related_cases(model, evidence)
    if failing := by_subject(case for case in related if case.status in FAILURES):
        found.append(f"other cases of this run fail in what it relies on: {', '.join(failing)}")
    coarse = by_subject(case for case in related if case.status == "degraded" and case.rule.startswith("precision."))
    if coarse:
        found.append(f"other cases of this run find reduced precision in {', '.join(coarse)}")
    if run.stack.backends[evidence.backend].simulated or any(case.simulated for case in own):
        found.append("the backend is simulated, so this says nothing of any hardware")
    found += [f"the run is incomplete: {problem}" for problem in run.problems]
    found += explained(by_subject(case for case in evidence.declined if not stops_serving(case, mode)))
    if evidence.in_float16:
        found.append("the card has no bfloat16, so it was tested in float16, whose range the model may exceed")
    if mode != "eager":
        found.append(f"only its decode steps run in the mode {mode}")
    return found


def engine_remark(model: Model, no_engine: str) -> list[str]:
    if no_engine:
        return [f"no engine was tried: {no_engine}"]
    return [] if model.probe else [f"no engine was tried: the family {model.family} has no probe"]


def scope_of(model: Model) -> str:
    parallel = f"tp {model.tp}, expert parallel" if model.expert_parallel else f"tp {model.tp}"
    return f"{' with '.join(model.dtypes)}, {parallel}, context up to {context(model)}"


def conclude(model: Model, plan: dict[str, Planned], run: Run, backend: str, no_engine: str) -> tuple[str, ModelAnswer]:
    """The words that the answer is printed with, and the answer."""
    answer = ModelAnswer(line(model.name, 200), scope_of(model), backend, "no-answer")
    if run.stack.backends[backend].state == "absent":
        answer.reasons = ["the hardware is absent"]
        return "no answer, because the hardware is absent", answer
    evidence = gather(plan, "" if no_engine else model.probe, run, backend)
    blocking = blocking_cases(evidence)
    reduced = by_subject(evidence.with_status("degraded"))
    missing = missing_cases(evidence)
    doubts = reservations(model, run, evidence)
    if blocking:
        answer.verdict, words = "blocked", f"blocked by {', '.join(blocking)}"
    elif evidence.weights_do_not_fit:
        answer.verdict, words = "does-not-fit", "blocked, because its weights do not fit"
    elif missing:
        words = "no answer, because some of its cases did not run"
    elif doubts:
        answer.verdict, words = "partly-tested", "partly tested"
    elif reduced:
        answer.verdict, words = "reduced-precision", "works with reduced precision"
    else:
        answer.verdict, words = "works", "works"
    reasons = [*explained(reduced | blocking), *missing, *doubts, *model.remarks, *engine_remark(model, no_engine)]
    answer.reasons = [line(text, 600) for text in reasons]
    answer.cases = sorted({case.id for case in evidence.own})
    answer.ops = list(blocking or reduced)
    return words, answer


def add_answers(models: tuple[Model, ...], run: Run, no_engine: Mapping[str, str]) -> None:
    """One for each model and backend. One that is blocked makes the run fail, and one with no answer incomplete."""
    # All are drawn first, so that one model's lack of an answer does not count against the next.
    conclusions = [
        conclude(model, plan, run, backend, no_engine.get(backend, ""))
        for model, plan in zip(models, plans(models), strict=True)
        for backend in run.stack.backends
    ]
    for words, answer in conclusions:
        heading = f"{answer.model} ({answer.scope}) on {answer.backend}: {words}"
        run.models.append(answer)
        run.answers.append("\n  - ".join([heading, *answer.reasons]))
        if answer.verdict in ("blocked", "does-not-fit"):
            run.blockers.append(heading)
        elif answer.verdict == "no-answer":
            run.problems.append(heading)
