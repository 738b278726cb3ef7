"""The default CPU run on torch 2.4, whose shortcomings docs/findings.md reproduces."""

import pytest

pytestmark = pytest.mark.heavy("oldest")


def test_the_default_run_conforms(cli):
    done = cli.run("--backend", "cpu")
    assert done.status == 0, done.stdout
    assert {case.rule for case in done.cases if case.status == "degraded"} == {
        *("random.high", "precision.float32", "edges.no-key")
    }


def test_the_full_depth_finds_that_exponential_streams_overlap(cli):
    case = "generator/own_past/dtype=float32,op=exponential_,calls=32768"
    (found,) = cli.run("--backend", "cpu", "--depth", "full", "--case", case).cases
    assert (found.status, found.rule) == ("failed", "random.independent")
