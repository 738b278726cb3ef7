"""Each recurrent method along its own axes, and on the inputs that are particular to it.

`heads` are those of the keys, or Mamba's groups, and those of the values. `key` is Mamba's state size.
"""

from typing import Any

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge
from conformance.ops.recurrent import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP16, FP32, NARROW, grid, pairwise
from conformance.oracle.sizes import KEYS, TOKENS

ON_OFF = [False, True]
DECAYS = ["head", "channel"]
#: Both sides of each usual chunk size, in sequences that start anywhere within a chunk.
RAGGED = (15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257)
#: Up to and past the convolution's width. An odd count, so that repeated each comes with and without a state.
SHORT = (1, 2, 3, 4, 5)
STEP = (1, 9)
LARGE = markers.memory(3 * markers.GiB)

#: Qwen3-Next, Nemotron 3 Nano and Super and Kimi Linear, and some of their shards.
CHANNELS = [8192, 6144, 10240, 12288, 768, 1280]


@rule("precision.bound", "causal_conv")
@cases(pairwise(dtype=FLOATS, taps=[4, 3, 2], bias=ON_OFF, silu=ON_OFF, lengths=[SHORT * 2, (1, 1, 1)]))
@cases(grid(dtype=BF16, taps=[4, 3, 2, 8], bias=True, lengths=SHORT, times=2))
@cases(grid(dtype=BF16, taps=[3, 2], lengths=(1,), times=3))
@cases(grid(dtype=BF16, lengths=RAGGED))
@cases(grid(dtype=BF16, channels=CHANNELS, bias=True, lengths=STEP))
@cases(grid(dtype=BF16, channels=[12288, 7, 72, 1025], bias=True, lengths=[STEP, (1, 1, 1)]))
@cases(grid(dtype=BF16, bias=True, lengths=(1,), times=1027, padding="end"))
@cases(grid(dtype=BF16, lengths=SHORT, times=206))
@cases(grid(dtype=BF16, channels=8, lengths=(TOKENS + 1,)))
@cases(grid(dtype=BF16, channels=16, bias=True, silu=ON_OFF, lengths=(8193, 1, 4096)))
@cases(grid(dtype=BF16, channels=2048, lengths=(257,)))
@cases(grid(dtype=BF16, channels=2048, lengths=(1,), times=65))
@cases(grid(dtype=BF16, channels=8192, bias=True, lengths=(2049,)), LARGE, depth="full")
@cases(grid(dtype=BF16, channels=8192, bias=True, lengths=(1,), times=513), LARGE, depth="full")
def test_conv(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, inputs.conv(draw, **row))


@rule("precision.bound", "causal_conv")
@cases(grid(dtype=NARROW, lengths=[SHORT, (1, 1, 1)]))
def test_conv_float32_weight(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, inputs.conv(draw, bias=True, weight_dtype=FP32, **row))


@rule("precision.bound", "delta_rule")
@cases(grid(dtype=BF16, recipe=["alike", "gates", "strong"], decay=DECAYS, heads=(1, 2), lengths=(140, 1)))
@cases(grid(dtype=BF16, recipe=["gates", "strong"], decay="channel", lengths=(1,), times=5))
@cases(grid(dtype=BF16, recipe="gates", lengths=(1,), times=5))
@cases(grid(dtype=[FP16, FP32], decay=DECAYS, heads=(1, 2), lengths=(70, 1)))
@cases(grid(dtype=FP16, recipe="strong", heads=(1, 2), lengths=(140, 1)))
@cases(grid(dtype=BF16, decay=DECAYS, heads=(1, 1), lengths=RAGGED))
@cases(grid(dtype=BF16, scale=1.0, decay=DECAYS, lengths=[(70, 1), (1, 1)]))
@cases(grid(dtype=BF16, key=256, value=128, heads=(1, 1), decay=DECAYS, lengths=[(70,), (1,)]))
@cases(grid(dtype=BF16, key=96, value=192, heads=(1, 2), lengths=[(70,), (1,)]))
@cases(grid(dtype=BF16, key=64, value=256, heads=(1, 1), lengths=(70, 1)))
@cases(grid(dtype=BF16, key=100, value=35, heads=(1, 2), lengths=(70, 1)))
@cases(grid(dtype=BF16, key=128, value=128, heads=[(16, 32), (2, 6)], lengths=[(17,), (1,)]))
@cases(grid(dtype=BF16, key=128, value=128, heads=(6, 6), decay="channel", lengths=(17, 1)))
@cases(grid(dtype=BF16, key=16, value=16, heads=[(8, 64), (96, 96)], lengths=[STEP, (1, 1)]))
@cases(grid(dtype=BF16, heads=(1, 1), lengths=(1,), times=1027, padding="end"))
@cases(grid(dtype=BF16, key=8, value=8, heads=(1, 8), lengths=(8,), times=1025))
@cases(grid(dtype=BF16, key=8, value=8, heads=(1, 64), lengths=(1,), times=1025))
@cases(grid(dtype=BF16, key=128, value=128, heads=(1, 1), lengths=(1,), times=33))
@cases(grid(dtype=BF16, heads=(1, 1), lengths=(KEYS + 1,)))
@cases(grid(dtype=BF16, key=128, value=128, heads=(1, 1), lengths=(1025, 1, 300)))
@cases(grid(dtype=BF16, key=16, value=16, heads=(1, 1), decay="channel", lengths=(4097,)))
@cases(grid(dtype=BF16, key=128, value=128, heads=(1, 1), decay=DECAYS, lengths=(TOKENS + 1,)), LARGE, depth="full")
@cases(grid(dtype=BF16, key=128, value=128, heads=(16, 32), lengths=(2049,)), LARGE, depth="full")
@cases(grid(dtype=BF16, key=128, value=128, heads=(4, 8), decay=DECAYS, lengths=(1,), times=257), LARGE, depth="full")
def test_delta(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, inputs.delta(draw, **row))


@rule("precision.bound", "ssm_scan")
@cases(grid(dtype=BF16, recipe=["alike", "gates", "strong"], heads=(1, 4), lengths=(270, 1)))
@cases(grid(dtype=BF16, recipe=["gates", "strong"], skip=True, lengths=(1,), times=5))
@cases(grid(dtype=[FP16, FP32], skip=True, lengths=(70, 1)))
@cases(grid(dtype=FP16, recipe=["gates", "strong"], lengths=(70, 1)))
@cases(grid(dtype=BF16, heads=(1, 1), skip=True, lengths=RAGGED))
@cases(grid(dtype=BF16, key=256, value=128, heads=(1, 1), skip=True, lengths=[(70,), (1,)]))
@cases(grid(dtype=BF16, key=96, value=80, heads=(1, 5), skip=True, lengths=[(70,), (1,)]))
@cases(grid(dtype=BF16, key=100, value=35, heads=(3, 6), lengths=(70, 1)))
@cases(grid(dtype=BF16, key=128, heads=[(8, 64), (1, 8)], skip=True, lengths=[(17,), (1,)]))
@cases(grid(dtype=BF16, key=16, value=32, heads=(2, 128), skip=True, lengths=[STEP, (1, 1)]))
@cases(grid(dtype=BF16, key=16, heads=(1, 1), lengths=(1,), times=1027, padding="end"))
@cases(grid(dtype=BF16, key=8, value=8, heads=(1, 8), lengths=(8,), times=1025))
@cases(grid(dtype=BF16, key=128, heads=(1, 2), skip=True, lengths=(1,), times=33))
@cases(grid(dtype=BF16, key=16, value=32, heads=(1, 1), skip=True, lengths=(KEYS + 1,)))
@cases(grid(dtype=BF16, key=128, heads=(1, 1), lengths=(1025, 1, 300)))
@cases(grid(dtype=BF16, key=128, heads=(1, 1), skip=True, lengths=(TOKENS + 1,)), LARGE, depth="full")
@cases(grid(dtype=BF16, key=128, heads=(8, 64), skip=True, lengths=(2049,)), LARGE, depth="full")
@cases(grid(dtype=BF16, key=128, heads=(2, 16), skip=True, lengths=(1,), times=257), LARGE, depth="full")
def test_ssm(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, inputs.ssm(draw, **row))


@rule("state.float32", "delta_rule")
@cases(grid(dtype=BF16, decay="head", lengths=[(1, 1), (2048,)]))
@cases(grid(dtype=BF16, decay="channel", lengths=[(1, 1), (256,)]))
@cases(grid(dtype=FP16, decay="head", lengths=(1, 130)))
def test_delta_memory(device: Device, draw: Draw, **row: Any) -> None:
    """Part of the state is never written, and decays by less than a 16-bit number can show."""
    judge(device, inputs.delta(draw, recipe="memory", heads=(1, 1), fresh="none", **row))


@rule("state.float32", "ssm_scan")
@cases(grid(dtype=BF16, lengths=[(1, 1), (2048,)]))
@cases(grid(dtype=FP16, lengths=(1, 130)))
def test_ssm_memory(device: Device, draw: Draw, **row: Any) -> None:
    judge(device, inputs.ssm(draw, recipe="memory", heads=(1, 1), fresh="none", **row))
