"""Real Ray on loopback: a driver with actors in the acquire area, and `run --ray` on a cluster of simulated nodes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from conformance.commands.cluster import nodes
from conformance.harness import supervisor
from conformance.system.workers import PRIVATE_RAY
from reports import store
from tests.waiting import until

pytestmark = pytest.mark.heavy("ray")
RAY_CASE = "--backend", "sim", "--case", "acquire/engine/way=ray"


@pytest.fixture
def living(cli):
    """Lists the processes that descend from this test's commands, wherever they have been reparented."""
    mark = cli.env["DESCENDS_FROM_TEST"] = uuid.uuid4().hex
    cli.env["SPT_NOENV"] = "1"  # Or setting a process's title would overwrite its environment.

    def processes(title=""):
        found = psutil.process_iter(["environ", "cmdline"])
        ours = [p for p in found if (p.info["environ"] or {}).get("DESCENDS_FROM_TEST") == mark]
        return [p for p in ours if title in " ".join(p.info["cmdline"] or [])]

    return processes


@pytest.fixture
def cluster(cli, living, tmp_path):
    """Starts nodes; gives the address and a way to send the cluster a command."""
    cli.env |= PRIVATE_RAY | {"RAY_AUTH_TOKEN": uuid.uuid4().hex}
    with contextlib.ExitStack() as stack:

        def start(*machines):
            (folder := tmp_path / "ray").mkdir()
            command = [sys.executable, Path(__file__).with_name("nodes.py"), folder, *machines]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, env=cli.env, cwd=folder, text=True, **pipes))
            answers = (line.split()[1] for line in process.stdout if line.startswith("ready "))

            def send(command):
                print(command, file=process.stdin, flush=True)
                return next(answers)

            stack.callback(lambda: (process.stdin.close(), process.wait(120)))
            return next(answers), send

        yield start


def node_runs(directory):
    """By the number of cards, which tells this file's nodes apart."""
    runs = [store.load(path) for path in (directory / "nodes").iterdir()]
    return {len({case.device for case in run.cases}): run for run in runs}


@pytest.mark.parametrize("backend", ["sim", "sim-exclusive"])
def test_actors_get_their_cards_and_leave_no_process(cli, living, backend):
    done = cli.run("--backend", backend, *RAY_CASE[2:], CONFORMANCE_SIM=f"cards={3 if backend == 'sim' else 1}")
    assert {case.status for case in done.cases} == {"passed"}, done.stdout
    assert living() == []


def test_a_failure_under_ray_alone_is_said_to_be_so(cli, living):
    switches = "cards=2,fault=hpu-acquire-failed,way=ray"
    done = cli.run(*RAY_CASE, "--case", "acquire/engine/way=spawn", CONFORMANCE_SIM=switches)
    spawn, ray = (next(case for case in done.cases if case.id.endswith(way)) for way in ("spawn", "ray"))
    assert (spawn.status, ray.status, ray.diagnosis.id) == ("passed", "failed", "hpu-acquire-failed")
    assert "Ray actors could not get its cards, though one process can: in the driver" in ray.message
    assert living() == []


def test_no_ray_process_outlives_a_killed_run(cli, living):
    with cli.start("run", *RAY_CASE, CONFORMANCE_SIM="cards=2") as process:
        until(lambda: living("ray::Actor"))
        listening = [c.laddr.ip for p in living() for c in p.net_connections() if c.status == "LISTEN"]
        process.kill()
    assert listening
    assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    until(lambda: not living())


def test_one_matrix_of_every_node_and_a_busy_one(cli, cluster):
    address, send = cluster("cards=1", "cards=2,fault=no-device-generator", "cards=3")
    send("hold 2")
    if sys.version_info >= (3, 11):  # Ray would put the working directory first on the nodes' path.
        (cli.folder / "reports.py").write_text("raise ImportError('the user has a module of this name')")
        cli.env["PYTHONSAFEPATH"] = "1"
    done = cli.run("--ray", address, "--ray-wait", 30, "--case", "generator/stock*", *RAY_CASE[2:], "--", "-n0")
    assert done.status == 1, done.stdout + done.stderr
    runs = node_runs(done.directory)
    assert {cards: {case.status for case in run.cases} for cards, run in runs.items()} == {
        1: {"passed"},
        2: {"failed", "passed"},
        3: {"not-run"},
    }
    assert "did not grant the node's cards" in runs[3].cases[0].message
    columns = json.loads((done.directory / "matrix.json").read_text())["columns"]
    cells = [cell for column in columns for cell in column["cells"]]
    assert sum(sum(cell["counts"].values()) for cell in cells if cell) == 3 * (1 + 2 + 3)
    nothing = cli.run("--ray", address, "--backend", "hpu")
    assert (nothing.status, "no living node" in nothing.stdout) == (3, True)


@pytest.mark.parametrize("ending", ["the node was lost", "the run was interrupted"])
def test_what_had_finished_is_kept_and_the_rest_is_not_run(cli, cluster, living, tmp_path, ending):
    """The second card's reset outlasts the test, so that node is sure to be in the middle of its run."""
    address, send = cluster("cards=1", "cards=2,delay=3600")
    out, cases = tmp_path / "out", ("--case", "swiglu/*", "--case", "acquire/release/*")
    with cli.start("run", "--ray", address, "--out", out, "--depth", "smoke", *cases, "--", "-n0") as process:
        (finished,) = until(lambda: list(out.glob("nodes/*/results.json")))
        (busy,) = set(out.glob("nodes/*")) - {finished.parent}
        until(lambda: any(b'"passed"' in path.read_bytes() for path in busy.glob("journal.jsonl")))
        until(lambda: send("free 0") == "1.0")
        assert living(supervisor.__name__)
        assert living(nodes.__name__)
        if "lost" in ending:
            send("kill 1")
        else:
            os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=300)
    assert process.returncode == 3, output
    runs = node_runs(out)
    assert {case.status for case in runs[1].cases} <= {"passed", "degraded"}
    assert {case.status for case in runs[2].cases} >= {"passed", "not-run"}
    assert all(ending in case.message for case in runs[2].cases if case.status == "not-run")
    assert (out / "matrix.html").exists()
    until(lambda: not living(supervisor.__name__) and not living(nodes.__name__))


@pytest.mark.parametrize("address", ["local", "", "127.0.0.1", "http://127.0.0.1:1", "127.0.0.1:port"])
def test_a_wrong_address_is_one_line(cli, address):
    done = cli.run("--ray", address)
    assert (done.status, done.stderr.count("\n"), done.directory.exists()) == (2, 1, False)
