import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import markers
from conformance.harness import plugin
from reports import store

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption("--heavy", metavar="SESSION", help="run only the tests that need this nox session's installs")


def pytest_configure(config):
    # The workers take every core already, and threads that wait for each other would take many times as long.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for name, text in (markers.DESCRIPTIONS | plugin.DESCRIPTIONS).items():
        config.addinivalue_line("markers", name + text)


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("heavy")
    chosen = {item for item in items if next((mark.args[0] for mark in item.iter_markers("heavy")), None) == wanted}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    directory: Path

    @property
    def run(self):
        return store.load(self.directory)

    @property
    def cases(self):
        return self.run.cases


class Cli:
    """The `conformance` command as a user calls it, with leases and simulated cards of this test's own."""

    def __init__(self, folder, timeout=600):
        self.folder, self.timeout, self.runs = folder, timeout, 0
        ours = "CI", "PYTEST_", "PYTHONUNBUFFERED"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.env["CONFORMANCE_LEASE_DIR"] = str(folder / "leases")
        self.env["CONFORMANCE_STATE_DIR"] = str(folder / "state")
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

    def start(self, *words, **env):
        command = [sys.executable, "-m", "conformance", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        # A shell's background job, as these tests may be, hands down an ignored SIGINT.
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            command, cwd=self.folder, env=self.env | env, text=True, start_new_session=True, preexec_fn=listen, **pipes
        )

    def __call__(self, *words, directory=None, **env):
        process = self.start(*words, **env)
        try:
            stdout, stderr = process.communicate(timeout=self.timeout)
        finally:
            process.kill()
        return Finished(process.returncode, stdout, stderr, directory)

    def run(self, *words, **env):
        """`conformance run` into a new directory. Keywords are environment variables."""
        self.runs += 1
        directory = self.folder / f"run{self.runs}"
        return self("run", "--out", directory, *words, directory=directory, **env)


@pytest.fixture
def cli(tmp_path, request):
    # The limit only ends a hang, and compiling every case from a cold cache takes ten minutes on two cores.
    return Cli(tmp_path, timeout=1800) if request.node.get_closest_marker("heavy") else Cli(tmp_path)
