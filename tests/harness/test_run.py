import os
import shlex
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

from reports import store
from reports.record import DEFAULT_AREAS, ENGINE_CASE

ROOT = Path(__file__).parents[2]
MISBEHAVING = "tests.harness.misbehaving"
FEW = ["--area", "swiglu", "--depth", "smoke", "--", "-n", "0"]


def test_smoke_covers_every_default_area_and_writes_every_view(cli):
    done = cli.run("--backend", "cpu", "--depth", "smoke")
    assert done.status == 0, done.stdout
    assert {case.area for case in done.cases if case.status == "passed"} | {"engine"} == set(DEFAULT_AREAS)
    assert [case.id for case in done.cases if case.area == "engine"] == [ENGINE_CASE]
    assert len({case.id for case in done.cases}) == len(done.cases)
    assert {case.id for case in done.cases} < set(done.run.catalogue)
    assert {path.name for path in done.directory.iterdir()} == {
        *("results.json", "abstract.json", "junit.xml", "allure-results"),
        *("matrix.md", "matrix.html", "matrix.json", "matrix.csv"),
    }
    kernel = next(case for case in done.cases if case.id.startswith("attention/dense/"))
    assert 0 < kernel.ratio <= 1
    assert kernel.kernels == {"scaled_dot_product_attention": True}


@pytest.mark.parametrize("backend", ["sim", "sim-exclusive"])
def test_each_card_runs_each_case_once(cli, backend):
    done = cli.run("--backend", backend, "--devices", "1,3", "--area", "acquire", "--", "-k", "not ray")
    assert done.status == 0, done.stdout
    assert set(Counter((case.id, case.device) for case in done.cases).values()) == {1}
    assert {case.id for case in done.cases if case.device == "1"} == {c.id for c in done.cases if c.device == "3"}
    assert {(case.status, case.simulated) for case in done.cases} == {("passed", True)}
    assert "2/2 workers" in done.stdout
    for text in (done.stdout, *((done.directory / name).read_text() for name in ("matrix.md", "matrix.html"))):
        assert "simulated" in text


def test_an_exclusive_card_refuses_and_a_shared_one_shares(cli):
    chosen = ["--case", "sharing/second*", "--case", "sharing/side*"]
    done = cli.run("--backend", "sim", "--backend", "sim-exclusive", "--devices", "2", *chosen)
    assert {(case.backend, case.id): case.status for case in done.cases} == {
        ("sim", "sharing/side_by_side"): "passed",
        ("sim", "sharing/second_is_refused"): "unsupported",
        ("sim-exclusive", "sharing/side_by_side"): "unsupported",
        ("sim-exclusive", "sharing/second_is_refused"): "passed",
    }


@pytest.mark.parametrize(("words", "env", "status"), [([], {}, 0), (["--require"], {}, 3), ([], {"CI": "true"}, 3)])
def test_absent_hardware_skips_and_certifies_nothing(cli, words, env, status):
    done = cli.run("--backend", "sim", *words, *FEW, CONFORMANCE_SIM="cards=0", **env)
    assert done.status == status
    assert {case.status for case in done.cases} == {"skipped"}
    assert "no trace of sim hardware" in done.cases[0].message
    assert "CONFORMS" not in done.stdout


@pytest.mark.parametrize(("name", "error"), [("Unusable", "libhccl.so: cannot open"), ("NoCards", "no cpu device")])
def test_unusable_hardware_is_never_a_skip(cli, name, error):
    done = cli.run("--backend", f"{MISBEHAVING}:{name}", *FEW)
    assert done.status == 1
    assert {case.status for case in done.cases} == {"error"}
    assert error in done.stdout


def test_a_plugin_that_breaks_importing_torch_harms_only_its_own_backend(cli):
    (cli.folder / "site/torch_npu-2.0.dist-info").mkdir(parents=True)
    (cli.folder / "site/torch_npu-2.0.dist-info/METADATA").write_text("Name: torch_npu\nVersion: 2.0\n")
    (cli.folder / "site/torch_npu-2.0.dist-info/entry_points.txt").write_text(
        "[torch.backends]\ntorch_npu = torch_npu:go\n"
    )
    (cli.folder / "site/torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    done = cli.run(*FEW, PYTHONPATH=f"{cli.folder / 'site'}{os.pathsep}{ROOT}")
    assert done.status == 1
    assert {("cpu", "passed"), ("npu", "error")} <= {(case.backend, case.status) for case in done.cases}
    assert all("libhccl.so" in case.message for case in done.cases if case.backend == "npu")


def test_a_broken_torch_is_one_line_with_the_real_error(cli):
    (cli.folder / "site").mkdir()
    (cli.folder / "site/torch.py").write_text("raise OSError('libmkl.so.2: cannot open shared object file')")
    done = cli.run("--backend", "cpu", PYTHONPATH=f"{cli.folder / 'site'}{os.pathsep}{ROOT}")
    assert done.status == 3
    assert len(done.stderr.splitlines()) == 1
    assert "libmkl.so.2" in done.stderr


def test_a_card_without_16_bit_floats_is_incomplete(cli):
    done = cli.run("--backend", f"{MISBEHAVING}:DeclinesNarrowFloats", "--case", "swiglu/nan/*", "--", "-n", "0")
    assert {case.status for case in done.cases} == {"passed", "unsupported"}
    assert done.status == 3


def test_empty_batches_do_not_stand_in_for_a_kernel_that_declines(cli):
    cases = ["--case", "attention/*_empty/*", "--case", "attention/bias/*"]
    done = cli.run("--backend", f"{MISBEHAVING}:DeclinesAttention", *cases, "--", "-n", "0")
    assert {case.status for case in done.cases} == {"passed", "unsupported"}
    assert done.status == 3


def test_a_card_in_reset_from_another_mode_is_waited_for(cli):
    modes = ["--backend", f"{MISBEHAVING}:SlowToComeBack", "--backend", f"{MISBEHAVING}:OtherMode"]
    assert cli.run(*modes, "--devices", "0", *FEW).status == 0


def test_require_without_a_backend_requires_an_accelerator(cli):
    nothing = {"CONFORMANCE_STAND_IN": str(cli.folder)}
    assert cli.run("--require", *FEW, **nothing).status == 3
    assert cli.run(*FEW, CI="true", **nothing).status == 0


def test_one_mistyped_case_makes_the_run_incomplete(cli):
    done = cli.run("--backend", "cpu", "--case", "swiglu/bias/*", "--case", "swiglu/bais/*", "--", "-n", "0")
    assert done.status == 3
    assert "swiglu/bais/*" in done.stdout


def test_the_stack_comes_from_an_allow_list(cli):
    done = cli.run("--backend", f"{MISBEHAVING}:Indiscreet", *FEW, API_TOKEN="hunter2")
    assert set(done.run.stack.backends[f"{MISBEHAVING}:Indiscreet"].versions) == {"driver", "torch"}
    assert not [path for path in done.directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_vendor_process_gets_the_users_environment(cli):
    cli.env.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    done = cli.run("--backend", f"{MISBEHAVING}:NeedsOwnEnvironment", *FEW)
    assert done.status == 0, done.stdout


def test_a_backend_with_variables_of_its_own_is_not_forked(cli):
    done = cli.run("--backend", f"{MISBEHAVING}:ReadsItsModeOnImport", *FEW)
    assert done.status == 0, done.stdout


def test_no_device_process_is_forked_from_a_running_driver(cli):
    (cli.folder / "site").mkdir()
    (cli.folder / "site/sitecustomize.py").write_text(
        "import threading\ndriver = threading.Thread(target=threading.Event().wait, daemon=True)\ndriver.start()"
    )
    done = cli.run(
        "--backend", f"{MISBEHAVING}:NeedsItsDriversThread", *FEW, PYTHONPATH=f"{cli.folder / 'site'}{os.pathsep}{ROOT}"
    )
    assert done.status == 0, done.stdout


def test_device_processes_share_one_import_of_torch(cli):
    (cli.folder / "site").mkdir()
    (cli.folder / "site/sitecustomize.py").write_text(
        "import sys\n"
        "sys.addaudithook(lambda what, args: (what, *args[:1]) == ('import', 'torch') and open('log', 'a').write('x'))"
    )
    words = ["--backend", "sim", "--area", "swiglu", "--depth", "smoke", "--", "--junitxml", "pytest.xml"]
    done = cli.run(*words, PYTHONPATH=f"{cli.folder / 'site'}{os.pathsep}{ROOT}")
    assert done.status == 0, done.stdout
    assert "4/4 workers" in done.stdout
    assert (cli.folder / "log").read_text() == "x" * 5  # Each worker's, and one for all that they start.
    assert (cli.folder / "pytest.xml").read_text().count("<testcase ") == len(done.cases)


def test_an_entry_point_names_a_backend(cli):
    (cli.folder / "acme-1.dist-info").mkdir()
    (cli.folder / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (cli.folder / "acme-1.dist-info/entry_points.txt").write_text("[accel_conformance.backends]\nacme = acme:Acme\n")
    (cli.folder / "acme.py").write_text("from backends.cpu import CpuBackend\nclass Acme(CpuBackend): pass\n")
    done = cli.run("--backend", "acme", *FEW)
    assert {(case.backend, case.status) for case in done.cases} == {("acme", "passed")}


def test_a_failure_explains_itself_and_its_command_repeats_it(cli):
    done = cli.run("--backend", "conformance.faults:swiglu__gelu", "--seed", "7", *FEW)
    case = next(case for case in done.cases if case.status == "failed")
    assert done.status == 1
    for word in ("expected", "got", "worst element", "error / bound", "conformance run --backend"):
        assert word in done.stdout
    (again,) = cli.run(*shlex.split(case.repeat)[2:]).cases
    assert (again.id, again.worst, again.ratio) == (case.id, case.worst, case.ratio)


def test_an_earlier_run_is_never_overwritten(cli):
    for _ in range(2):
        assert cli("run", "--backend", "cpu", *FEW).status == 0
    first, second = (cli.folder / "results").iterdir()
    before = (first / "results.json").read_bytes()
    assert store.load(first).id != store.load(second).id
    assert cli("run", "--backend", "cpu", "--out", first, *FEW).status == 2
    assert (first / "results.json").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("", "COMMAND"),
        ("run --area swigloo", "swigloo"),
        ("run --seed -1", "--seed"),
        ("run --timeout nan", "--timeout"),
        ("run --devices 0,x", "--devices"),
        ("run --power-budget 900", "--area power"),
        ("run --backend cpu -- -k dtype=float16", "-k"),
        ("run --area swiglu -- --backend hpu --require", "--backend is an option of the suite"),
        ("run --backend cpu -- --depth=smoke", "--depth is an option of the suite"),
        ("run --ray-wait 5", "--ray-wait"),
        ("run --expert-parallel", "--expert-parallel needs --model"),
        ("run --devices 0 --devices 1", "--devices: can be given only once"),
        ("signoff --baseline a --candidate b --waivers c --waivers d --out e", "--waivers: can be given only once"),
        ("run stray", "stray"),
        ("run --backend cdua", "cdua"),
        ("run --backend no_such_module:X", "no_such_module"),
        ("run --backend os:PathLike", "PathLike"),
        ("run --backend sim --devices 9", "no card 9"),
        ("run --backend cpu -- --no-such-flag", "--no-such-flag"),
        ("run --backend cpu --out /dev/null/x", "/dev/null/x"),
    ],
)
def test_wrong_usage_gets_one_line(cli, words, named):
    done = cli(*words.split())
    assert done.status == 2
    assert len(done.stderr.splitlines()) == 1
    assert named in done.stderr
    assert not (cli.folder / "results").exists()


@pytest.mark.parametrize(
    ("words", "status"), [(["--", "-n0", "-k", "nothing"], 3), (["--case", "nothing", "--", "-n0"], 2)]
)
def test_an_empty_selection_is_not_a_pass(cli, words, status):
    assert cli.run("--backend", "cpu", "--area", "swiglu", *words).status == status


def test_plain_pytest_selects_by_keyword_and_marker(cli):
    words = ["--backend", "cpu", "--out", "run", "-n", "2", "-k", "empty", "-m", "swiglu and not float32"]
    command = [sys.executable, "-m", "pytest", ROOT / "conformance", "-p", "no:cacheprovider", *words]
    done = subprocess.run(command, cwd=cli.folder, env=cli.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    cases = store.load(cli.folder / "run").cases
    assert {(case.id.rpartition("/")[0], case.dtype) for case in cases} == {
        ("swiglu/empty", "bfloat16"),
        ("swiglu/empty", "float16"),
    }


def test_version_names_the_installed_release(cli):
    done = cli("--version")
    assert (done.status, done.stdout.strip()) == (0, metadata.version("accel-conformance"))
