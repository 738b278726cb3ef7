"""What every op must do, whatever it computes. The rows follow from the declarations."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from conformance.device.placing import LAYOUTS, UNALIGNED
from conformance.harness.catalogue import Row, Test, cases, rule
from conformance.harness.device import Device
from conformance.harness.options import Options
from conformance.ops import axes
from conformance.ops.declaration import Call, Mask, Op, Sample, Values, declared
from conformance.ops.judge import REPEATS, judge, judge_bias, judge_history, judge_queue, judge_steps, layout_rule
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, NARROW, grid
from conformance.suites.released import RELEASED, subject
from reports.record import MODES

RowsOf = Callable[[Op], Iterator[Row]]
#: torch's paged kernel for CUDA takes no smaller blocks, so only these rows reach it.
LARGE_BLOCKS: Row = {"dtype": BF16, "block": 256, "op": "paged_attention"}


def for_every_op(rows_of: RowsOf) -> list[Row]:
    return [row | {"op": op.name} for op in declared().values() for row in rows_of(op)]


def derived(rows_of: RowsOf, rows_of_options: RowsOf = lambda op: iter(()), **settings: Any) -> Callable[[Test], Test]:
    """The test's rows of release 0.1.0, and then for each op all that those leave out."""

    def add(test: Test) -> Test:
        released = RELEASED.get(test.__name__, [])
        covered = {subject(row) for group in released for row in group.rows_for(Options())}
        rows = [row for row in for_every_op(rows_of) if subject(row) not in covered]
        rows += for_every_op(rows_of_options)
        for group in [cases(rows, **settings), *reversed(released)]:
            group(test)
        return test

    return add


def each_dtype(op: Op) -> Iterator[Row]:
    yield from op.dtypes


def first_dtype(op: Op) -> Iterator[Row]:
    yield op.dtypes[0]


def each_option(op: Op) -> Iterator[Row]:
    return (op.dtypes[0] | dict(switch) for switch in op.options.values())


def each_option_briefly(op: Op) -> Iterator[Row]:
    """What wears out with use does so without the option too."""
    return (row | {"_repeats": 48} for row in each_option(op))


def each_dtype_in_turns(op: Op) -> Iterator[Row]:
    """`test_queued` makes thousands of calls in the first dtype, so what wears out with use shows there."""
    first, *others = op.dtypes
    yield first | {"_repeats": REPEATS // 8}
    yield from others


def each_float(op: Op) -> Iterator[Row]:
    return (row for row in op.dtypes if "dtype" in row and row["dtype"].is_floating_point)


def each_narrow_result(op: Op) -> Iterator[Row]:
    return (row for row in op.dtypes if op.bias_sample and row["dtype"] in (*NARROW, torch.int8))


def all_tensors(op: Op) -> str:
    return "all" if len(op.arguments) > 1 else op.first


def views_of(op: Op, name: str, row: Row) -> Iterator[Row]:
    argument = op.arguments[name]
    may_repeat = isinstance(argument, Values | Mask) and name not in op.in_place
    for layout, least_dimensions in LAYOUTS.items():
        if len(argument.axes) >= least_dimensions and (layout != "expanded" or may_repeat):
            yield row | {"argument": name, "layout": layout}


def each_view(op: Op) -> Iterator[Row]:
    for row in op.dtypes:
        yield from grid(**row, argument=all_tensors(op), layout=["rows", "steps"])
    for name in op.arguments:
        if name not in op.options:
            yield from views_of(op, name, op.dtypes[0])


def each_view_of_an_option(op: Op) -> Iterator[Row]:
    for name, row in zip(op.options, each_option(op), strict=True):
        yield row | {"argument": all_tensors(op), "layout": "rows"}
        if name in op.arguments:
            yield from views_of(op, name, row)


def each_view_of_few_rows(op: Op) -> Iterator[Row]:
    for rows in (1, 2):
        yield op.dtypes[0] | {"rows": rows, "argument": op.first, "layout": "steps"}
    yield op.dtypes[0] | {"rows": 1, "argument": all_tensors(op), "layout": "lone-axes"}


def each_unaligned(op: Op) -> Iterator[Row]:
    for row in op.dtypes:
        yield from grid(**row, argument=all_tensors(op), layout=UNALIGNED)


def decode_steps(rows_of: RowsOf) -> list[Row]:
    """For every op that has a decode step. The sizes that make it one stay out of the ids."""
    rows = []
    for op in declared().values():
        if op.decode is not None:
            hidden = {f"_{name}": value for name, value in op.decode.items()}
            rows += [row | {"op": op.name} | hidden for row in rows_of(op)]
    return rows


def make(op: str, draw: Draw, sample: Sample | None = None, **sizes: Any) -> Call:
    return (sample or declared()[op].sample)(draw, **sizes)


def two_calls(op: str, draw: Draw, **sizes: Any) -> list[Call]:
    """Of the same shapes, and otherwise as different as the op allows."""
    return [make(op, draw, **sizes), make(op, draw, declared()[op].other_sample, **sizes)]


@rule("layout.aligned")
@derived(each_view, each_view_of_an_option)
@cases(grid(**LARGE_BLOCKS, argument=["q", "k_cache", "block_table", "all"], layout=["rows", "steps", "offset"]))
def test_view(device: Device, draw: Draw, op: str, argument: str, layout: str, **row: Any) -> None:
    judge(device, make(op, draw, **row).viewing(argument, layout), layout_rule(layout))


@rule("layout.aligned")
@derived(each_view_of_few_rows)
def test_few_rows(device: Device, draw: Draw, op: str, rows: int, argument: str, layout: str, **row: Any) -> None:
    """A decode step gets kernels of its own, and `contiguous` leaves the strides of a single row as they are."""
    call = make(op, draw, **row)
    judge(device, axes.cut(call, axes.batch_axis(call), 0, rows).viewing(argument, layout), "layout.aligned")


@rule("layout.any")
@derived(each_unaligned)
def test_unaligned(device: Device, draw: Draw, op: str, argument: str, layout: str, **row: Any) -> None:
    judge(device, make(op, draw, **row).viewing(argument, layout), "layout.any")


@rule("effects.history")
@derived(each_dtype_in_turns, each_option_briefly)
@cases(grid(**LARGE_BLOCKS, _repeats=REPEATS // 8))
def test_history(device: Device, draw: Draw, op: str, repeats: int = REPEATS, **row: Any) -> None:
    judge_history(device, *two_calls(op, draw, **row), repeats=repeats)


@rule("effects.history")
@derived(first_dtype, modes=())
def test_queued(device: Device, draw: Draw, op: str, **row: Any) -> None:
    row |= declared()[op].decode or {}
    judge_queue(device, two_calls(op, draw, **row))


@rule("effects.history")
@cases(decode_steps(first_dtype), depth="smoke", modes=MODES)
@cases(decode_steps(each_dtype) + decode_steps(each_option) + grid(**LARGE_BLOCKS), modes=MODES)
def test_steps(device: Device, draw: Draw, op: str, **row: Any) -> None:
    judge_steps(device, *two_calls(op, draw, **row))


@rule("range.nan")
@derived(each_float)
def test_nan(device: Device, draw: Draw, op: str, **row: Any) -> None:
    call = make(op, draw, **row)
    if "sample" not in row:  # A row's own sample has its NaN already.
        first = call[call.op.first]
        wide = first.to(torch.float32, copy=True)
        wide.view(-1)[wide.numel() // 2 + 1] = math.nan
        call = call.given(**{call.op.first: wide.to(first.dtype)})
    judge(device, call, "range.nan")


@rule("edges.nan-row")
@derived(each_dtype, each_option)
def test_nan_row(device: Device, draw: Draw, op: str, **row: Any) -> None:
    judge(device, axes.with_nan_row(make(op, draw, **row)), "edges.nan-row")


@rule("precision.bias")
@derived(each_narrow_result)
def test_bias(device: Device, draw: Draw, op: str, **row: Any) -> None:
    judge_bias(device, make(op, draw, declared()[op].bias_sample, **row))


@rule("edges.empty")
@derived(each_dtype, each_option)
def test_empty(device: Device, draw: Draw, op: str, **row: Any) -> None:
    judge(device, axes.without_rows(make(op, draw, **row)), "edges.empty")
