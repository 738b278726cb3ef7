"""Working through very many rows: without the garbage collector, and on several cores."""

import concurrent.futures
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

#: More would only wait for the disk, and each holds a whole record.
MOST_WORKERS = 8

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def uncollected() -> Iterator[None]:
    """Rows form no cycle, and looking for one would take half the time of reading them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    return min(cores(), MOST_WORKERS)


@contextmanager
def mapped(function: Callable[[T], R], items: Iterable[T], *, parallel: bool) -> Iterator[Iterator[R]]:
    """As `map`. If `parallel`, other processes work ahead from the start of the block, which costs 0.2 s."""
    pool = _pool() if parallel and workers() > 1 else None
    if pool is None:
        yield map(function, items)
        return
    try:
        yield pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _pool() -> concurrent.futures.Executor | None:
    from multiprocessing import get_context

    try:
        # Not forked, since the caller may have threads.
        return concurrent.futures.ProcessPoolExecutor(workers(), get_context("spawn"), _prepare_worker)
    except (OSError, NotImplementedError):  # The host has no semaphores, as in a container without /dev/shm.
        return None


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers an interrupt, in one line.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's worker would otherwise wait for ever for a parent that was killed."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)
