"""The product as users get it: from a wheel, from git, and through nox."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FEW = ["--area", "swiglu", "--depth", "smoke"]


def environment_over_ours(folder):
    """A virtual environment that sees the installed packages, but not the checkout."""
    venv.create(folder, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(
        "\n".join(p for p in sys.path if "-packages" in p)
    )
    return folder / "bin"


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "results", "tests")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_from_a_hostile_directory(cli, checkout, source):
    scripts, pip = environment_over_ours(cli.folder / "env"), [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", cli.folder, checkout], check=True)
        target = next(cli.folder.glob("*.whl"))
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *words.split()], cwd=checkout, check=True)
        target = f"git+file://{checkout}"
    subprocess.run([scripts / "python", "-m", "pip", "-q", "install", "--no-deps", "-I", target], check=True)

    home = cli.folder / "home"
    for name in ("conftest.py", "markers.py", "reports/__init__.py", "backends/__init__.py", "test_theirs.py"):
        (home / name).parent.mkdir(exist_ok=True, parents=True)
        (home / name).write_text("raise SystemExit('the wrong file was imported')")
    (home / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    env = {name: value for name, value in cli.env.items() if name != "PYTHONPATH"} | {"PYTEST_ADDOPTS": "-k nothing"}
    words = ["--backend", "cpu", *FEW, "--area", "acquire", "--case", "*", "--out", "run"]
    command = [scripts / "conformance", "run", *words]
    done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert str(cli.folder / "env") in done.stdout
    assert (home / "run/matrix.html").exists()
    assert "pytest11" not in next(cli.folder.glob("env/lib/*/site-packages/accel*/entry_points.txt")).read_text()


def test_nox_uses_the_vendors_torch_and_leaves_it_alone(cli, checkout):
    vendor = environment_over_ours(cli.folder / "vendor")
    # nox adds the vendor's own site-packages, and so follows its .pth file to ours.
    before = {path: path.stat().st_mtime_ns for path in vendor.parent.rglob("*")}
    env = {name: value for name, value in cli.env.items() if name != "PYTHONPATH"}
    env["PATH"] = f"{vendor}{os.pathsep}{env['PATH']}"

    def nox(session, *words, **more):
        command = [sys.executable, "-m", "nox", "-s", session, "--", *FEW, *words]
        return subprocess.run(command, cwd=checkout, env=env | more, capture_output=True, text=True)

    done = nox("conformance-cpu", "--out", "run", PYTHONDONTWRITEBYTECODE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((checkout / "run/results.json").read_text())["cases"]
    assert list(checkout.glob(".nox/pycache/**/torch/__init__.*.pyc")), "each run would compile all of torch again"
    assert not list(checkout.glob(".nox/*/lib/*/site-packages/torch"))
    assert {path: path.stat().st_mtime_ns for path in vendor.parent.rglob("*")} == before

    absent = nox("conformance-hpu", CONFORMANCE_STAND_IN=str(cli.folder / "empty-root"))
    assert absent.returncode == 0
    assert "skipped" in absent.stderr
    assert "certified nothing" in absent.stderr
    assert nox("conformance-hpu", CI="true", CONFORMANCE_STAND_IN=str(cli.folder / "empty-root")).returncode == 3
    assert nox("conformance-cpu", "--seed", "x").returncode == 2
