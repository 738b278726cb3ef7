import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

BIAS = "swiglu/bias/dtype=bfloat16"
ADAPTER = """
import ctypes, os
import torch
from backends.cpu import CpuBackend
from acme.settings import FACTOR

LICENCE = "licence-4711-abcdef"
MIRROR = "https://lab:pw-4711-abcdef@mirror.invalid"
library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libacme.so"))

class Acme(CpuBackend):
    @classmethod
    def environment(cls):
        return {"ACME_LICENSE": LICENCE}

    def swiglu(self, x):
        out = super().swiglu(x).float().contiguous()
        library.scale(ctypes.c_void_p(out.data_ptr()), out.numel(), FACTOR)
        return out.to(x.dtype)
"""
KERNEL = "void scale(float *x, int count, int factor) { while (count--) x[count] *= factor; }"


@pytest.fixture(scope="module")
def vendor_stack(tmp_path_factory):
    """A folder with torch, numpy and what they require, and nothing else."""
    folder, wanted, seen = tmp_path_factory.mktemp("stack"), ["torch", "numpy"], set()
    while wanted:
        distribution = metadata.distribution(wanted.pop())
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"} - seen:
            (folder / top).symlink_to(distribution.locate_file(top))
            seen.add(top)
        needs = map(Requirement, distribution.requires or [])
        wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return folder


def run_script(folder, stack):
    moved = folder.rename(folder.with_name("moved")) if folder.name != "moved" else folder
    env = {"PYTHONPATH": str(stack), "PATH": os.environ["PATH"]}
    return subprocess.run([sys.executable, "-S", moved / "repro.py"], cwd="/", env=env, capture_output=True, text=True)


def reproduce(cli, backend, case):
    run = cli.run("--backend", backend, "--case", case, "--", "-n", "0")
    assert run.cases[0].status != "passed"
    done = cli("repro", run.directory, case, "--out", "vendor")
    assert done.status == 0, done.stdout + done.stderr
    return done, cli.folder / "vendor"


@pytest.mark.parametrize(
    ("fault", "case", "largest"),
    [
        ("swiglu__gelu", "swiglu/values/dtype=bfloat16,tokens=83,width=320", 2),
        ("attention__causal_top_left", "attention/dense/dtype=bfloat16,keys=131,queries=19,causal=true", 512),
        ("varlen_attention__causal_strict", "attention/packed/dtype=bfloat16,batch=chunked,causal=true", 512),
        ("paged_attention__length_rounded_up", "attention/paged/dtype=bfloat16,batch=ragged,blocks=2100", 32768),
        ("write_kv_cache__padding_to_slot_0", "attention/cache_write/dtype=bfloat16,padding=mixed", 16384),
        ("rope__ignores_strides", "rope/view/dtype=bfloat16,argument=x,layout=rows", 512),
    ],
)
def test_the_script_shows_the_fault_with_only_torch(cli, vendor_stack, fault, case, largest):
    _, folder = reproduce(cli, f"conformance.faults:{fault}", case)
    assert {p.name for p in folder.iterdir()} == {"repro.py", "inputs.pt", "expected.pt", "stack.json", "README.txt"}
    assert max(t.numel() for t in torch.load(folder / "inputs.pt", weights_only=True)[0]["inputs"].values()) <= largest
    script = run_script(folder, vendor_stack)
    assert (script.returncode, script.stdout.splitlines()[1]) == (1, "WRONG on call 1"), script.stderr


@pytest.mark.parametrize(
    ("method", "case"),
    [
        ("paged_attention", "attention/paged_far/dtype=bfloat16,bits=31,shape=8+128+16,batch=decode,cache=int8"),
        ("write_kv_cache", "attention/cache_write_far/dtype=bfloat16,bits=31,shape=8+128+16,cache=float8_e4m3fn"),
    ],
)
def test_a_reserved_tensor_is_saved_as_its_live_blocks(cli, vendor_stack, method, case):
    done, folder = reproduce(cli, f"conformance.faults:{method}__offset_wraps_at_2_to_31", case)
    assert "k_cache [132096, 16, 8, 128] (reserved" in done.stdout
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1 << 24
    script = run_script(folder, vendor_stack)
    assert (script.returncode, script.stdout.splitlines()[1]) == (1, "WRONG on call 1"), script.stderr

    # With the wrap taken out, the same script finds nothing wrong.
    source = folder.with_name("moved") / "repro.py"
    source.write_text(source.read_text().replace(str(1 << 31), str(1 << 40)))
    assert run_script(source.parent, vendor_stack).stdout.splitlines()[-1] == "right"


def test_a_wrong_choice_is_known_by_its_bits_and_another_choice_is_not_accused(cli, vendor_stack):
    case = "sampling/argmax/dtype=bfloat16,vocabulary=1025,rows=33"
    _, folder = reproduce(cli, "conformance.faults:argmax__ragged_tile_dropped", case)
    script = run_script(folder, vendor_stack)
    assert (script.returncode, script.stdout.splitlines()[1]) == (1, "WRONG on call 1"), script.stderr

    source = folder.with_name("moved") / "repro.py"
    source.write_text(source.read_text().replace(", 1024)", ", 2048)"))
    mended = run_script(source.parent, vendor_stack)
    assert mended.returncode == 0
    assert mended.stdout.splitlines()[-1].startswith("not the wrong result")


@pytest.mark.parametrize(("name", "case"), [("ThroughNumpy", BIAS), ("RefusesEverything", BIAS)])
def test_a_fault_outside_torch_takes_its_adapter_along(cli, vendor_stack, name, case):
    done, folder = reproduce(cli, f"tests.harness.misbehaving:{name}", case)
    assert "repro.py shows it" in done.stdout
    script = run_script(folder, vendor_stack)
    assert (script.returncode, "\nWRONG" in script.stdout) == (1, True), script.stderr


def test_an_installed_adapter_with_a_native_kernel_runs_by_itself(cli, vendor_stack):
    package = cli.folder / "site-packages/acme"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(ADAPTER)
    (package / "settings.py").write_text("FACTOR = 2")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", package / "libacme.so"], input=KERNEL, text=True, check=True
    )
    (info := package.with_name("acme-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[accel_conformance.backends]\nacme = acme:Acme\n")
    cli.env["PYTHONPATH"] += f"{os.pathsep}{package.parent}"

    _, folder = reproduce(cli, "acme", BIAS)
    assert not [path for path in folder.rglob("*") if path.is_file() and b"4711-abcdef" in path.read_bytes()]
    script = run_script(folder, vendor_stack)
    assert (script.returncode, "\nWRONG" in script.stdout) == (1, True), script.stderr

    folder = folder.with_name("moved")
    (folder / "acme/settings.py").write_text("FACTOR = 1  # mended")
    assert run_script(folder, vendor_stack).returncode == 0
    (folder / "acme/libacme.so").unlink()
    script = run_script(folder, vendor_stack)
    assert (script.returncode, script.stdout[:10]) == (3, "CANNOT RUN")


@pytest.mark.parametrize("name", ["NeedsItsTuning", "NeedsItsLicence"])
def test_a_folder_that_goes_wrong_in_another_way_claims_nothing(cli, name):
    (cli.folder / "data.txt").touch()
    run = cli.run("--backend", f"tests.harness.misbehaving:{name}", "--case", BIAS, "--", "-n", "0")
    done = cli("repro", run.directory, BIAS)
    assert done.status == 3
    assert "did NOT show it" in done.stdout
    assert "data.txt" in done.stdout


def test_a_case_that_cannot_be_reproduced_says_why(cli):
    run = cli.run("--backend", "cpu", "--case", BIAS, "--", "-n", "0")
    for case, reason in ((BIAS, "is passed"), ("nothing", "has no case")):
        done = cli("repro", run.directory, case)
        assert done.status == 2
        assert reason in done.stderr
