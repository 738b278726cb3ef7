"""Joining the cluster, starting each node's run and following it."""

import contextlib
import os
import socket
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from conformance.commands.cluster.nodes import BACKENDS, POLL_SECONDS, Node, Runner, find_nodes
from conformance.harness.directory import refuse_used
from conformance.harness.options import Options
from reports import views
from reports.merge import merge
from reports.outcome import Exit, UsageError
from reports.text import line, plural

CONNECT_SECONDS = 10.0


def check_reachable(address: str) -> None:
    """Ray would try a dead address for minutes, and takes `local` as a call to start a cluster."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.scheme not in ("", "ray") or not url.hostname or not url.port:
        raise ValueError("an address is HOST:PORT, ray://HOST:PORT or auto")
    socket.create_connection((url.hostname, url.port), CONNECT_SECONDS).close()


def connect(address: str) -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: install this project's `ray` extra, at the cluster's version") from None
    try:
        if address != "auto":
            check_reachable(address)
        # Ray puts the working directory first on every node's path, where the user's files could shadow ours.
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
            ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise UsageError(line(f"--ray: cannot join a cluster at {address!r}: {error}", 1000)) from None
    return ray


def launch(ray: Any, node: Node, extra: list[str]) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node.extend_journal()
    custom = {kind: count for kind, count in node.cards.items() if kind != "GPU"}
    needs = {"num_cpus": 0, "num_gpus": node.cards.get("GPU", 0), "resources": custom}
    there = NodeAffinitySchedulingStrategy(node.id, soft=False)
    node.actor = ray.remote(Runner).options(**needs, scheduling_strategy=there).remote()
    cards = ", ".join(f"{count} {kind}" for kind, count in node.cards.items())
    print(line(f"{node.name}: reserving {cards} for {', '.join(node.options.backend)}", 1000), flush=True)
    return node.actor.start.remote([*node.options.words(), "--", *extra])


def give_up_on_unstarted(ray: Any, pending: dict[Any, Node], wait: float) -> None:
    for answer, node in list(pending.items()):
        if node.started:
            continue
        has_just_started, _ = ray.wait([answer], timeout=0)
        if not has_just_started:
            del pending[answer]
            ray.kill(node.actor)
            node.conclude(f"Ray did not grant the node's cards within {wait:g} s: free them, or raise --ray-wait")


def follow(ray: Any, pending: dict[Any, Node], wait: float) -> None:
    """Copy each node's journal as it grows, so that a node that dies loses only its last moments."""
    deadline = time.monotonic() + wait
    while pending:
        answers, _ = ray.wait(list(pending), timeout=POLL_SECONDS)
        for answer in answers:
            node = pending.pop(answer)
            try:
                news, ending = ray.get(answer) or (b"", None)  # `start` gives nothing.
            except ray.exceptions.RayError as error:
                news, ending = b"", f"the node was lost: {error}"
            node.started = True
            node.extend_journal(news)
            if ending is None:
                pending[node.actor.poll.remote()] = node
            else:
                ray.kill(node.actor)
                node.conclude(ending)
        if time.monotonic() > deadline:
            give_up_on_unstarted(ray, pending, wait)


def run(address: str, wait: float, options: Options, extra: list[str]) -> Exit:
    if "power" in options.area:
        raise UsageError("--ray does not run the power area: a budget is for one host, so run it on each by itself")
    refuse_used(options.out)
    out = options.out or Path("results", time.strftime(f"%Y%m%d-%H%M%S-ray-{uuid.uuid4().hex[:8]}"))
    ray = connect(address)
    nodes: list[Node] = []
    ending = "the run was interrupted"
    try:
        nodes = find_nodes(ray.nodes(), options, out)
        if not nodes:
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
            node.conclude(ending)
    merged = merge(node.directory for node in nodes)
    views.write_matrix(merged, out)
    print(f"\nMatrix of {plural(len(nodes), 'node')}: {out / 'matrix.html'}")
    return merged.exit_status()
