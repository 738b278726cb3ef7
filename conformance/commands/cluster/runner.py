"""What runs on each node."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import msgspec

from conformance.harness.runtime import DIE_WITH_PARENT, python_command
from reports import journal, store
from reports.outcome import UsageError

POLL_SECONDS = 0.5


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
