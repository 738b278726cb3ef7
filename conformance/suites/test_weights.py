"""Dummy loading of a Llama-shaped module, and the copies that real weights arrive by."""

from typing import Any

import torch
from torch import Tensor

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.harness.launcher import Launcher
from conformance.ops.generator.checks import Stream, check_distribution, sampler_for, stock_recipe
from conformance.ops.matmul import cast
from conformance.ops.weights import programs
from conformance.oracle.compare import check_close, check_same
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, E5M2, FLOATS, FP16, FP32, NARROW, grid

LOADED = [*FLOATS, torch.int8]
FP8 = grid(dtype=[E4M3, E5M2])
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
COPIED = [*FLOATS, E4M3, E5M2, *INTEGERS, torch.float64, torch.bool]
ODD_SHAPES = [(), (0,), (3, 0, 5), (1,), (7,), (1, 1, 3), (2, 3, 4, 5, 6, 7), (4194305,)]
SIDES = ["device", "host"]
VIA_FP16 = markers.dtype("float16")


def check_loaded(device: Device, loaded: dict[str, Tensor]) -> None:
    check_same(loaded.pop("positions"), torch.arange(64).int(), "weights.dummy", "an integer buffer: ")
    limits = programs.LOW, programs.HIGH
    for t in loaded.values():
        if t.dtype == torch.int8:
            check_distribution(device, sampler_for("random_", t.dtype, (-128, 128)), t, "weights.dummy")
        elif t.element_size() > 1:
            check_distribution(device, sampler_for("uniform_", t.dtype, limits), t, "weights.dummy")
        else:
            # Nearly all of these round to zero, so only the draws that they came from can judge them.
            source = Stream(device, sampler_for("uniform_", programs.FP8_VIA, limits), programs.SEED)
            check_close(device.observed, t, cast(source.draw(*t.shape).view(t.shape), t.dtype), "weights.dummy")


def check_equal(first: dict[str, Tensor], again: dict[str, Tensor], what: str) -> None:
    for name, t in first.items():
        check_same(again[name], t, "weights.replay", f"{name}, {what}: ")


@rule("weights.dummy", "uniform_", uses=["generator", "random_"])
@cases(grid(dtype=NARROW), depth="smoke", core="dummy loading")
@cases(grid(dtype=LOADED))
@cases(FP8, VIA_FP16)
def test_dummy_load(device: Device, dtype: torch.dtype) -> None:
    check_loaded(device, device.run(programs.dummy_load, dtype))


@rule("random.stock", "stock_generator")
@cases(grid(dtype=BF16), smoke=1)
def test_stock_load(device: Device, dtype: torch.dtype) -> None:
    with stock_recipe(device):
        first, again = (device.run(programs.dummy_load, dtype, stock=True) for _ in range(2))
    check_equal(first, again, "loaded again")
    check_loaded(device, first)


@rule("weights.replay", "uniform_", uses=["generator"])
@cases(grid(dtype=LOADED), smoke=1)
@cases(FP8, VIA_FP16)
def test_replay(device: Device, dtype: torch.dtype) -> None:
    first = device.run(programs.dummy_load, dtype)
    check_equal(first, device.run(programs.dummy_load, dtype), "loaded again")
    check_equal(first, device.run(programs.dummy_load, dtype, backwards=True), "loaded in reverse order")
    check_same(first["lm_head"], first["embed_tokens"], "weights.replay", "two parameters of one shape: ")


@rule("weights.replay", "uniform_", uses=["generator"])
@cases(grid(dtype=BF16))
def test_across_processes(launcher: Launcher, dtype: torch.dtype) -> None:
    """Tensor-parallel ranks load the same dummy weights without talking to each other."""
    kinds = [dtype, torch.int8] if "int8" in launcher.traits.dtypes else [dtype]
    device = launcher.open()
    first = [device.run(programs.dummy_load, kind) for kind in kinds]
    device.process.kill()
    device = launcher.open(cold=True)
    for kind, loaded in zip(kinds, first, strict=True):
        check_equal(loaded, device.run(programs.dummy_load, kind), "loaded in another process")


@rule("weights.default-stream", "uniform_")
@cases(grid(dtype=[BF16, torch.int8]), smoke=1)
def test_default_stream(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    seed = draw.seed()
    default = Stream(device, sampler_for("uniform_", device.run(programs.narrow_dtype)), seed, default=True)
    expected = default.draw(512, calls=2)[512:]
    default.seed(seed).draw(512)
    device.run(programs.dummy_load, dtype)
    check_same(default.draw(512), expected, "weights.default-stream", "the default stream, after a load: ")


def any_bits(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NaN payloads, infinities, subnormals and both zeros included."""
    if dtype == torch.bool:
        return draw.integers(shape, 2) > 0
    t = draw.raw(shape, dtype)
    if dtype.itemsize == 2 and t.numel() >= 1 << 16:
        t.view(-1)[: 1 << 16] = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    elif dtype.is_floating_point and dtype.itemsize > 2 and t.numel() >= 4:
        subnormal = torch.finfo(dtype).smallest_normal / 8
        t.view(-1)[:4] = torch.tensor([-0.0, torch.inf, -torch.inf, subnormal], dtype=dtype)
    return t


@rule("copy.exact", "to_device", uses=["to_host"])
@cases(grid(dtype=COPIED, shape=(257, 259)), smoke=2)
@cases(grid(dtype=[BF16, FP32, torch.int8], shape=ODD_SHAPES))
@cases(grid(dtype=[BF16, FP16, FP32, torch.int8], shape=(6, 10, 24), side=SIDES, layout=["transposed", "rows"]))
@cases(grid(dtype=BF16, shape=(4, 6, 10, 24), side=SIDES, layout=["permuted", "columns", "steps"]))
@cases(grid(dtype=BF16, shape=(24, 24), side=SIDES, layout=["transposed", "offset", "unaligned", "expanded"]))
@cases(grid(dtype=BF16, shape=(24, 24), side="device-detached", layout=["transposed", "rows"]))
@cases(grid(dtype=BF16, shape=(16387, 8193)), markers.memory(markers.GiB))
@cases(grid(dtype=torch.int8, shape=(65537, 65537)), markers.memory(17 * markers.GiB), depth="full")
def test_copy(
    device: Device, draw: Draw, dtype: torch.dtype, shape: tuple[int, ...], side: str = "", layout: Any = None
) -> None:
    t = any_bits(draw, shape, dtype)
    if layout == "expanded":
        t = t[:1].expand(shape)
    back = device.run(programs.round_trip, t, layout, side)
    check_same(back, t, "copy.exact", "after a copy to the device and back: ")


@rule("copy.exact", "to_device", uses=["to_host"])
@cases(grid(dtype=BF16, elements=[4096, 1 << 22]), smoke=1)
@cases(grid(dtype=[FP32, torch.int32], elements=4096))
def test_copy_is_its_own(device: Device, draw: Draw, dtype: torch.dtype, elements: int) -> None:
    for _ in range(100 if elements < 1 << 20 else 2):
        first, second = (draw.normal([elements], dtype, 100) for _ in range(2))
        wrong = device.run(programs.copies_overtaken, first, second)
        device.check("copy.exact", not wrong, f"wrong contents in {'; and in '.join(wrong)}")
