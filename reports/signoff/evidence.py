"""Whether two runs are enough to approve anything. Each gap is one sentence, and any gap means incomplete."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from reports import explain
from reports.outcome import gaps as run_gaps
from reports.record import DEFAULT_AREAS, Run
from reports.signoff.policy import Scope, matches
from reports.text import plural

#: The statuses that say nothing of the device.
SILENT = ("skipped", "not-run")


def tested(run: Run) -> set[str]:
    return {case.backend for case in run.cases if case.status not in SILENT}


def cards(run: Run, backend: str) -> set[str]:
    """Every card that the run saw, selected or not."""
    info = run.stack.backends.get(backend)
    seen = {card.device for card in info.cards} if info else set()
    return seen or {case.device for case in run.cases if case.backend == backend}


def counterparts(baseline: Run, candidate: Run) -> dict[str, str]:
    """For each backend of the candidate, the baseline's: the same name, or the only other one on the same cards."""
    old, new = tested(baseline), tested(candidate)
    pairs = {backend: backend for backend in old & new}
    if len(old - new) == len(new - old) == 1:
        (before,), (after,) = old - new, new - old
        if _models(baseline, before) == _models(candidate, after):
            pairs[after] = before
    return pairs


def _models(run: Run, backend: str) -> set[str]:
    return {explain.model(run.stack, backend, device) for device in cards(run, backend)}


def fewer_cards(baseline: Run, candidate: Run, before: str, after: str) -> bool:
    old, new = ({c.device for c in run.cases if c.backend == b} for run, b in ((baseline, before), (candidate, after)))
    return len(new) < len(old)


def gaps(baseline: Run, candidate: Run, scope: Scope) -> list[str]:
    required = [name for name in candidate.catalogue if scope.has_case(name)]
    return [
        *_of_the_pair(baseline, candidate),
        *_of_the_catalogue(baseline, candidate, scope, required),
        *_of_the_backends(baseline, candidate, scope, required),
    ]


def _of_the_pair(baseline: Run, candidate: Run) -> Iterator[str]:
    if baseline.id == candidate.id or structs.replace(baseline, id=candidate.id) == candidate:
        yield "the baseline and the candidate are the same run"
    if candidate.settings.seed != baseline.settings.seed:
        yield f"the runs had different inputs: run the candidate with --seed {baseline.settings.seed}"
    if candidate.settings.depth == "smoke":
        yield "the candidate ran at smoke depth; approval needs standard or full"


def _of_the_catalogue(baseline: Run, candidate: Run, scope: Scope, required: list[str]) -> Iterator[str]:
    if not candidate.catalogue:
        yield "the candidate does not list the cases of a default run, so it cannot be shown to have run them"
        return
    if not required:
        yield "the scope leaves no case to require"
    areas = {name.partition("/")[0] for name in candidate.catalogue}
    for area in scope.areas or DEFAULT_AREAS:
        if area not in areas and not any(case.area == area for case in candidate.cases):
            yield f"the candidate has no case of the area {area}"
    for pattern in scope.cases:
        if not any(matches(name, pattern) for name in candidate.catalogue):
            yield f"the scope requires {pattern}, which matches no default case"
    lost = sorted(filter(scope.has_case, set(baseline.catalogue) - set(candidate.catalogue)))
    if lost and not _may_be_newer(baseline, candidate):
        yield f"the candidate's suite is no newer than the baseline's, yet lacks {_some(lost)}"


def _may_be_newer(baseline: Run, candidate: Run) -> bool:
    from packaging.version import InvalidVersion, Version

    old, new = baseline.stack, candidate.stack
    if old.suite == new.suite:
        return old.revision != new.revision
    try:
        return Version(new.suite) > Version(old.suite)
    except InvalidVersion:
        return False


def _of_the_backends(baseline: Run, candidate: Run, scope: Scope, required: list[str]) -> Iterator[str]:
    rows = [
        case
        for case in candidate.cases
        if scope.has_backend(case.backend) and scope.has_device(case.device) and scope.has_case(case.id)
    ]
    infos = {name: info for name, info in candidate.stack.backends.items() if scope.has_backend(name)}
    within = structs.replace(candidate, cases=rows, stack=structs.replace(candidate.stack, backends=infos))
    yield from (f"candidate: {gap}" for gap in run_gaps(within))
    listed: dict[tuple[str, str], set[str]] = defaultdict(set)
    for case in rows:
        listed[case.backend, case.device].add(case.id)
    here = {backend for backend, _ in listed} | {name for name, info in infos.items() if info.state != "absent"}
    wanted = scope.backends or sorted(tested(baseline))
    for backend in wanted:
        if backend.lower() not in {name.lower() for name in here}:
            yield f"the candidate has no result for the backend {backend}"
    pairs = counterparts(baseline, candidate)
    for backend in sorted(here):
        own = [case for case in rows if case.backend == backend]
        if skipped := [case for case in own if case.status == "skipped"]:
            yield f"{backend}: {plural(len(skipped), 'case')} skipped in the candidate: {skipped[0].message}"
            continue
        before = pairs.get(backend)
        if before is None:
            yield f"{backend}: the two runs have no results to compare"
        for role, run, name in (("candidate", candidate, backend), ("baseline", baseline, before)):
            if any(case.backend == name and explain.simulated(run.stack, case) for case in run.cases):
                yield f"{backend}: the {role} is simulated, which is no evidence about hardware"
        devices = cards(candidate, backend)
        if scope.devices:
            devices = set(map(str, scope.devices))
        elif before and len(devices) < len(cards(baseline, before)):
            had = len(cards(baseline, before))
            yield f"{backend}: the candidate saw {plural(len(devices), 'card')} and the baseline {had}"
        for device in sorted(devices) or [""]:
            if missing := [name for name in required if name not in listed[backend, device]]:
                yield f"{explain.card(backend, device)}: the candidate is missing {_some(missing)}"


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} required cases, such as {names[0]}"
