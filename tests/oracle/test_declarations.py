"""An op that lacks a piece, or whose declaration is not true of it, fails here."""

import ast
import inspect
import math
import re
from itertools import islice
from pathlib import Path

import pytest
import torch

from backends.base import METHODS, Backend
from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.faults import specimens
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.ops import activation, attention, axes, matmul, norm, rope
from conformance.ops.declaration import Values, declared
from conformance.ops.judge import BIAS_LIMIT, REPEATS, check_outputs, judge
from conformance.oracle.compare import check_close
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16
from conformance.oracle.rounding import Expected, Part
from conformance.oracle.rules import Observations, Violation
from conformance.oracle.tensors import bits
from reports.record import DEFAULT_AREAS

ROOT = Path(__file__).parents[2]
#: Judged by statistics, as copies or across ranks, and so not declared.
OTHER_METHODS = {"to_device", "to_host", "generator", "stock_generator", "manual_seed", "multinomial"}
OTHER_METHODS |= {"sample", "uniform_", "normal_", "exponential_", "random_"}
OTHER_METHODS |= {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"}
SPECS = catalogue(Options())
every_op = pytest.mark.parametrize("op", declared().values(), ids=list(declared()))


def sample(op):
    return op.sample(Draw(0, op.name), **op.dtypes[0])


def test_every_method_is_declared_and_every_declaration_is_a_method():
    assert set(declared()) == METHODS - OTHER_METHODS


@every_op
def test_the_reference_and_the_sample_fit_the_method(op):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    method, call = parameters(getattr(Backend, op.name))[1:], sample(op)
    assert parameters(op.reference) == method
    assert list(call.args) == [name for name, kind, _ in method if kind != inspect.Parameter.KEYWORD_ONLY]
    assert list(call.tensors) == [name for name in op.arguments if name not in op.options]
    keywords = list(dict.fromkeys(name.partition(".")[0] for name in op.arguments))
    assert keywords == [name for name, *_ in method if name in keywords]
    for option, switch in op.options.items():
        switched = op.sample(Draw(0, op.name), **op.dtypes[0] | switch)
        assert option in switched.kwargs | switched.tensors
        assert set(switched.tensors) <= set(op.arguments)
    assert op.area in DEFAULT_AREAS


@every_op
def test_the_declared_axes_are_the_samples(op):
    call = sample(op)
    sizes = axes.sizes(call)
    assert sizes[axes.batch_axis(call)] > 1
    for name in axes.having(call, Values):
        lengths = [[int(sizes.get(axis, axis)) for axis in factors] for factors in axes.dimensions(call, name)]
        assert list(map(math.prod, lengths)) == list(call[name].shape)


@every_op
def test_the_reference_leaves_no_element_out(op):
    """The comparison goes by the parts, so an element that is in none would pass whatever it held."""
    for switch in [{}, *op.options.values()]:
        call = op.sample(Draw(0, op.name), **op.dtypes[0] | switch)
        for name, answer in call.answers().items():
            if isinstance(answer, Expected):
                is_judged = torch.zeros(answer.grouped, dtype=torch.bool)
                for part in answer.parts:
                    is_judged[part.where] = True
                assert is_judged.all(), (name, switch)


@every_op
def test_every_smaller_call_is_valid(op):
    call, device = sample(op), Direct(CpuBackend)
    smaller = list(axes.smaller(call))
    assert len(smaller) > 2
    for each in [*smaller, *islice(axes.smaller(smaller[-1]), 20)]:
        judge(device, each)


@every_op
def test_an_op_has_its_own_cases_faults_and_documentation(op):
    assert any(spec.op == op.name and "every_op" not in spec.test.__module__ for spec in SPECS)
    planted = [specimen for specimen in specimens().values() if op.name in specimen.replacements]
    own = [specimen for specimen in planted if inspect.isfunction(specimen.replacements[op.name])]
    assert {specimen.is_fault for specimen in own} == {True, False}
    assert f"`{op.name}(" in (ROOT / "docs/specification.md").read_text()
    assert any(f"`{op.name}`" in head.read_text() for head in ROOT.glob("backends/*/kernels/__init__.py"))


@pytest.mark.parametrize(
    "make",
    [
        lambda draw: rope.inputs.typical(draw, BF16, "lrage"),
        lambda draw: norm.inputs.typical(draw, BF16, "lrage"),
        lambda draw: matmul.inputs.linear(draw, BF16, "lrage"),
        lambda draw: attention.inputs.paged(draw, BF16, stale="lrage"),
        lambda draw: attention.inputs.dense(draw, BF16, mask="lrage"),
        lambda draw: activation.inputs.typical(draw, BF16).viewing("lrage", "rows"),
    ],
)
def test_a_mistyped_name_gives_no_ordinary_call(make):
    with pytest.raises(KeyError, match="lrage"):
        make(Draw(0, ""))


def test_a_copied_nan_may_become_another_nan_and_nothing_else():
    call = axes.with_nan_row(sample(attention.WRITE))
    written = call.answers()
    bits(written["k_cache"])[written["k_cache"].isnan()] ^= 1
    check_outputs(Observations(), call, written, "edges.nan-row")
    written["k_cache"].nan_to_num_(0.0)
    with pytest.raises(Violation, match="in k_cache, 256 of"):
        check_outputs(Observations(), call, written, "edges.nan-row")


def test_a_view_keeps_the_calls_other_layouts():
    assert sample(matmul.SCALED_MATMUL).viewing("a", "rows").layouts == {"a": "rows", "b": "transposed"}


@pytest.mark.parametrize(("error", "rule"), [(0.99, None), (1.01, "precision.float32"), (2.99, "precision.float32")])
def test_the_comparison_applies_the_bounds_as_they_are_given(error, rule):
    """The checked-in digests are of the bounds, and would not show a comparison that went easy on them."""

    def broken(error):
        observed, one = Observations(), torch.ones(1, dtype=torch.float64)
        expected = Expected((1,), torch.float32, (1,), [Part((), 0 * one, one, lambda: 2 * one)])
        check_close(observed, torch.tensor([error]), expected, "precision.bound")
        return next((shortfall.rule for shortfall in observed.shortfalls), None)

    assert broken(error) == rule
    with pytest.raises(Violation):
        broken(3.01)
    assert (BIAS_LIMIT, REPEATS) == (0.2, 1100), "raise the revision of every op"


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("reports", "torch|backends|conformance|markers"),
        ("backends", "conformance|reports|markers"),
        ("conformance/oracle", r"conformance\.(?!oracle)"),
        ("conformance/device", r"conformance\.(?!oracle|device|ops\.declaration|ops\.steps)|pytest"),
        ("conformance/ops", r"conformance\.(suites|system|models|commands)|pytest|markers"),
        ("conformance", "_pytest"),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    assert [name for name in imported if re.match(forbidden, name)] == []
