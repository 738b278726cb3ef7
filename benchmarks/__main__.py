"""Run the benchmarks whose names hold one of the arguments, or all, and print a Markdown row for each."""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import msgspec

from backends.registry import BUILT_IN
from benchmarks.measure import Measured, measure
from conformance.harness.runtime import HOST_ENVIRONMENT
from reports import journal, store

ROOT = Path(__file__).resolve().parents[1]
COMMAND = Path(sys.executable).with_name("conformance")
KERNEL_AREAS = ["swiglu", "attention", "norm", "rope", "matmul"]
SMOKE = ["--depth", "smoke"]
scratch = tempfile.TemporaryDirectory()
folders = (Path(scratch.name, str(number)) for number in itertools.count())


def run(*words: str, backend: str = "cpu", memory: bool = False) -> Measured:
    return measure([COMMAND, "run", "--backend", backend, "--out", next(folders), *words], memory=memory)


def areas(names: list[str]) -> list[str]:
    return [word for name in names for word in ("--area", name)]


@cache
def default_run(number: int) -> tuple[Path, Measured]:
    out = next(folders)
    return out, measure([COMMAND, "run", "--backend", "cpu", "--out", out])


def first_result() -> Measured:
    log = next(folders) / journal.JOURNAL
    command: list[str | Path] = [COMMAND, "run", "--backend", "cpu", "--out", log.parent]
    return measure(command, until=lambda: log.exists() and b'\n{"case"' in log.read_bytes())


def on_cards(count: int) -> Measured:
    os.environ["CONFORMANCE_SIM"] = f"cards={count}"
    return run("--area", "swiglu", backend="sim")


def skipping(count: int) -> Measured:
    """The harness alone: every case of backends that are absent."""
    os.environ["CONFORMANCE_STAND_IN"] = scratch.name
    names = [name for name in BUILT_IN if name.startswith(("cuda", "hpu", "npu", "xpu", "mps"))][:count]
    found = run(*(word for name in names[1:] for word in ("--backend", name)), backend=names[0], memory=True)
    del os.environ["CONFORMANCE_STAND_IN"]
    return found


def explain_log(megabytes: float) -> Measured:
    log = next(folders)
    lines = (
        f"INFO 01-02 10:{n % 60:02}:07 [loggers.py:111] request {n * 7919} done in {n % 977} ms\n"
        for n in itertools.count()
    )
    with log.open("w") as file:
        file.writelines(itertools.islice(lines, int(megabytes * 15000)))
        file.write("RuntimeError: synStatus=26 [Generic failure] Device acquire failed.\n")
    return measure([COMMAND, "doctor", "--log", log])


def merge(count: int) -> Measured:
    record, nights = store.load(default_run(0)[0]), [next(folders) for _ in range(count)]
    for number, night in enumerate(nights):
        night.mkdir()
        (night / "results.json").write_bytes(msgspec.json.encode(msgspec.structs.replace(record, id=str(number))))
    return measure([COMMAND, "report", *nights, "--out", next(folders)], memory=count > 1)


def sign_off() -> Measured:
    runs: list[str | Path] = ["--baseline", default_run(0)[0], "--candidate", default_run(1)[0]]
    return measure([COMMAND, "signoff", *runs, "--out", next(folders)])


def reproduce() -> Measured:
    out, case = next(folders), "attention/dense/dtype=bfloat16,keys=131,queries=19,causal=true"
    measure(
        [COMMAND, "run", "--backend", "conformance.faults:attention__causal_top_left", "--case", case, "--out", out]
    )
    return measure([COMMAND, "repro", out, case])


def bare() -> Measured:
    variables = [f"{name}={value}" for name, value in HOST_ENVIRONMENT.items()]
    return measure(["env", *variables, sys.executable, "-m", "benchmarks.bare", *KERNEL_AREAS])


def through_nox() -> Measured:
    return [
        measure([ROOT / "ci/nox", "-s", "conformance-cpu", "--", *SMOKE, "--out", next(folders)]) for _ in range(2)
    ][1]


BENCHMARKS: dict[str, Callable[[], Measured]] = {
    "Start to first result": first_result,
    "Smoke depth, the command": lambda: run(*SMOKE),
    "Smoke depth, warm nox": through_nox,
    "Smoke depth, plain pytest": lambda: measure(
        [
            sys.executable,
            "-m",
            "pytest",
            ROOT / "conformance",
            "-n",
            "auto",
            "--backend",
            "cpu",
            *SMOKE,
            "--out",
            next(folders),
        ]
    ),
    "Default run": lambda: default_run(0)[1],
    "Default run, watching memory": lambda: run(memory=True),
    "Area attention": lambda: run("--area", "attention"),
    "Area model": lambda: run("--area", "model"),
    "Kernel areas": lambda: run(*areas(KERNEL_AREAS)),
    "Kernel areas in a bare loop": bare,
    "Area swiglu on 1 simulated card": lambda: on_cards(1),
    "Area swiglu on 2 simulated cards": lambda: on_cards(2),
    "Area swiglu on 8 simulated cards": lambda: on_cards(8),
    "Every case skipped, 1 backend": lambda: skipping(1),
    "Every case skipped, 10 backends": lambda: skipping(10),
    "--help": lambda: measure([COMMAND, "run", "--help"]),
    "doctor": lambda: measure([COMMAND, "doctor"]),
    "doctor --log, 10 kB": lambda: explain_log(0.01),
    "doctor --log, 200 MB": lambda: explain_log(200),
    "report, 1 run": lambda: merge(1),
    "report, 1,000 runs": lambda: merge(1000),
    "signoff": sign_off,
    "repro": reproduce,
}

print("| Path | Wall, s | CPU, s | Peak, MB |\n|---|---|---|---|")
for name, benchmark in BENCHMARKS.items():
    if any(word in name for word in sys.argv[1:] or [""]):
        found = benchmark()
        print(f"| {name} | {found.wall:.2f} | {found.cpu:.2f} | {round(found.peak / 1e6) or ''} |", flush=True)
