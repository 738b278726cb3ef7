"""`conformance run --ray`: the one-host run on every accelerator node of a Ray cluster, and one matrix of them all."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from dataclasses import dataclass, fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from conformance.harness import provenance
from conformance.harness.options import Options
from conformance.harness.runtime import DIE_WITH_PARENT, NO_PLUGINS, python_command
from reports import journal, matrix, store, terminal, views
from reports.outcome import Exit, UsageError, exit_status
from reports.record import Case, Run, Settings, Stack
from reports.text import line, plural

#: Ray's name for each kind of card, and the backend that serves it. SIM is a custom resource.
BACKENDS = {"GPU": "cuda", "HPU": "hpu", "NPU": "npu", "SIM": "sim"}
POLL_SECONDS = 0.5
CONNECT_SECONDS = 10.0


class Runner:
    """The actor on one node. It holds the node's cards in Ray's books while the one-host run uses them."""

    def start(self, words: list[str]) -> None:
        self.folder, self.sent = Path(tempfile.mkdtemp(prefix="conformance-node-")), 0
        command = python_command(__name__, "run", "--out", str(self.folder / "run"), *words)
        with (self.folder / "output").open("wb") as output:
            environment = os.environ | {DIE_WITH_PARENT: "1"}
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )

    def poll(self) -> tuple[bytes, str | None]:
        """What the journal has gained and, once the run has ended, its last words."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(POLL_SECONDS)
        if self.process.returncode is None:
            with contextlib.suppress(FileNotFoundError), (self.folder / "run" / journal.JOURNAL).open("rb") as file:
                file.seek(self.sent)
                news = b"".join(file.read().rpartition(b"\n")[:2])
                self.sent += len(news)
                return news, None
            return b"", None
        news = b""
        with contextlib.suppress(UsageError):
            news = msgspec.json.encode(journal.Line(run=store.load(self.folder / "run"))) + b"\n"
        last = (self.folder / "output").read_text(errors="replace").strip().rpartition("\n")[2]
        shutil.rmtree(self.folder, ignore_errors=True)
        return news, f"the run on the node ended with status {self.process.returncode}: {last}"


def main() -> None:
    """The command, on a node."""
    from conformance import cli

    raise SystemExit(cli.main())


def words_of(options: Options) -> list[str]:
    """The command line that gives these options."""
    words, defaults = [], Options()
    for name in (field.name for field in fields(options)):
        flag, value = "--" + name.replace("_", "-"), getattr(options, name)
        if value != getattr(defaults, name):
            value = ",".join(map(str, value)) if name == "devices" else value
            words += [flag] if value is True else [f"{flag}={v}" for v in (value if type(value) is list else [value])]
    return words


@dataclass
class Node:
    id: str
    name: str  #: Unique in the cluster, since the matrix tells cards apart by their host.
    cards: dict[str, int]  #: By Ray's resource.
    options: Options
    directory: Path
    actor: Any = None
    started: bool = False
    status: Exit | None = None

    def blank(self) -> Run:
        """For a node that never listed its cases: those that this machine lists."""
        os.environ.update(NO_PLUGINS)
        from conformance.harness.catalogue import catalogue

        options = self.options
        rows = [
            Case(
                spec.id, name, str(card), spec.area, "not-run", "", spec.rule, spec.op, spec.dtype, "SIM" in self.cards
            )
            for spec in catalogue(options)
            for name in options.backend
            for card in options.devices or range(max(self.cards.values()))
        ]
        settings = Settings(options.depth, options.seed, options.timeout, options.require)
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        return Run(id=uuid.uuid4().hex, started=now, settings=settings, stack=Stack(), cases=rows)

    def conclude(self, cause: str) -> None:
        """Write the node's run directory. `cause` is for the cases that have no result."""
        run = journal.replay(self.directory)
        if run is None or not (run.cases or run.finished):
            run = self.blank()
        run.stack.host = self.name
        for kind, count in self.cards.items():
            for backend, info in run.stack.backends.items():
                if backend.partition("-")[0] == BACKENDS[kind] and 0 < len(info.cards) < count:
                    run.problems.append(f"{self.name}: Ray counts {count} {kind}, and {backend} sees {len(info.cards)}")
        if run.finished is None:
            run.problems.append(line(f"{self.name}: {cause}", 1000))
            for case in run.cases:
                if case.status == "not-run" and not case.cause:
                    case.message = case.cause = line(cause, 1000)
        views.write_run(run, self.directory)
        (self.directory / journal.JOURNAL).unlink()
        self.status = exit_status(run)
        print(f"\n== {line(self.name)} ==\n{terminal.summary(run)}", flush=True)


def connect(address: str) -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: install this project's `ray` extra, at the cluster's version") from None
    try:
        if address != "auto":
            # Ray would try a dead address for minutes, and takes `local` as a call to start a cluster.
            url = urlsplit(address if "://" in address else f"//{address}")
            if url.scheme not in ("", "ray") or not url.hostname or not url.port:
                raise ValueError("an address is HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((url.hostname, url.port), CONNECT_SECONDS).close()
        # Ray puts the working directory first on every node's path, where the user's files could shadow ours.
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
            ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise UsageError(line(f"--ray: cannot join a cluster at {address!r}: {error}", 1000)) from None
    return ray


def find_nodes(listed: list[dict[str, Any]], options: Options, out: Path) -> list[Node]:
    """Each living node that has cards, with the backends for them. A backend that Ray has no name for runs on all."""
    alive = sorted((node for node in listed if node["Alive"]), key=lambda n: (n["NodeManagerHostname"], n["NodeID"]))
    hosts = [re.sub(r"^\W|[^\w.-]", "_", node["NodeManagerHostname"]) for node in alive]
    counts, nodes = Counter(hosts), []
    for node, host in zip(alive, hosts, strict=True):
        cards = {kind: int(count) for kind, count in node["Resources"].items() if kind in BACKENDS and count >= 1}
        served = [BACKENDS[kind] for kind in cards]
        others = set(BACKENDS.values()) - set(served)
        backends = [name for name in options.backend or served if name.partition("-")[0] not in others]
        if cards and backends:
            name = host if counts[host] == 1 else f"{host}-{node['NodeID'][:8]}"
            # Ray counts cards there, so finding none must not pass as a skip.
            wanted = replace(options, backend=backends, require=True, out=None)
            nodes.append(Node(node["NodeID"], name, cards, wanted, out / "nodes" / name))
    return nodes


def launch(ray: Any, node: Node, extra: list[str]) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node.directory.mkdir(parents=True)
    (node.directory / journal.JOURNAL).touch()
    node.actor = (
        ray.remote(Runner)
        .options(
            num_cpus=0,
            num_gpus=node.cards.get("GPU", 0),
            resources={kind: count for kind, count in node.cards.items() if kind != "GPU"},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        )
        .remote()
    )
    cards = ", ".join(f"{count} {kind}" for kind, count in node.cards.items())
    print(line(f"{node.name}: reserving {cards} for {', '.join(node.options.backend)}", 1000), flush=True)
    return node.actor.start.remote([*words_of(node.options), "--", *extra])


def follow(ray: Any, pending: dict[Any, Node], wait: float) -> None:
    """Copy each node's journal as it grows, so that a node that dies loses only its last moments."""
    deadline = time.monotonic() + wait
    while pending:
        for answer in ray.wait(list(pending), timeout=POLL_SECONDS)[0]:
            node = pending.pop(answer)
            try:
                news, ending = ray.get(answer) or (b"", None)
            except ray.exceptions.RayError as error:
                news, ending = b"", f"the node was lost: {error}"
            node.started = True
            with (node.directory / journal.JOURNAL).open("ab") as file:
                file.write(news)
            if ending is None:
                pending[node.actor.poll.remote()] = node
            else:
                ray.kill(node.actor)
                node.conclude(ending)
        for answer, node in list(pending.items()):
            if not node.started and time.monotonic() > deadline and not ray.wait([answer], timeout=0)[0]:
                ray.kill(pending.pop(answer).actor)
                node.conclude(f"Ray did not grant the node's cards within {wait:g} s: free them, or raise --ray-wait")


def run(address: str, wait: float, options: Options, extra: list[str]) -> Exit:
    if "power" in options.area:
        raise UsageError("--ray does not run the power area: a budget is for one host, so run it on each by itself")
    provenance.refuse_used(options.out)
    out = options.out or Path("results", time.strftime(f"%Y%m%d-%H%M%S-ray-{uuid.uuid4().hex[:8]}"))
    ray, nodes, ending = connect(address), [], "the run was interrupted"
    try:
        if not (nodes := find_nodes(ray.nodes(), options, out)):
            kinds = f"for {', '.join(options.backend)}" if options.backend else f"({', '.join(BACKENDS)})"
            print(line(f"Incomplete: no living node of the cluster has cards {kinds}", 1000))
            return Exit.INCOMPLETE
        follow(ray, {launch(ray, node, extra): node for node in nodes}, wait)
    except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into the latter.
        pass
    except ray.exceptions.RayError as error:
        ending = f"the cluster was lost: {error}"
    finally:
        ray.shutdown()
    for node in nodes:
        if node.status is None:
            node.directory.mkdir(parents=True, exist_ok=True)
            (node.directory / journal.JOURNAL).touch()
            node.conclude(ending)
    merged = matrix.merge(node.directory for node in nodes)
    views.write_matrix(merged, out)
    print(f"\nMatrix of {plural(len(nodes), 'node')}: {out / 'matrix.html'}")
    return merged.exit_status()
