"""Environments for the nox sessions, each laid over the torch under test, which is neither replaced nor written to."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import nox
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".nox"
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
#: Installed only on a machine that has no torch at all.
OWN_TORCH = ["torch==2.13.0", "numpy"]
EDITABLE = ["--no-deps", "-e", str(ROOT)]

# Finds torch without importing it, which a broken plugin would turn into an error.
INSPECT = """
import importlib.util, json, os, site, sys
found = {name: spec.origin for name in ("torch", "numpy") if (spec := importlib.util.find_spec(name)) and spec.origin}
sites = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]
print(json.dumps({"python": sys.executable, "version": sys.version_info[:3], "found": found, "sites": sites}))
"""


def dependencies_but(names: Container[str]) -> list[str]:
    return [text for text in PROJECT["project"]["dependencies"] if Requirement(text).name not in names]


def inspect(python: str) -> dict[str, Any]:
    answer = subprocess.run([python, "-B", "-c", INSPECT], capture_output=True, text=True, cwd="/")
    return dict(json.loads(answer.stdout.splitlines()[-1])) if answer.returncode == 0 else {"found": {}}


def build(session: nox.Session, name: str, python: str, sites: Sequence[str], *installs: Sequence[str]) -> Path:
    """A virtual environment that also sees `sites`, made again only when its recipe changes. Gives its `bin`."""
    folder = HOME / name
    recipe = json.dumps([str(ROOT), python, sites, installs])
    stamp = folder / "recipe.json"
    if not (stamp.exists() and (folder / "bin/python").exists() and stamp.read_text() == recipe):
        quiet = {"PYTHONDONTWRITEBYTECODE": "1"}
        session.run_install(sys.executable, "-m", "virtualenv", "-q", "--clear", "-p", python, folder, env=quiet)
        # Unlike --system-site-packages, this also reaches a torch that itself lives in a virtual environment.
        additions = "".join(f"import site; site.addsitedir({site!a})\n" for site in sites)
        for packages in folder.glob("lib/python*/site-packages"):
            (packages / "vendor.pth").write_text(additions)
        for words in filter(None, installs):
            session.run_install(folder / "bin/python", "-m", "pip", "install", *words, env=quiet, silent=True)
        stamp.write_text(recipe)
    return folder / "bin"


def own_stack(session: nox.Session, name: str = "torch", wheels: Sequence[str] = OWN_TORCH) -> dict[str, Any]:
    return inspect(str(build(session, name, sys.executable, [], wheels) / "python"))


def first_with_torch(interpreters: Sequence[str]) -> dict[str, Any] | None:
    paths = [path for name in interpreters if (path := shutil.which(name))]
    for python in dict.fromkeys(paths):
        stack = inspect(python)
        if "torch" in stack["found"]:
            return stack
    return None


def vendor_stack(session: nox.Session) -> dict[str, Any]:
    """The first interpreter that has torch: the one named, else the shell's, else nox's; failing all, our own."""
    if named := os.environ.get("CONFORMANCE_PYTHON"):
        if stack := first_with_torch([named]):
            return stack
        session.error(f"CONFORMANCE_PYTHON={named} is not a Python interpreter that has torch")
    return first_with_torch(["python", "python3", sys.executable]) or own_stack(session)


def overlay(session: nox.Session, name: str, stack: dict[str, Any], *installs: Sequence[str]) -> Path:
    """This project and its dependencies over a stack. Gives the environment's `bin`."""
    if stack["version"] < [3, 10]:
        session.error(f"{stack['python']} is older than Python 3.10: name another in CONFORMANCE_PYTHON")
    name += "-" + hashlib.sha256(json.dumps([stack["python"], stack["version"]]).encode()).hexdigest()[:8]
    # Even where an image says not to cache bytecode: a run starts dozens of processes, and each would compile again.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    if not stack["python"].startswith(str(HOME)):
        session.env["PYTHONPYCACHEPREFIX"] = str(HOME / "pycache")
    session.log(f"torch is that of {stack['python']}")
    return build(session, name, stack["python"], stack["sites"], dependencies_but(stack["found"]), EDITABLE, *installs)


def without_torch(session: nox.Session) -> Path:
    """For reading records, which any laptop can do. Gives the environment's `bin`."""
    return build(session, "reports", sys.executable, [], dependencies_but(["torch", "numpy"]), EDITABLE)


def group(*names: str) -> list[str]:
    return list(nox.project.dependency_groups(PROJECT, *names))


def oldest_dependencies() -> list[str]:
    """Each at its lower limit, except torch and numpy, which come as a pair."""
    return [text.replace(">=", "==") for text in dependencies_but(["torch", "numpy"])]
