"""Engines on the leased cards, each in a supervised process that takes vLLM's own children with it when it ends."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from backends.spec import Card, GiB, MiB, Unsupported, dtype_name
from backends.vllm.offline import OFFLINE
from conformance.device.server import Variables
from conformance.device.watched import Watched
from conformance.engine import programs
from conformance.engine.checkpoint import Checkpoint
from conformance.engine.families import CONTEXT, VOCABULARY
from conformance.engine.judge import Judge, check_form
from conformance.engine.probes import STEP_SEQUENCES, STEP_TOKENS, probe
from conformance.engine.programs import Answer, Request, Settings
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault
from conformance.harness.holder import patiently
from conformance.harness.launcher import Launcher
from conformance.harness.lease import need_host_memory
from conformance.oracle.draw import Draw
from conformance.system.health import narrow_dtype

#: Of a card's memory, so that two engines stay under half.
MEMORY_SHARE = 0.2
#: On the host, an engine's cache has a fixed size.
HOST_CACHE = 256 * MiB
#: What one rank takes of the host's memory.
RANK_MEMORY = 2 * GiB
#: An engine compiles as it starts and may do so for any batch, so each of these gets this many times `--timeout`.
PATIENCE = 5


@dataclass(frozen=True)
class Engine:
    launcher: Launcher
    device: Device
    checkpoint: Checkpoint
    settings: Settings
    rule: str  #: What a wrong answer breaks.

    def generate(self, requests: list[Request]) -> list[Answer]:
        seconds = PATIENCE * self.launcher.seconds
        answers: list[Answer] = self.device.run_within(seconds, programs.generate, requests, VOCABULARY)
        for answer in answers:
            check_form(answer, self.rule)
        return answers

    def check_logits(self, draw: Draw, who: str) -> None:
        launcher = self.launcher
        judge = Judge(self.checkpoint, self.settings, narrow_dtype(launcher), proven=launcher.installation.is_host)
        judge.check(launcher.observed, probe(self.generate, self.settings, draw), self.rule, who)


def visibility(backend: Watched, cards: list[Card]) -> Variables:
    """Without the variables that pin a process to one of the cards, since the engine places its ranks itself."""
    pin = backend.pin(cards)
    listed = pin.get(backend.visibility_variable or "")
    # ROCm lists the cards in two variables, and vLLM refuses to start if they differ.
    return Variables({name: value for name, value in pin.items() if value == listed})


def confinement(launcher: Launcher, cards: list[Card]) -> dict[str, str]:
    """The variables under which an engine takes these cards, or its share of the host."""
    if launcher.installation.is_host:
        # By default each rank binds itself to a whole NUMA node, which the other workers are using too.
        threads = max(1, launcher.holder.threads // len(cards))
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    if len(cards) == 1:
        variables, _ = launcher.installation.pinned(cards[0])
    else:
        asked = launcher.spawn()
        variables = asked.run(visibility, cards)
        asked.process.kill()
    if not variables and {card.index for card in cards} != set(range(len(cards))):
        raise Unsupported("an engine takes the first cards that it sees, and this backend cannot hide any")
    return variables


def free_shared_memory(folder: Path) -> None:
    """Ranks on a CPU never free theirs. It has the name of the file in this folder where they met."""
    for meeting in folder.glob("vllm_dist_*"):
        for memory in Path("/dev/shm").glob(f"{meeting.name}-*"):
            memory.unlink(missing_ok=True)


@contextlib.contextmanager
def leaving_nothing(scratch: Path, ranks: int) -> Iterator[dict[str, str]]:
    """Variables under which compiled code and temporary files end with the run, so that no other stack meets them."""
    # Lone engines share a folder, and with it what the compiler caches.
    folder = Path(tempfile.mkdtemp(dir=scratch)) if ranks > 1 else scratch
    sockets = tempfile.gettempdir()  # Their paths have to be short.
    try:
        yield {"VLLM_DISABLE_COMPILE_CACHE": "1", "TMPDIR": str(folder), "VLLM_RPC_BASE_PATH": sockets}
    finally:
        if ranks > 1:
            free_shared_memory(folder)


def arguments(launcher: Launcher, checkpoint: Checkpoint, folder: Path, ranks: int) -> dict[str, Any]:
    """For `vllm.LLM`. Compilation, graphs and the choice of kernels stay as the engine has them."""
    chosen: dict[str, Any] = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "dtype": dtype_name(narrow_dtype(launcher)),
        "seed": 0,
        "max_logprobs": VOCABULARY,
        "max_model_len": CONTEXT,
        "max_num_batched_tokens": STEP_TOKENS,
        "max_num_seqs": STEP_SEQUENCES,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": MEMORY_SHARE,
    }
    if launcher.installation.is_host:
        chosen["kv_cache_memory_bytes"] = HOST_CACHE
    if checkpoint.scheme.cache:
        chosen["kv_cache_dtype"] = checkpoint.scheme.cache
    if ranks > 1:
        chosen |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp"}
    return chosen


def start(
    launcher: Launcher, variables: dict[str, str], given: dict[str, Any], may_refuse: bool
) -> tuple[Device, Settings]:
    device = launcher.spawn_bare(variables)
    seconds = launcher.installation.acquire_seconds + PATIENCE * launcher.seconds
    try:
        return device, device.run_within(seconds, programs.start, given, may_refuse)
    except DeviceFault as fault:
        device.process.kill()
        fault.args = (f"the engine did not start: {fault}",)
        raise


@contextlib.contextmanager
def serving(
    launcher: Launcher,
    checkpoint: Checkpoint,
    rule: str,
    *,
    ranks: int = 1,
    may_refuse: bool = False,
    own_processes: bool = False,
    **changes: Any,
) -> Iterator[Engine]:
    """An engine for this checkpoint, with any `changes` to its arguments.

    Only with `own_processes` does it run its scheduler in a child, as it would by default. In one process it starts
    sooner, batches alike every time, and raises its real errors.
    """
    installation = launcher.installation
    cards = launcher.group_cards(ranks)
    need_host_memory(ranks * RANK_MEMORY)
    variables = OFFLINE | confinement(launcher, cards) | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(own_processes))}
    with tempfile.TemporaryDirectory(dir=launcher.scratch) as folder, leaving_nothing(launcher.scratch, ranks) as tidy:
        checkpoint.write(Path(folder))
        given = arguments(launcher, checkpoint, Path(folder), ranks) | changes
        device, settings = patiently(installation, partial(start, launcher, variables | tidy, given, may_refuse))
        if settings.device_type != installation.device_type:
            raise DeviceFault("error", f"vLLM runs on {settings.device_type}, not {installation.device_type}")
        modes = f"compilation {settings.compilation} and graphs {settings.graphs}"
        launcher.observed.notes["engine"] = f"vLLM {settings.version}, with {modes}"
        yield Engine(launcher, device, checkpoint, settings, rule)
