"""An engine's driver starting its workers, with multiprocessing or as Ray actors.

Workers import this module before they have their variables, so it must not import torch.

`way=ray` is `unsupported` without the `ray` extra. It starts a Ray of its own, which listens on loopback (from Ray 2.52
behind a one-time token), reports no usage, asks no cloud metadata address, and ends with the case or a kill of the run.
Actors get their cards from the adapter's variables and not from Ray's scheduler, so they stay on the leased ones. If
Ray itself does not start, the case is `not-run`.

Ray's API server asks cloud metadata addresses whatever its options say, so the suite replaces the private method that
starts it. On a Ray without that method it starts nothing, and the case is `not-run`.
"""

import multiprocessing
import os
import pickle
import pkgutil
import secrets
import sys
import traceback
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from unittest import mock

from backends.spec import Unsupported
from conformance.device import server
from conformance.device.watched import Watched
from conformance.harness.runtime import die_with_parent

#: For a Ray of our own: on loopback alone, reporting to nobody, and within the process group that the run ends.
PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this is what keeps Ray from seeking an outside address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_process_group_cleanup_enabled": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_AUTH_MODE": "token",
}
#: Ray is not to look for cards: workers get the leased ones by variables, and TPUs are sought in cloud metadata.
NO_CARDS = {"HPU": 0, "NPU": 0, "TPU": 0}
API_SERVER = "ray._private.node.Node.start_api_server"
#: A worker holds its card for as long as it is referenced.
workers: list[object] = []


@dataclass(frozen=True)
class Job:
    backend: str
    variables: dict[str, str]
    index: int
    call: bytes  #: Pickled, as is the result, since unpickling a tensor imports torch.


@dataclass(frozen=True)
class Report:
    held: str | None = None
    result: bytes = b""
    error: str = ""


def work(job: Job) -> Report:
    die_with_parent()
    os.environ.update(job.variables)
    backend = Watched()
    workers.append(backend)
    try:
        from conformance.device import calling

        server.build(backend, job.backend, 1)
        backend.acquire(job.index)
        result = pickle.dumps(calling.exercise(backend, pickle.loads(job.call)).results[0])
        try:
            return Report(backend.held(), result)
        except Unsupported:
            return Report(None, result)
    except Exception as error:
        traceback.print_exc()
        return Report(error=server.describe(error))


def serve(job: Job, line: Connection) -> None:
    line.send(work(job))
    line.poll(None)  # Holds the card until the driver ends.


def spawn(_: Watched, jobs: list[Job]) -> list[Report]:
    context = multiprocessing.get_context("spawn")
    started = []
    for job in jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(job, theirs), daemon=True)
        with theirs, mock.patch.dict(os.environ, job.variables):
            process.start()
        started.append((process, ours))
    workers.extend(started)
    reports = []
    for process, line in started:
        try:
            reports.append(line.recv())
        except EOFError:
            process.join()
            reports.append(Report(error=f"the worker ended with status {process.exitcode}"))
    return reports


def without_api_server() -> AbstractContextManager[object]:
    """Even with dashboard and usage statistics off, that server asks cloud metadata addresses. No option stops it."""
    try:
        pkgutil.resolve_name(API_SERVER)
    except (ImportError, AttributeError):
        raise RuntimeError(f"this Ray has no {API_SERVER}, so it cannot be kept from asking cloud metadata") from None
    return mock.patch(API_SERVER)


def start_ray(_: Watched, folder: str) -> str:
    """Gives Ray's version."""
    from conformance.system.programs import short_path

    # Under `--ray`, these would tie this Ray to the cluster's.
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(PRIVATE_RAY, RAY_AUTH_TOKEN=secrets.token_hex(32), PYTHONPATH=os.pathsep.join(sys.path))
    # Ray puts the working directory first on its workers' path, where the user's files could shadow ours.
    os.chdir(folder)
    import ray

    with without_api_server():
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=0,
            resources=NO_CARDS,
            object_store_memory=80 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=short_path(folder),
            _plasma_directory=folder,
        )
    return str(ray.__version__)


class Actor:
    def work(self, job: Job) -> Report:
        return work(job)


def actors(_: Watched, jobs: list[Job]) -> list[Report]:
    import ray

    started = [ray.remote(Actor).options(num_cpus=0).remote() for _ in jobs]
    workers.extend(started)
    return list(ray.get([actor.work.remote(job) for actor, job in zip(started, jobs, strict=True)]))
