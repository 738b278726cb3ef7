"""The folder for the vendor: inputs, expected values, the stack, and a script that needs nothing of this suite.

Of a cache that is only reserved, the files hold the live blocks, and the script reserves it too.

The command runs the script once and says whether it showed the fault. If torch's ops alone do not, as with a Triton
kernel, the script calls the adapter instead. The folder then gains a copy of `backends/`, the adapter's modules, the
other modules that it imported from outside any installed distribution, and the native libraries beside them. Add any
data file that the adapter reads. Variables that look secret are left out, and the README names them.

Where several results are right, as for `route` or `top_k`, `expected.pt` holds the wrong result that the device gave,
and the script says whether it comes again. In a mode the script always calls the adapter, and captures or compiles as
the case did. A fault of history keeps its whole sequence of calls and is not shrunk.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import torch

import backends
from conformance.commands.repro.expected import expectations
from conformance.commands.repro.reproduction import Reproduction
from conformance.commands.repro.script import CANNOT_RUN, script
from conformance.device.tracing import Saved
from conformance.harness.boundary import cleaned
from conformance.harness.runtime import die_with_parent
from reports import secrets, text

SCRIPT = "repro.py"


def try_script(folder: Path, repro: Reproduction, ambient: dict[str, str], seconds: float) -> tuple[bool, str]:
    """Run it as the vendor will, away from the adapter's own folders. Gives whether the fault showed, or why not."""
    roots = {root for root, _ in repro.adapter_files}
    entries = [Path(entry).absolute() for entry in ambient.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = [str(entry) for entry in entries if entry not in roots]
    try:
        done = subprocess.run(
            [sys.executable, "-B", SCRIPT],
            cwd=folder,
            env=ambient | repro.variables | {"PYTHONPATH": os.pathsep.join(path)},
            timeout=seconds,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
            preexec_fn=die_with_parent,
        )
    except subprocess.TimeoutExpired as late:
        return repro.case.status == "timeout" and b"calling" in (late.stdout or b""), "it did not end"
    if done.returncode == CANNOT_RUN:
        return False, text.line(cleaned(done.stdout.rpartition("CANNOT RUN: ")[2]))
    if repro.case.status == "crashed":
        reached = re.findall("^(?:calling|WRONG|right|not the)", done.stdout, re.MULTILINE)
        by_signal = done.returncode < 0
        shows = reached == ["calling"] and by_signal == bool(repro.case.signal)
    elif repro.exception:
        shows = "WRONG: the call raised" in done.stdout
    else:
        shows = "WRONG on call" in done.stdout and repro.gave_results
    return shows, f"it exited with {done.returncode}"


def copy_adapter(folder: Path, repro: Reproduction) -> None:
    shutil.copytree(Path(backends.__file__).parent, folder / "backends", ignore=shutil.ignore_patterns("__pycache__"))
    for root, source in repro.adapter_files:
        target = folder / source.relative_to(root)
        if target.name == SCRIPT and target.parent == folder:
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        content = source.read_bytes()
        if source.suffix == ".py":
            content = secrets.mask_source(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        target.write_bytes(content)


def needs_the_adapter(repro: Reproduction) -> bool:
    """Values that no traced op made, such as a result from outside torch, would only be a copy of the wrong answer."""
    if repro.mode != "eager":
        return True
    constants = [t for trace in repro.traces for t in trace.constants]
    if any(t.is_floating_point() and t.dim() for t in constants):
        return True
    lacks_an_output = any(len(trace.outputs) < len(repro.calls[0].outputs) for trace in repro.traces)
    return repro.gave_results and lacks_an_output


def shape_of(t: Saved) -> str:
    return f"{t['shape']} (reserved, with {len(t['blocks'])} blocks set)" if isinstance(t, dict) else str(list(t.shape))


def write_data(folder: Path, repro: Reproduction) -> None:
    inputs = [{"inputs": trace.inputs, "constants": trace.constants} for trace in repro.traces]
    torch.save(inputs, folder / "inputs.pt")
    answers = [expectations(call, trace, repro.case) for call, trace in zip(repro.calls, repro.traces, strict=True)]
    torch.save(answers, folder / "expected.pt")
    (folder / "stack.json").write_bytes(msgspec.json.format(msgspec.json.encode(repro.stack)))


def write_script(folder: Path, repro: Reproduction, ambient: dict[str, str], seconds: float) -> tuple[bool, str]:
    """With torch's ops alone if that shows the fault. Gives whether the script shows it, and a sentence on that."""
    if not needs_the_adapter(repro):
        (folder / SCRIPT).write_text(script(repro, through_adapter=False))
        shows, _ = try_script(folder, repro, ambient, seconds)
        if shows:
            return True, f"{SCRIPT} shows the fault with only torch and the vendor's package."
    # The fault is in code that does not go through torch's dispatcher, such as a Triton kernel or the adapter.
    copy_adapter(folder, repro)
    (folder / SCRIPT).write_text(script(repro, through_adapter=True))
    shows, why_not = try_script(folder, repro, ambient, seconds)
    outcome = "shows it" if shows else f"did NOT show it: {why_not}"
    why = "torch's ops alone did not show the fault" if repro.mode == "eager" else "A mode needs the adapter"
    return shows, f"{why}. Through the adapter {repro.case.backend}, {SCRIPT} {outcome}."


def write_readme(folder: Path, repro: Reproduction, summary: list[str]) -> None:
    case = repro.case
    held = "the wrong result" if repro.is_a_choice else "float64 values with a bound for each"
    lines = [
        f"{case.id} is {case.status} on {case.backend}: {case.cause}",
        "",
        f"Message: {case.message}",
        "",
        *summary,
        f"Run it with: python {SCRIPT}",
        f"expected.pt holds {held}; stack.json, the versions.",
    ]
    (folder / "README.txt").write_text("".join(text.line(line, 5000) + "\n" for line in lines), encoding="utf-8")


def write(folder: Path, repro: Reproduction, ambient: dict[str, str], seconds: float) -> tuple[bool, str]:
    """Gives whether the script showed the fault, and a few lines on that and on what it needs."""
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder, repro)
    shows, state = write_script(folder, repro, ambient, seconds)
    shapes = ", ".join(f"{name} {shape_of(t)}" for name, t in repro.traces[0].inputs.items())
    summary = [f"Inputs: {shapes}", state]
    if repro.secret_variables:
        summary.append(f"These variables look secret, so set them yourself: {', '.join(repro.secret_variables)}")
    write_readme(folder, repro, summary)
    return shows, "\n".join(text.line(line, 2000) for line in summary)
