"""Which nodes take part, and the run on each.

One actor on each node reserves all its cards and starts an ordinary run there, with the options given and `--require`.

The backend for each Ray resource:

- `GPU`: `rocm` where Ray names an AMD model, and else `cuda`. If it names no model, `--backend rocm` picks the node
  too.
- `HPU`: `hpu`.
- `NPU`: `npu`.
- `SIM`, a custom resource: `sim`.

`--backend hpu-lazy` picks only the nodes that have its resource. Any other backend runs on every node that has cards.

Results are copied as they arrive. A node on which the backend sees fewer cards than Ray counts is incomplete. Nodes
that are dead at the start are not listed.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import msgspec

from conformance.harness.options import Options
from conformance.harness.runtime import DIE_WITH_PARENT, NO_PLUGINS, python_command
from reports import journal, store, terminal, views
from reports.outcome import Exit, UsageError, exit_status
from reports.record import Run, Stack, split_mode, with_mode
from reports.text import line

#: Ray's name for each kind of card, and the backends that serve it, the usual one first. SIM is a custom resource.
BACKENDS = {"GPU": ("cuda", "rocm"), "HPU": ("hpu",), "NPU": ("npu",), "SIM": ("sim",)}
POLL_SECONDS = 0.5


def vendor_of(backend: str) -> str:
    """`hpu` for `hpu-lazy`."""
    return backend.partition("-")[0]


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

    @cached_property
    def journal_file(self) -> IO[bytes]:
        self.directory.mkdir(parents=True, exist_ok=True)
        return journal.hold(self.directory)

    def extend_journal(self, news: bytes = b"") -> None:
        self.journal_file.write(news)
        self.journal_file.flush()

    def blank(self) -> Run:
        """For a node that never listed its cases: those that this machine lists."""
        os.environ.update(NO_PLUGINS)
        from conformance.harness.catalogue import catalogue

        options = self.options
        names = [with_mode(name, mode) for name in options.backend for mode in options.mode or ["eager"]]
        rows = [
            spec.blank(name, "SIM" in self.cards, str(card))
            for spec in catalogue(options)
            for name in names
            if spec.runs_in(split_mode(name)[1])
            for card in options.devices or range(max(self.cards.values()))
        ]
        return Run(id=uuid.uuid4().hex, started=store.now(), settings=options.settings(), stack=Stack(), cases=rows)

    def lost_cards(self, stack: Stack) -> Iterator[str]:
        """A line for each backend that sees some of the cards that Ray counts, but not all."""
        for kind, count in self.cards.items():
            for backend, info in stack.backends.items():
                name, _ = split_mode(backend)
                if vendor_of(name) in BACKENDS[kind] and 0 < len(info.cards) < count:
                    yield f"{self.name}: Ray counts {count} {kind}, and {backend} sees {len(info.cards)}"

    def conclude(self, cause: str) -> None:
        """Write the node's run directory. `cause` is for the cases that have no result."""
        self.journal_file.close()
        run = journal.replay(self.directory)
        if run is None or not (run.cases or run.finished):
            run = self.blank()
        run.stack.host = self.name
        run.problems += self.lost_cards(run.stack)
        if run.finished is None:
            run.problems.append(line(f"{self.name}: {cause}", 1000))
            for case in run.cases:
                if case.status == "not-run" and not case.cause:
                    case.message = case.cause = line(cause, 1000)
        views.write_run(run, self.directory)
        (self.directory / journal.JOURNAL).unlink()
        self.status = exit_status(run)
        print(f"\n== {line(self.name)} ==\n{terminal.summary(run)}", flush=True)


def suited(kind: str, resources: dict[str, float]) -> tuple[str, ...]:
    """Ray calls both vendors' cards GPU. It names the model too, but only some of AMD's."""
    models = [name for name in resources if name.startswith("accelerator_type:")]
    if kind != "GPU" or not models:
        return BACKENDS[kind]
    return ("rocm",) if any(":AMD" in name for name in models) else ("cuda",)


def backends_for(cards: dict[str, int], resources: dict[str, float], named: list[str]) -> list[str]:
    """Those named, less any that is for other cards; or else the usual one for each kind of card."""
    choices = [suited(kind, resources) for kind in cards]
    if not named:
        return [names[0] for names in choices]
    known = {name for names in BACKENDS.values() for name in names}
    for_other_cards = known.difference(*choices)
    return [name for name in named if vendor_of(name) not in for_other_cards]


def find_nodes(listed: list[dict[str, Any]], options: Options, out: Path) -> list[Node]:
    """Each living node that has cards, with the backends for them. A backend that Ray has no name for runs on all."""
    alive = [node for node in listed if node["Alive"]]
    alive.sort(key=lambda node: (node["NodeManagerHostname"], node["NodeID"]))
    # A host's name becomes that of a folder.
    hosts = [re.sub(r"^\W|[^\w.-]", "_", node["NodeManagerHostname"]) for node in alive]
    counts = Counter(hosts)
    nodes = []
    for node, host in zip(alive, hosts, strict=True):
        cards = {kind: int(count) for kind, count in node["Resources"].items() if kind in BACKENDS and count >= 1}
        backends = backends_for(cards, node["Resources"], options.backend)
        if cards and backends:
            name = host if counts[host] == 1 else f"{host}-{node['NodeID'][:8]}"
            # Ray counts cards there, so finding none must not pass as a skip.
            wanted = replace(options, backend=backends, require=True, out=None)
            nodes.append(Node(node["NodeID"], name, cards, wanted, out / "nodes" / name))
    return nodes


class Runner:
    """The actor on one node. It holds the node's cards in Ray's books while the one-host run uses them."""

    def start(self, words: list[str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="conformance-node-"))
        self.sent = 0  # The bytes of the journal that the head has.
        command = python_command(__name__, "run", "--out", str(self.folder / "run"), *words)
        env = os.environ | {DIE_WITH_PARENT: "1"}
        with (self.folder / "output").open("wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)

    def new_lines(self) -> bytes:
        """The whole lines that the journal has gained."""
        try:
            with (self.folder / "run" / journal.JOURNAL).open("rb") as file:
                file.seek(self.sent)
                unread = file.read()
        except FileNotFoundError:
            return b""
        news = unread[: unread.rfind(b"\n") + 1]
        self.sent += len(news)
        return news

    def poll(self) -> tuple[bytes, str | None]:
        """What the journal has gained and, once the run has ended, its last words."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(POLL_SECONDS)
        if self.process.returncode is None:
            return self.new_lines(), None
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
