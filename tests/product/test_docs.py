import argparse
import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nox import registry

import noxfile  # noqa: F401
from conformance.cli import COMMANDS
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from docs import tables

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *tables.PAGES]


def test_the_example_backend_runs(cli):
    (cli.folder / "acme.py").write_bytes((ROOT / "docs/examples/acme.py").read_bytes())
    done = cli.run("--backend", "acme:AcmeBackend", "--depth", "smoke", "--overridden", "--", "-n0")
    assert done.status == 0, done.stdout
    swiglu = [case for case in done.cases if case.area == "swiglu"]
    assert {case.status for case in swiglu} == {"passed", "unsupported"}
    assert {"acme_swiglu"} <= {name for case in swiglu for name in case.kernels}


def test_the_example_library_is_right_and_its_first_release_is_not(cli):
    shutil.copytree(ROOT / "docs/examples/library", cli.folder, dirs_exist_ok=True)
    words = "--backend", "quick_backend:QuickBackend", "--overridden", "--area", "norm", "--", "-n0"
    good, bad = cli.run(*words), cli.run(*words, QUICK_KERNELS_VERSION="1.0")
    assert (good.status, bad.status) == (0, 1), good.stdout
    assert {case.op for case in good.cases} == {"rms_norm"}
    assert any("width=2049" in case.id for case in bad.cases if case.status == "failed")


def anchors(page):
    """What GitHub makes of each heading."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\(([^):]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in tables.PAGES if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option(command):
    parser = argparse.ArgumentParser("conformance", add_help=False)
    importlib.import_module(f"conformance.commands.{command}").configure(parser)
    options = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", parser.format_usage()))
    pages = [text for text in map(Path.read_text, PAGES) if f"conformance {command}" in text]
    assert options - set(re.findall(r"--?[a-z][a-z-]*", "\n".join(pages))) == set()


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_fresh_and_describe_every_row(page):
    text = page.read_text("utf-8")
    assert tables.rewritten(text) == text, "run `nox -s manual`"
    assert tables.UNDESCRIBED not in text


def test_each_generated_table_stands_once():
    used = [found[2] for page in tables.PAGES for found in tables.GENERATED.finditer(page.read_text("utf-8"))]
    assert sorted(used) == sorted(tables.PARTS)


def test_a_table_follows_the_code_and_keeps_its_descriptions():
    old = """
| Rule | Level | Statement |
|---|---|---|
| `b(x)`, `gone` | SHOULD | Of b |
| `dropped` | MUST | Of nothing |
| `a` | MUST | Of a |
"""
    new = """
| Rule | Level | Statement |
|---|---|---|
| `b(x, y)` | MUST | Of b |
| `a` | MUST | Of a |
| `c` | SHOULD | TODO |
"""
    assert tables.described(old, {"a": ["a", "MUST"], "b": ["b(x, y)", "MUST"], "c": ["c", "SHOULD"]}) == new


def test_every_session_that_the_docs_name_exists():
    named = {name for page in PAGES for name in re.findall(r"nox -s ([a-z-]+)", page.read_text())}
    assert named <= set(registry.get())


def benchmark(module, *words):
    return subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", *words], cwd=ROOT, text=True)


def test_the_bare_loop_of_the_benchmarks_shares_out_every_case():
    counts = [int(count) for count in re.findall(r"\d+", benchmark("bare", "2", "rope"))]
    assert (len(counts), sum(counts)) == (2, len(catalogue(Options(area=["rope"]))))


def test_the_manual_counts_the_shapes_as_the_benchmark_does():
    (row,) = [line for line in benchmark("shapes", "rope").splitlines() if "`rope`" in line]
    assert row in (ROOT / "docs/benchmarks.md").read_text()
