"""Reading and writing the record of a run directory.

`results.json` appears whole or not at all, also on a full disk. A record or journal that is truncated, foreign, of a
newer `format`, over 1 GiB, or that has two rows for one case and card is refused with exit status 2. Within a format,
fields are only added, and a case leaves out those that have their default value.

The journal is read only when `results.json` is missing, or is unfinished and has fewer results.
"""

import os
from codecs import BOM_UTF8
from collections import Counter
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

import msgspec

from reports import bulk, journal, secrets
from reports.outcome import UsageError, users_paths
from reports.record import FORMAT, Brief, Run, Stack, by_device
from reports.text import line

RESULTS = "results.json"
#: Bytes in one record: some hundred times what eight cards write at full depth.
LIMIT = 1 << 30
STILL_GOING = "the run was still going when its results were read"

T = TypeVar("T")


class _Format(msgspec.Struct):
    format: int


class _Stored(Run, kw_only=True):
    format: int  #: No default: a file must state it.


class Skimmed(_Stored, kw_only=True):
    cases: list[Brief] = []  # type: ignore[assignment]  # noqa: RUF012


class Head(_Format):
    """What identifies a run, read without building its cases."""

    id: str
    started: str
    stack: Stack


R = TypeVar("R", _Stored, Skimmed, Head)


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def moment(text: str) -> datetime:
    parsed = msgspec.convert(text, datetime)
    return parsed.astimezone(timezone.utc) if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)


@users_paths()
def read(path: Path, limit: int = LIMIT) -> bytes:
    _check_file(path, limit)
    return path.read_bytes()


def _check_file(path: Path, limit: int) -> None:
    if not path.is_file():
        raise UsageError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB")


def decode(data: bytes, kind: type[T], path: Path) -> T:
    try:
        return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"{path} was not written by this suite: {line(str(error))}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is truncated or is not JSON: {line(str(error))}") from error


def _record_of(directory: Path) -> Path:
    """A user may name the file itself."""
    return directory if directory.is_file() else directory / RESULTS


def size(directory: Path) -> int:
    """Of a run's record, in bytes; 0 if there is none to read."""
    try:
        return _record_of(directory).stat().st_size
    except OSError:
        return 0


def holds_run(directory: Path) -> bool:
    return (directory / RESULTS).exists() or (directory / journal.JOURNAL).exists()


@bulk.uncollected()
def load(directory: Path) -> Run:
    """The run in a directory, with any secrets masked: its `results.json`, or else as much as its journal holds."""
    run = load_verbatim(directory)
    secrets.mask_run(run)
    return run


@bulk.uncollected()
def load_verbatim(directory: Path) -> Run:
    """Unmasked, and so the same whatever the environment holds."""
    run = Run(**msgspec.structs.asdict(_load(directory, _Stored)))
    if run.finished is None and (directory / RESULTS).exists():
        # `report` may have written this record while the run was still going.
        with suppress(UsageError):
            later = _replay(directory / journal.JOURNAL)
            was_going = STILL_GOING in run.problems + later.problems
            if later.id == run.id and (was_going or _measured(later) > _measured(run)):
                run = later
    refuse_repeats(run, directory)
    return run


def skim(directory: Path) -> Run:
    """As `load`, in half the time. Its cases may have only the fields of `Brief`, and are not checked for repeats."""
    run = _load(directory, Skimmed)
    if run.finished is None:  # Its journal may know more.
        return load(directory)
    secrets.mask_briefly(run)
    return run


def refuse_repeats(run: Run, directory: Path) -> None:
    for (backend, device), cases in by_device(run.cases).items():
        ids = [case.id for case in cases]
        if len(set(ids)) < len(ids):
            name, _ = Counter(ids).most_common(1)[0]
            raise UsageError(line(f"{directory} has more than one result for {name} on {backend}:{device}", 1000))


def _measured(run: Run) -> int:
    return sum(case.status != "not-run" for case in run.cases)


def head(directory: Path) -> Head:
    return _load(directory, Head)


@users_paths()
def _load(directory: Path, kind: type[R]) -> R:
    path = _record_of(directory)
    if path.exists():
        data = read(path)
        try:
            found = decode(data, kind, path)
        except UsageError:  # A newer format need not have this shape, and is the better explanation.
            _check_format(decode(data, _Format, path).format, path)
            raise
    else:
        path = directory / journal.JOURNAL
        found = msgspec.convert(_replay(path), kind, from_attributes=True)
    _check_format(found.format, path)
    try:
        moment(found.started)
    except (msgspec.ValidationError, OverflowError) as error:
        raise UsageError(f"{path}: `started` is not an ISO 8601 time: {line(found.started)!r}") from error
    return found


def _replay(path: Path) -> Run:
    if not path.parent.exists():
        raise UsageError(f"{path.parent} does not exist")
    if not path.is_file():
        raise UsageError(f"{path.parent} is not a run directory: it has neither {RESULTS} nor {path.name}")
    _check_file(path, LIMIT)
    going = journal.is_held(path.parent)
    try:
        run = journal.replay(path.parent)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged or was not written by this suite: {line(str(error))}") from error
    if run is None and going:
        raise UsageError(f"{path.parent} has no results yet: the run is still going")
    if run is None:
        raise UsageError(f"{path} is truncated: the run ended before it had listed its cases")
    if going and run.finished is None:
        run.problems.append(STILL_GOING)
        for case in run.cases:
            if case.status == "not-run" and not case.cause:
                case.message = "the run had not yet reached this case"
    return run


def _check_format(number: int, path: Path) -> None:
    if number > FORMAT:
        raise UsageError(f"{path} has format {number}, newer than this suite's {FORMAT}: update the suite")
    if number != FORMAT:
        raise UsageError(f"{path} was not written by this suite: there is no format {number}")


def encode(run: Run) -> bytes:
    return msgspec.json.encode(run) + b"\n"


def save(run: Run, directory: Path) -> bytes:
    """Write the record, and give what was written."""
    record = encode(run)
    write(directory / RESULTS, record, sync=True)
    return record


def write(path: Path, content: str | bytes, *, sync: bool = False) -> None:
    """All of the content or none of it. With `sync` that holds through a power loss too."""
    # Plain strings, since a run writes thousands of files and pathlib would double the cost of each.
    folder, name = os.fspath(path.parent), path.name
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    partial = f"{folder}/.{name}.{os.getpid()}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        Path(partial).unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    if sync:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the files that were added to a folder or removed from it stay so through a power loss."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
