"""`linear`, `scaled_matmul` in int8 and fp8, and the `cast` that feeds it."""

from typing import Any

import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.matmul import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FLOATS, FNUZ, FP16, FP32, NARROW, Rows, edges, grid, pairwise
from conformance.oracle.sizes import HIDDEN, INTERMEDIATE, TOKENS, VOCABULARY

COMBINED = pairwise(
    dtype=FLOATS, m=[1, 2, 17, 64, 130], k=[16, 72, 257, 1024], n=[1, 16, 100, 256], recipe=["normal", "positive"]
)
#: M, K and N of one rank's share: gpt-oss's attention, Qwen3's experts and gates, and Qwen2.5-VL's image encoder.
SHARDS = [(1, 2880, 640), (5, 512, 2880), (33, 96, 2048), (8, 2048, 1), (17, 855, 1280), (17, 1280, 855)]
#: In the first every term counts, and in the second every output.
BOTH = ["owned", "positive"]


def each_shape(shapes: list[tuple[int, int, int]], **axes: Any) -> Rows:
    return [row for m, k, n in shapes for row in grid(**axes, m=m, k=k, n=n)]


@rule("precision.bound", "linear")
@cases(grid(dtype=FLOATS, recipe=["normal", "owned", "positive", "tiny"], m=64), smoke=2)
@cases(grid(dtype=FLOATS, m=[(), (2, 5), (2, 3, 5)]))
@cases(grid(dtype=BF16, recipe="owned", m=64, k=edges(INTERMEDIATE, both_sides_to=4096, extra=[3420, 14336, HIDDEN])))
@cases(grid(dtype=[FP16, FP32], recipe="owned", m=64, k=[1, 65, 1025, HIDDEN + 64]))
@cases(grid(dtype=FLOATS, recipe=["positive", "swamp"], m=[1, 16], k=[4096, INTERMEDIATE]))
@cases(grid(dtype=BF16, recipe="positive", m=edges(TOKENS, both_sides_to=1024)))
@cases(grid(dtype=BF16, recipe="positive", n=edges(VOCABULARY, both_sides_to=1024, extra=[50257])))
@cases(COMBINED)
@cases(grid(dtype=BF16, recipe="owned", m=8, k=8192, n=HIDDEN + 64), markers.memory(markers.GiB))
@cases(grid(dtype=BF16, recipe="owned", m=513, k=2880, n=16))
@cases(grid(dtype=BF16, recipe="positive", m=1025, n=1088))
@cases(grid(dtype=BF16, recipe="positive", m=65, n=18992))
@cases(grid(dtype=BF16, recipe=BOTH, m=257, k=1088, n=520))
@cases(each_shape(SHARDS, dtype=BF16, recipe=BOTH))
@cases(grid(dtype=FP32, recipe="owned", m=33, k=7168, n=256))
@cases(grid(dtype=BF16, recipe="positive", m=2, k=HIDDEN, n=131136), markers.memory(9 * markers.GiB), depth="full")
def test_linear(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape))


@rule("range.serving", "linear")
@cases(grid(dtype=FLOATS, recipe="large", k=64))
@cases(grid(dtype=FLOATS, recipe="cancelling", k=1024))
def test_linear_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.linear(draw, dtype, **shape), "range.serving")


@rule("range.float32", "linear")
@cases(grid(dtype=FLOATS), reach="hardening")
def test_linear_extremes(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    judge(device, inputs.linear(draw, dtype, "extreme"), "range.float32")


@rule("precision.bound", "linear")
@cases(grid(dtype=BF16, m=[1, 64], k=4096, n=1024))
def test_speed_linear(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.linear(draw, dtype, **shape))


INT8 = torch.int8
COMMON = [INT8, E4M3]
SCALES = ["row+column", "tensor", "row", "column"]
DEPTHS = [2, 15, 17, 48, 127, 128, 129, 1040, 4160, HIDDEN, INTERMEDIATE]
SCALED = pairwise(
    dtype=[INT8, E4M3, E5M2],
    out=FLOATS,
    scales=SCALES,
    m=[1, 17, 64, 130],
    k=[16, 144, 1024],
    n=[16, 64, 208],
    order=["columns", "rows"],
    recipe=["normal", "positive"],
)
FULL_E4M3 = markers.capability("e4m3-448")


@rule("precision.bound", "scaled_matmul")
@cases(grid(scales=SCALES, dtype=COMMON, out=BF16, recipe="owned", m=64), smoke=2)
@cases(grid(dtype=[*COMMON, E5M2], out=FLOATS, recipe=["owned", "positive", "limits"], m=64))
@cases(grid(dtype=[E4M3, E5M2], out=BF16, recipe="small"))
@cases(grid(dtype=COMMON, out=BF16, recipe="owned", m=64, k=DEPTHS))
@cases(grid(dtype=COMMON, out=[BF16, FP32], recipe=["positive", "limits", "swamp"], k=INTERMEDIATE))
@cases(grid(dtype=COMMON, out=BF16, recipe="positive", m=[*edges(257), 2049, TOKENS]))
@cases(grid(dtype=COMMON, out=BF16, recipe="positive", n=[1, 15, 16, 65, 144, 272, 4160, INTERMEDIATE + 64]))
@cases(grid(dtype=COMMON, out=BF16, recipe="positive", m=17, n=VOCABULARY))
@cases(SCALED)
@cases(grid(dtype=E4M3, out=BF16, recipe=["positive", "limits"], top=448), FULL_E4M3)
@cases(grid(dtype=COMMON, out=BF16, recipe="owned", m=257, k=2880, n=16))
@cases(grid(dtype=COMMON, out=BF16, recipe="positive", m=513, n=1088))
@cases(grid(dtype=COMMON, out=BF16, recipe=BOTH, m=130, k=1376, n=272))
@cases(grid(dtype=FNUZ, out=BF16, recipe=["owned", "limits", "small"], scales=["row+column", "tensor"], m=64))
def test_scaled(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.scaled(draw, dtype, **shape))


BLOCKS = pairwise(
    dtype=COMMON, out=FLOATS, m=[1, 5, 130], k=[128, 320, 1024], n=[64, 256, 576], order=["columns", "rows"]
)
#: M, K and N of one rank's share, in DeepSeek V3 and Qwen3. Some end in a short block.
BLOCK_SHARDS = [(1, 7168, 192), (17, 256, 1792), (33, 512, 576), (64, 192, 2112)]


@rule("precision.bound", "scaled_matmul")
@cases(grid(dtype=[E4M3, INT8], out=BF16, block=128, recipe=BOTH, m=64, k=400, n=336), smoke=1)
@cases(row | {"block": 128, "recipe": "positive"} for row in BLOCKS)
@cases(grid(dtype=COMMON, out=BF16, block=[32, 64, 256], recipe="owned", m=64, k=528, n=272))
@cases(grid(dtype=COMMON, out=BF16, block=128, recipe="positive", m=3, k=[1, 127, 129], n=129))
@cases(grid(dtype=COMMON, out=BF16, block=128, recipe=BOTH, m=16, k=INTERMEDIATE, n=16))
@cases(grid(dtype=COMMON, out=FP32, block=128, recipe=["limits", "swamp"], k=2048, n=144))
@cases(grid(dtype=E4M3, out=BF16, block=128, recipe="small", k=256))
@cases(grid(dtype=COMMON, out=BF16, block=128, recipe="positive", m=65537, k=16, n=16))
@cases(grid(dtype=E4M3, out=BF16, block=128, recipe="positive", m=1025, k=256, n=272))
@cases(grid(dtype=E4M3, out=BF16, block=128, recipe="owned", m=257, k=2048, n=192))
@cases(grid(dtype=COMMON, out=BF16, block=128, recipe="positive", m=2, k=16, n=HIDDEN + 64))
@cases(each_shape(BLOCK_SHARDS, dtype=E4M3, out=BF16, block=128, recipe=BOTH))
@cases(grid(dtype=E4M3, out=NARROW, block=128, recipe="limits", k=256, n=256, top=448), FULL_E4M3)
@cases(grid(dtype=FNUZ, out=BF16, block=128, recipe=["owned", "limits"], m=64, k=400, n=336))
def test_blocks(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.scaled(draw, dtype, **shape))


@rule("layout.aligned", "scaled_matmul")
@cases(grid(dtype=COMMON, out=BF16, m=5, argument="scale_a", layout=["transposed", "rows"]))
@cases(grid(dtype=COMMON, out=BF16, m=5, argument="a", layout="rows"))
@cases(grid(dtype=COMMON, out=BF16, m=5, argument="b", layout="transposed-rows"), reach="serving")
def test_blocks_view(device: Device, draw: Draw, dtype: torch.dtype, argument: str, layout: str, **shape: Any) -> None:
    """Engines keep the scales of the activations column-major or padded, and pad the rows of a weight."""
    call = inputs.scaled(draw, dtype, "positive", k=384, n=256, block=128, **shape)
    judge(device, call.viewing(argument, layout), "layout.aligned")


@rule("layout.any", "scaled_matmul")
@cases(grid(dtype=COMMON, out=BF16), reach="hardening")
def test_scaled_one_term(device: Device, draw: Draw, dtype: torch.dtype, out: torch.dtype) -> None:
    """At a depth of 1, a transposed weight has strides that mislead."""
    judge(device, inputs.scaled(draw, dtype, out=out, k=1), "layout.any")


@rule("precision.bound", "scaled_matmul")
@cases(grid(dtype=COMMON, out=BF16, m=32, k=4096, n=1024))
def test_speed_scaled(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.scaled(draw, dtype, **shape))


@rule("precision.bound", "cast")
@cases(grid(dtype=BF16, to=E4M3), smoke=1)
@cases(row for row in grid(dtype=FLOATS, to=[*FLOATS, E4M3, E5M2]) if row["dtype"] != row["to"])
@cases(grid(dtype=[E4M3, E5M2], to=FLOATS))
@cases([*grid(dtype=[BF16, FP32], to=E4M3, top=448), *grid(dtype=E4M3, to=BF16, top=448)], FULL_E4M3)
@cases([*grid(dtype=FLOATS, to=FNUZ), *grid(dtype=FNUZ, to=FLOATS)])
def test_cast(device: Device, dtype: torch.dtype, to: torch.dtype, top: float | None = None) -> None:
    judge(device, inputs.every_conversion(dtype, to, top))


@rule("precision.bound", "cast")
@cases(grid(dtype=BF16, to=[E4M3, FP32], shape=[(), (0, 64), (1,), (3, 5, 7), (1025, 4097)]))
@cases([*grid(dtype=FP32, to=NARROW, shape=(33, 2881)), *grid(dtype=NARROW, to=E5M2, shape=(33, 2881))])
@cases([*grid(dtype=E4M3, to=BF16, shape=(257, 576)), *grid(dtype=BF16, to=FP16, shape=(257, 576))])
def test_cast_shape(device: Device, draw: Draw, dtype: torch.dtype, to: torch.dtype, shape: tuple[int, ...]) -> None:
    judge(device, inputs.conversion(draw, dtype, to, shape))
