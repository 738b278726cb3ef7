"""What one run amounts to, and what a command exits with."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from reports import explain, released
from reports.record import FAILURES, Case, Run, by_device
from reports.text import line

NARROW = ("bfloat16", "float16")
#: By area and method, under the name that a message gives each. Serving a plain Llama 3 8B takes them all.
CORE_OPS = {
    ("swiglu", "swiglu"): "swiglu",
    ("norm", "rms_norm"): "rms_norm",
    ("rope", "rope"): "rope",
    ("matmul", "linear"): "linear",
    ("attention", "varlen_attention"): "varlen_attention",
    ("attention", "paged_attention"): "paged_attention",
    ("attention", "write_kv_cache"): "write_kv_cache",
    ("generator", "uniform_"): "uniform_ of a seeded generator",
    ("weights", "uniform_"): "uniform_ for dummy loading",
}
#: By area, the methods of which a card must serve one. Its others, such as the cache write, say nothing of these.
ESSENTIAL = {"swiglu": ["swiglu"], "attention": ["attention", "varlen_attention", "paged_attention"]}
#: The errors that another path would avoid. The rest, such as a full disk, are the host's.
_BAD_PATH = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.EEXIST),
    *(errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP),
}


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INCOMPLETE = 3


class UsageError(Exception):
    """Wrong usage or unreadable input: one line for the user, and exit status 2."""


@contextmanager
def users_paths() -> Iterator[None]:
    """Around work on paths that the user named: one that cannot be used is wrong usage."""
    try:
        yield
    except OSError as error:
        if error.errno in _BAD_PATH:
            raise UsageError(line(f"cannot use {error.filename}: {error.strerror}", 1000)) from error
        raise


def by_card(cases: Iterable[Case]) -> dict[str, list[Case]]:
    """The rows of each card that is there, under its name in messages."""
    cards = by_device([case for case in cases if case.status != "skipped"])
    return {explain.card(backend, device): rows for (backend, device), rows in cards.items()}


def shows_the_kernel(case: Case) -> bool:
    """Engines serve in 16 bits, and an empty batch can pass without reaching any kernel."""
    return case.dtype in NARROW and (case.rule != "edges.empty" or case.status != "passed")


def gaps(run: Run) -> list[str]:
    """Every reason why the run is incomplete."""
    found = list(run.problems)
    if run.finished is None and not found:
        found.append("the run was cut short")
    if not run.cases:
        found.append("no case was run")
    if missing := [case.status for case in run.cases].count("not-run"):
        found.append(f"{missing} of {len(run.cases)} cases were not run")
    for name, info in run.stack.backends.items():
        if run.settings.require and info.state == "absent":
            found.append(f"{name} is required but absent")
    for card, cases in by_card(run.cases).items():
        found += _gaps_of_card(card, cases)
    return found


def _gaps_of_card(card: str, cases: list[Case]) -> Iterator[str]:
    if not any(case.status in ("passed", "degraded") for case in cases):
        yield f"nothing passed on {card}"
    declined = [case for case in cases if case.status == "unsupported"]
    for area, ops in ESSENTIAL.items():
        if any(case.area == area and case.op in ops for case in declined):
            essential = [case for case in cases if case.area == area and case.op in ops and shows_the_kernel(case)]
            if _declines(essential):
                yield f"every 16-bit case of {area} is unsupported on {card}"
    if refused := _refused_core_calls(cases, declined):
        yield f"core calls are unsupported on {card} in every 16-bit dtype and block size: {'; '.join(refused)}"


def _refused_core_calls(cases: list[Case], declined: list[Case]) -> list[str]:
    doubtful: dict[str, list[Case]] = {call: [] for call in map(_core_call, declined) if call}
    if not doubtful:
        return []
    for case in cases:
        if (call := _core_call(case)) in doubtful:
            doubtful[call].append(case)
    return [call for call, variants in doubtful.items() if _declines(variants)]


def _declines(cases: Iterable[Case]) -> bool:
    return {case.status for case in cases} == {"unsupported"}


def _core_call(case: Case) -> str:
    """The name of the core call that the case makes, if any. Without core marks, a core op counts as one call."""
    if case.core:
        return f"{case.op} ({case.core})"
    if released.is_old(case) and shows_the_kernel(case):
        return CORE_OPS.get((case.area, case.op), "")
    return ""


def exit_status(run: Run) -> Exit:
    if run.blockers or any(case.status in FAILURES for case in run.cases):
        return Exit.FAILED
    return Exit.INCOMPLETE if gaps(run) else Exit.OK
