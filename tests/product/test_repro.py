import subprocess
import sys

import pytest
import torch

#: Runs a script with none of this project importable, unless the script's own folder has it.
WITHOUT_THE_SUITE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["conformance", "backends", "reports", "markers"]))
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def reproduce(cli, backend, case):
    run = cli.run("--backend", backend, "--case", case, "--", "-n", "0")
    assert run.cases[0].status != "passed"
    done = cli("repro", run.directory, case, "--out", "vendor")
    assert done.status == 0, done.stderr
    return done, cli.folder / "vendor"


@pytest.mark.parametrize(
    ("fault", "case", "largest"),
    [
        ("swiglu__gelu", "swiglu/values/dtype=bfloat16,tokens=83,width=320", 2),
        ("attention__causal_top_left", "attention/dense/dtype=bfloat16,keys=131,queries=19,causal=true", 512),
        (
            "paged_attention__length_rounded_up",
            "attention/paged/dtype=bfloat16,batch=ragged,blocks=2100",
            32768,
        ),
        ("write_kv_cache__padding_to_slot_0", "attention/cache_write/dtype=bfloat16,padding=mixed", 16384),
        ("rope__ignores_strides", "rope/view/dtype=bfloat16,argument=x,layout=rows", 512),
    ],
)
def test_the_script_shows_the_fault_with_only_torch(cli, fault, case, largest):
    _, folder = reproduce(cli, f"conformance.faults:{fault}", case)
    assert {p.name for p in folder.iterdir()} == {"repro.py", "inputs.pt", "expected.pt", "stack.json", "README.txt"}
    assert max(t.numel() for t in torch.load(folder / "inputs.pt", weights_only=True)[0]["inputs"].values()) <= largest
    script = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_SUITE, folder / "repro.py"], capture_output=True, text=True
    )
    assert (script.returncode, script.stdout.splitlines()[0]) == (1, "WRONG on call 1"), script.stderr


def test_a_fault_outside_torch_goes_through_the_adapter(cli):
    done, _ = reproduce(cli, "tests.harness.misbehaving:ThroughNumpy", "swiglu/bias/dtype=bfloat16")
    assert "repro.py shows it" in done.stdout


def test_a_case_that_cannot_be_reproduced_says_why(cli):
    run = cli.run("--backend", "cpu", "--case", "swiglu/bias/dtype=bfloat16", "--", "-n", "0")
    for case, reason in (("swiglu/bias/dtype=bfloat16", "is passed"), ("nothing", "has no case")):
        done = cli("repro", run.directory, case)
        assert done.status == 2
        assert reason in done.stderr
