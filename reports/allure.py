"""The run as Allure results. allure-pytest writes those of the cases that ran; `complete` adds the rest.

They work with Allure 2 and 3. A test's identity is its case id, backend, card model and card index, so history survives
a driver upgrade and no card's pass hides another's failure as a retry.
"""

import os
from collections.abc import Iterator, Set
from contextlib import contextmanager
from functools import lru_cache, partial
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from reports import bulk, explain, store
from reports.outcome import gaps
from reports.record import FAILURES, Case, Run, Stack
from reports.terminal import verdict
from reports.text import line, plain

RESULTS = "allure-results"
_SUFFIX = "-result.json"
#: Results to write, from which other processes repay their start.
PARALLEL_FROM = 20_000


class Category(NamedTuple):
    name: str
    status: str  #: Allure's.


#: By the tag that starts a message. Allure reads `broken` as "the test's fault", so whatever the device did is
#: `failed`, and only what was not run is `broken`.
CATEGORIES = {
    "intermittent": Category("Wrong answer that comes and goes", "failed"),
    "diagnosed": Category("Known fault of the stack or host", "failed"),
    "failed": Category("Broke a MUST rule", "failed"),
    "error": Category("Device raised an error", "failed"),
    "crashed": Category("Device process died", "failed"),
    "timeout": Category("Device never answered", "failed"),
    "degraded": Category("Broke a SHOULD rule", "passed"),
    "unsupported": Category("Unsupported", "skipped"),
    "skipped": Category("Hardware absent", "skipped"),
    "not-run": Category("Not run", "broken"),
}


def categories() -> list[dict[str, Any]]:
    """The rules of `categories.json`, in a form that Java and JavaScript read alike."""
    return [
        {"name": name, "matchedStatuses": [status], "messageRegex": rf"^\[{tag}\][\s\S]*"}
        for tag, (name, status) in CATEGORIES.items()
    ]


def _digest(*parts: str) -> str:
    return blake2b(msgspec.json.encode(parts), digest_size=16).hexdigest()


def _uuid(case: Case) -> str:
    return _digest(case.backend, case.device, case.id)


def _file_name(uuid: object) -> str:
    return f"{uuid}{_SUFFIX}"


class _Shelf(NamedTuple):
    """Where Allure files a result. Most results are on a few hundred shelves, so each is described once."""

    backend: str
    device: str
    model: str
    simulated: bool
    host: str
    area: str
    op: str
    rule: str
    traits: tuple[tuple[str, str], ...]


@lru_cache(maxsize=4096)
def _filing(shelf: _Shelf) -> dict[str, Any]:
    card = plain(f"{explain.card(shelf.backend, shelf.device)} {shelf.model}".rstrip())
    tags = [value for _, value in shelf.traits]
    if shelf.simulated:
        card += " (simulated)"
        tags.append("simulated")
    # The index is part of the identity, or a sibling's pass would hide a failure as a retry. The driver is not, so
    # history survives an upgrade.
    identity = {"backend": plain(shelf.backend), "card": shelf.model, "device": plain(shelf.device)}
    parameters: list[dict[str, Any]] = [{"name": key, "value": value} for key, value in identity.items() if value]
    parameters += [_remark(key, value) for key, value in shelf.traits]
    groups = {"parentSuite": card, "suite": shelf.area, "subSuite": shelf.op, "host": shelf.host}
    groups |= {"epic": shelf.area, "feature": shelf.op, "story": shelf.rule}
    labels = [{"name": key, "value": plain(value)} for key, value in groups.items() if value]
    labels += [{"name": "tag", "value": tag} for tag in tags]
    return {"titlePath": [card, plain(shelf.area)], "parameters": parameters, "labels": labels}


def _remark(name: str, value: str) -> dict[str, Any]:
    """A parameter that is no part of a test's identity."""
    return {"name": name, "value": value, "excluded": True}


def _fields(case: Case, stack: Stack) -> dict[str, Any]:
    name, model = plain(case.id), plain(explain.model(stack, case.backend, case.device))
    simulated = explain.simulated(stack, case)
    traits = tuple(explain.traits(case).items())
    shelf = _Shelf(case.backend, case.device, model, simulated, stack.host, case.area, case.op, case.rule, traits)
    fields: dict[str, Any] = {
        "uuid": _uuid(case),
        "name": name,
        "fullName": name,
        "testCaseId": _digest(case.id),
        "historyId": _digest(case.id, case.backend, model, case.device),
        "status": "passed",
        **_filing(shelf),
    }
    if case.ratio is not None:
        fields["parameters"] = [*fields["parameters"], _remark("error / bound", explain.times(case.ratio))]
    if case.status != "passed":
        tag = _tag(case)
        fields["status"] = CATEGORIES[tag].status
        message = plain(f"[{tag}] {explain.cause(case)}")
        trace = f"{plain(case.message)}\n\n{explain.details(case)}"
        fields["statusDetails"] = {"message": message, "trace": trace, "flaky": case.flaky}
    return fields


def _tag(case: Case) -> str:
    if case.status in FAILURES and case.flaky:
        return "intermittent"
    if case.status in FAILURES and case.diagnosis:
        return "diagnosed"
    return case.status


def _own_labels(result: Any) -> list[Any]:
    """Those of allure-pytest's that the record has nothing to say about."""
    return [label for label in result.labels if label.name in ("thread", "framework", "language")]


def describe(result: Any, case: Case, stack: Stack) -> None:
    """Make allure-pytest's `TestResult` say what the record says, for that plugin's own writer."""
    from allure_commons.model2 import Label, Parameter, StatusDetails

    fields = _fields(case, stack)
    fields["labels"] = [*_own_labels(result), *(Label(**label) for label in fields["labels"])]
    fields["parameters"] = [Parameter(**parameter) for parameter in fields["parameters"]]
    fields["statusDetails"] = StatusDetails(**fields["statusDetails"]) if "statusDetails" in fields else None
    for name, value in fields.items():
        if hasattr(result, name):  # Older releases have no `titlePath`.
            setattr(result, name, value)


def write(result: Any, case: Case, stack: Stack, directory: Path) -> None:
    """Write a `TestResult` as the record has it, under its own uuid, so that `complete` need not open it."""
    import attr

    # What is left are its times, and the steps and attachments of a test that has any.
    rest = attr.evolve(result, labels=[], parameters=[], statusDetails=None)
    fields = attr.asdict(rest, filter=lambda _, value: bool(value) or value is False) | _fields(case, stack)
    fields["labels"] = [*map(vars, _own_labels(result)), *fields["labels"]]
    store.write(directory / _file_name(fields["uuid"]), msgspec.json.encode(fields))


def complete(run: Run, directory: Path) -> None:
    """Leave exactly one result per case in `directory`, and the files that describe the whole run."""
    with completing(run, directory):
        pass


@contextmanager
def completing(run: Run, directory: Path, *, parallel: bool = False) -> Iterator[None]:
    """`complete`, by the end of the block. If `parallel`, other processes may write the results meanwhile."""
    directory.mkdir(parents=True, exist_ok=True)
    start = int(store.moment(run.started).timestamp() * 1000)
    missing = _missing(run, directory, start)
    count = bulk.workers()
    # As JSON, which crosses to another process in a quarter of the time that pickle takes.
    batches = [msgspec.json.encode(missing[index::count]) for index in range(count)]
    write_batch = partial(_write_batch, run.stack, directory, start)
    with bulk.mapped(write_batch, batches, parallel=parallel and len(missing) >= PARALLEL_FROM) as written:
        yield
        list(written)
    _describe_run(run, directory, start)


def _missing(run: Run, directory: Path, start: int) -> list[Case]:
    """Bring the results that are there up to date, and give the cases that have none."""
    if not os.listdir(directory):
        return run.cases
    cases = {_file_name(_uuid(case)): case for case in run.cases}
    written = _adopt_results(directory, cases.keys())
    for name, case in cases.items():
        # A worker's passing result stands. Any other may predate what the record now says of the case.
        if name in written and case.status != "passed":
            _put(_read(directory / name) | _timed(case, run.stack, start), directory)
    return [case for name, case in cases.items() if name not in written]


@bulk.uncollected()
def _write_batch(stack: Stack, directory: Path, start: int, batch: bytes) -> None:
    for case in msgspec.json.decode(batch, type=list[Case]):
        _put(_timed(case, stack, start), directory)


def _timed(case: Case, stack: Stack, start: int) -> dict[str, Any]:
    fields = _fields(case, stack)
    fields["start"], fields["stop"] = start, start + int(case.seconds * 1000)
    return fields


def _adopt_results(directory: Path, expected: Set[str]) -> set[str]:
    """The names of the results that are there, once those that allure-pytest named at random have their own."""
    with os.scandir(directory) as entries:
        # An empty one is from a writer that was interrupted or killed.
        written = {entry.name for entry in entries if entry.name.endswith(_SUFFIX) and entry.stat().st_size}
    for name in written - expected:
        own = _file_name(_read(directory / name).get("uuid"))
        if own in expected:
            (directory / name).replace(directory / own)
            written.add(own)
    return written


def _describe_run(run: Run, directory: Path, start: int) -> None:
    store.write(directory / "categories.json", msgspec.json.encode(categories()))
    store.write(directory / "environment.properties", _environment(run))
    # Allure 3 shows these as global errors: without them a run that is blocked or incomplete could be all green.
    faults = [f"Blocked: {blocker}" for blocker in run.blockers] + [f"Incomplete: {gap}" for gap in gaps(run)]
    errors = [{"message": plain(fault), "timestamp": start} for fault in faults]
    store.write(directory / "run-globals.json", msgspec.json.encode({"errors": errors, "attachments": []}))
    executor = {"name": line(run.stack.host), "type": "conformance", "buildName": line(run.id)}
    store.write(directory / "executor.json", msgspec.json.encode(executor | {"buildOrder": start // 1000}))


def _read(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except msgspec.DecodeError:  # Its writer was killed.
        return {}


def _put(result: dict[str, Any], directory: Path) -> None:
    """Cheaper than `store.write` over thousands of files, and as sure to leave no half of one on a full disk."""
    path, content = f"{directory}/{_file_name(result['uuid'])}", msgspec.json.encode(result)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def _environment(run: Run) -> str:
    stack = run.stack
    values = {"verdict": verdict(run), "run": run.id, "depth": run.settings.depth, "seed": str(run.settings.seed)}
    values |= {name: getattr(stack, name) for name in stack.__struct_fields__ if name != "backends"}
    for backend, info in stack.backends.items():
        values[f"{backend}.state"] = f"{info.state} (simulated)" if info.simulated else info.state
        values |= {f"{backend}.card{card.device}": card.name for card in info.cards}
        values |= {f"{backend}.{name}": version for name, version in info.versions.items()}
    escapes = str.maketrans({"\\": "\\\\", ":": "\\:", "=": "\\=", " ": "\\ "})
    lines = []
    for name, value in values.items():
        if value:
            escaped = line(value).replace("\\", "\\\\")
            lines.append(f"{line(name).translate(escapes)}={escaped}\n")
    return "".join(lines)
