"""Run the benchmarks whose names hold one of the arguments, or all, and print a Markdown row for each."""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from unittest import mock

from backends.machine import STAND_IN
from backends.registry import BUILT_IN
from benchmarks import records
from benchmarks.measure import Measured, measure
from conformance.harness.runtime import HOST_ENVIRONMENT
from reports import journal, store

Words = Sequence[str | Path]
ROOT = Path(__file__).resolve().parents[1]
COMMAND, NOX = Path(sys.executable).with_name("conformance"), ROOT / "ci/nox"
WAYS: dict[str, Words] = {
    "the command": [COMMAND, "run", "--backend", "cpu"],
    "warm nox": [NOX, "-s", "conformance-cpu", "--"],
    "plain pytest": [sys.executable, "-m", "pytest", ROOT / "conformance", "-n", "auto", "--backend", "cpu"],
}
KERNEL_AREAS = ["swiglu", "attention", "norm", "rope", "matmul"]
MODERN_AREAS = ["moe", "latent", "recurrent", "sampling"]
#: Each row is the median of this many runs, so a first one that fills a cache does not count.
REPEATS = 3
#: A run of more seconds than this is made only once.
LONG = 10

scratch = tempfile.TemporaryDirectory()
folders = (Path(scratch.name, str(number)) for number in itertools.count())


def run(*words: str, way: Words = WAYS["the command"], memory: bool = False) -> Measured:
    return measure([*way, "--out", next(folders), *words], memory=memory)


@cache
def default_run(number: int) -> Path:
    measure([*WAYS["the command"], "--out", out := next(folders)])
    return out


@cache
def copies(number: int, cards: int, count: int = 1) -> list[Path]:
    return records.write_copies(records.on_cards(store.load(default_run(number)), cards), next(folders), count)


@cache
def log(megabytes: float) -> Path:
    return records.write_log(next(folders), megabytes)


def first_result() -> Measured:
    path = next(folders) / journal.JOURNAL
    command = [*WAYS["the command"], "--out", path.parent]
    return measure(command, until=lambda: path.exists() and b'\n{"case"' in path.read_bytes())


def on_cards(count: int) -> Measured:
    with mock.patch.dict(os.environ, CONFORMANCE_SIM=f"cards={count}"):
        return run("--backend=sim", "--area=swiglu", way=[COMMAND, "run"])


def compiled_again() -> Measured:
    run("--mode=compiled", "--depth=smoke")
    return run("--mode=compiled", "--depth=smoke")


def skipping(count: int) -> Measured:
    """The harness alone: every case of backends that are absent."""
    names = [name for name in BUILT_IN if name.startswith(("cuda", "hpu", "npu", "xpu", "mps"))][:count]
    with mock.patch.dict(os.environ, {STAND_IN: scratch.name}):
        return run(*(f"--backend={name}" for name in names), way=[COMMAND, "run"], memory=True)


def bare(processes: int) -> Measured:
    with mock.patch.dict(os.environ, HOST_ENVIRONMENT):
        return measure([sys.executable, "-m", "benchmarks.bare", str(processes), *KERNEL_AREAS])


def report(cards: int, count: int = 1) -> Measured:
    return measure([COMMAND, "report", *copies(0, cards, count), "--out", next(folders)], memory=count > 1)


def sign_off(cards: int, out: Path, way: Words = (COMMAND, "signoff")) -> Measured:
    return measure([*way, "--baseline", *copies(0, cards), "--candidate", *copies(1, cards), "--out", out])


def verify() -> Measured:
    sign_off(1, out := next(folders))
    return measure([COMMAND, "verify", out])


def reproduce() -> Measured:
    out, case = next(folders), "attention/dense/dtype=bfloat16,keys=131,queries=19,causal=true"
    measure([COMMAND, "run", "--backend=conformance.faults:attention__causal_top_left", "--case", case, "--out", out])
    return measure([COMMAND, "repro", out, case])


BENCHMARKS: dict[str, Callable[[], Measured]] = {
    "Start to first result": first_result,
    **{f"Smoke depth, {name}": partial(run, "--depth=smoke", way=way) for name, way in WAYS.items()},
    **{f"Default run, {name}": partial(run, way=way) for name, way in WAYS.items()},
    "Default run, watching memory": partial(run, memory=True),
    "Area `attention`": partial(run, "--area=attention"),
    "Areas `moe`, `latent`, `recurrent` and `sampling`": partial(run, *(f"--area={name}" for name in MODERN_AREAS)),
    "`--mode graph`": partial(run, "--mode=graph"),
    "`--mode compiled`, smoke depth, warm cache": compiled_again,
    "Area `model`": partial(run, "--area=model"),
    "Area `model`, with `--model llama-3.1-8b`": partial(run, "--area=model", "--model=llama-3.1-8b"),
    "Area `model`, with `--model deepseek-v3`": partial(run, "--area=model", "--model=deepseek-v3", memory=True),
    "Kernel areas": partial(run, *(f"--area={name}" for name in KERNEL_AREAS)),
    "Kernel areas in a bare loop": partial(bare, 1),
    "Kernel areas in a bare loop, on two cores": partial(bare, 2),
    **{f"Area `swiglu`, simulated cards: {count}": partial(on_cards, count) for count in (1, 2, 8)},
    **{f"Every case skipped, backends: {count}": partial(skipping, count) for count in (1, 10)},
    "`--help`": lambda: measure([COMMAND, "run", "--help"]),
    "`model deepseek-v3`": lambda: measure([COMMAND, "model", "deepseek-v3"]),
    "`doctor`": lambda: measure([COMMAND, "doctor"]),
    "`doctor --log`, 10 kB": lambda: measure([COMMAND, "doctor", "--log", log(0.01)]),
    "`doctor --log`, 200 MB": lambda: measure([COMMAND, "doctor", "--log", log(200)]),
    "`report`, 1 run": partial(report, 1),
    "`report`, 1 run of 8 cards": partial(report, 8),
    "`report`, 1,000 runs": partial(report, 1, 1000),
    "`report`, 100 runs of 8 cards": partial(report, 8, 100),
    "`report`, 1,000 runs of 8 cards": partial(report, 8, 1000),
    "`signoff`": lambda: sign_off(1, next(folders)),
    "`signoff`, 8 cards": lambda: sign_off(8, next(folders)),
    "`signoff`, warm nox": lambda: sign_off(1, next(folders), [NOX, "-s", "signoff", "--"]),
    "`verify`": verify,
    "`repro`": reproduce,
}

print("| Path | Wall, s | CPU, s | Peak, MB |\n|---|---|---|---|")
for name, benchmark in BENCHMARKS.items():
    if any(word in name for word in sys.argv[1:] or [""]):
        runs = [benchmark()]
        if runs[0][0] < LONG:
            runs += [benchmark() for _ in range(REPEATS - 1)]
        wall, cpu, peak = map(median, zip(*runs, strict=True))
        print(f"| {name} | {wall:.2f} | {cpu:.2f} | {round(peak / 1e6) or ''} |", flush=True)
