"""The references of the activations, norms, rope, scaled products and quantizing, against the specification's words."""

import itertools
import math

import pytest
import torch

from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.ops import activation, axes, matmul, norm, rope
from conformance.ops.judge import check_outputs, judge
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, E4M3, FNUZ
from conformance.oracle.rules import Observations, Violation

EITHER = [False, True]


@pytest.fixture
def draw():
    return Draw(0, "elementwise")


def assert_is(answer, rows):
    torch.testing.assert_close(answer.values(), torch.tensor(rows, dtype=torch.float64), rtol=1e-9, atol=1e-12)


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def rms_norm(row, weight, eps):
    root = math.sqrt(sum(value**2 for value in row) / len(row) + eps)
    return [value / root * gain for value, gain in zip(row, weight, strict=True)]


@pytest.mark.parametrize("interleaved", EITHER)
@pytest.mark.parametrize("limit", [None, 2.0])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 0.0), (1.702, 0.5)])
def test_swiglu(draw, limit, alpha, beta, interleaved):
    def element(row, i):
        g, u = (row[2 * i], row[2 * i + 1]) if interleaved else (row[i], row[9 + i])
        if limit:
            g, u = min(g, limit), max(-limit, min(u, limit))
        return g * sigmoid(alpha * g) * (u + beta)

    call = activation.inputs.typical(draw, BF16, 5, 9, limit=limit, alpha=alpha, beta=beta, interleaved=interleaved)
    assert_is(call.expected(), [[element(row, i) for i in range(9)] for row in call["x"].tolist()])


@pytest.mark.parametrize("tanh", EITHER)
def test_geglu(draw, tanh):
    def gelu(g):
        if tanh:
            return g * (1 + math.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2
        return g * (1 + math.erf(g / math.sqrt(2))) / 2

    call = activation.inputs.geglu(draw, BF16, width=9, tanh=tanh)
    assert_is(call.expected(), [[gelu(row[i]) * row[9 + i] for i in range(9)] for row in call["x"].tolist()])


def test_relu2(draw):
    call = activation.inputs.relu2(draw, BF16, width=9)
    assert_is(call.expected(), [[max(value, 0) ** 2 for value in row] for row in call["x"].tolist()])


def test_rms_norm(draw):
    call = norm.inputs.typical(draw, BF16, tokens=3, width=10, eps=0.5)
    assert_is(call.expected(), [rms_norm(row, call["weight"].tolist(), 0.5) for row in call["x"].tolist()])


def test_offset_and_sum(draw):
    call = norm.inputs.added(draw, BF16, tokens=3, width=10, eps=0.25, offset=1.0, weight="float32")
    sums = (call["x"].double() + call["residual"].double()).tolist()
    gains = (call["weight"].double() + 1).tolist()
    assert_is(call.answers()["sum"], sums)
    assert_is(call.answers()["out"], [rms_norm(row, gains, 0.25) for row in sums])
    alone = norm.rms_norm(call["x"], call["weight"], eps=0.25, offset=1.0)
    assert_is(alone, [rms_norm(row, gains, 0.25) for row in call["x"].tolist()])


@pytest.mark.parametrize("gate_first", EITHER)
@pytest.mark.parametrize("group", [None, 4])
def test_gated_norm(draw, group, gate_first):
    call = norm.inputs.gated(draw, BF16, tokens=3, width=12, eps=0.25, gate_first=gate_first, group=group)
    weight, size, rows = call["weight"].tolist(), group or 12, []

    def opened(row, gates):
        return [value * g * sigmoid(g) for value, g in zip(row, gates, strict=True)]

    def normalized(row):
        return [y for at in range(0, 12, size) for y in rms_norm(row[at : at + size], weight[at : at + size], 0.25)]

    for row, gates in zip(call["x"].tolist(), call["gate"].tolist(), strict=True):
        rows.append(normalized(opened(row, gates)) if gate_first else opened(normalized(row), gates))
    assert_is(call.expected(), rows)


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 2), (True, 1)])
def test_rope_turns_a_pair_and_leaves_the_channels_past_its_tables(draw, interleaved, partner):
    call = rope.inputs.typical(draw, BF16, tokens=1, heads=1, head=6, rotary=4, interleaved=interleaved)
    x, got = call["x"].flatten().tolist(), call.expected().values().flatten().tolist()
    (position,) = call["positions"]
    turn = complex(float(call["cos"][position, 0]), float(call["sin"][position, 0]))
    assert complex(got[0], got[partner]) == pytest.approx(complex(x[0], x[partner]) * turn, rel=1e-12)
    assert got[4:] == x[4:]


@pytest.mark.parametrize(("take_turns", "read"), [(False, "0000011122"), (True, "0120120100")])
@pytest.mark.parametrize("interleaved", EITHER)
def test_mrope(draw, interleaved, take_turns, read):
    options = {"interleaved": interleaved, "sections": (5, 3, 2), "sections_interleaved": take_turns}
    call = rope.inputs.typical(draw, BF16, tokens=6, head=24, **options)
    x, want = call["x"].double(), call["x"].double()
    for token, (i, axis) in itertools.product(range(6), enumerate(read)):
        position = call["positions"][int(axis), token]
        cos, sin = float(call["cos"][position, i]), float(call["sin"][position, i])
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, 10 + i)
        want[token, :, a] = x[token, :, a] * cos - x[token, :, b] * sin
        want[token, :, b] = x[token, :, b] * cos + x[token, :, a] * sin
    assert_is(call.expected(), want.tolist())


def test_a_scaled_product_of_many_parts(draw):
    call = matmul.inputs.scaled(draw, torch.int8, m=600, k=5000, n=300)
    want = call["a"].double() @ call["b"].double() * call["scale_a"] * call["scale_b"]
    torch.testing.assert_close(call.expected().values(), want)


def test_block_scales(draw):
    call = matmul.inputs.scaled(draw, E4M3, m=3, k=10, n=7, block=4)
    a, b, scale_a, scale_b = (t.double().tolist() for t in call.args.values())

    def element(m, n):
        return sum(a[m][k] * scale_a[m][k // 4] * b[k][n] * scale_b[k // 4][n // 4] for k in range(10))

    assert_is(call.expected(), [[element(m, n) for n in range(7)] for m in range(3)])


@pytest.mark.parametrize(("to", "largest"), [(torch.int8, 127), (E4M3, 448), (FNUZ, 240)])
@pytest.mark.parametrize("power_of_two", EITHER)
def test_quantize(draw, to, largest, power_of_two):
    def scale(values):
        exact = max(map(abs, values)) / largest
        return 2.0 ** math.ceil(math.log2(exact)) if power_of_two else exact

    call = matmul.inputs.quantization(draw, BF16, to, tokens=3, width=12, group=4, power_of_two=power_of_two)
    rows = call["x"].tolist()
    scales = [[scale(row[at : at + 4]) for at in (0, 4, 8)] for row in rows]
    assert_is(call.answers()["scales"], scales)
    assert_is(call.answers()["codes"], [[rows[t][k] / scales[t][k // 4] for k in range(12)] for t in range(3)])


@pytest.mark.parametrize(
    ("to", "magnitudes", "scales", "is_right"),
    [
        (FNUZ, [224, 448], [1, 2], True),
        (FNUZ, [240, 480], [1, 2], True),
        (FNUZ, [224, 480], [1, 2], False),
        (E4M3, [240, 480], [1, 2], True),
        (E4M3, [224, 448], [1, 2], False),
        (E4M3, [2**-15, 0], [2**-15, 1], True),
        (E4M3, [2**-15, 0], [2**-14, 1], False),
        (E4M3, [448, 0], [1, math.inf], False),
        (E4M3, [448, 0], [1, math.nan], False),
    ],
)
def test_which_scales_are_right(draw, to, magnitudes, scales, is_right):
    x, scales = torch.tensor(magnitudes, dtype=BF16)[:, None], torch.tensor(scales, dtype=torch.float32)[:, None]
    call = matmul.inputs.quantization(draw, BF16, to).given(x=x)
    outputs, observed = {"codes": (x / scales).nan_to_num().to(to), "scales": scales}, Observations()
    if is_right:
        check_outputs(observed, call, outputs, "precision.bound")
        assert observed.shortfalls == []
    else:
        with pytest.raises(Violation, match="in scales"):
            check_outputs(observed, call, outputs, "precision.bound")


@pytest.mark.parametrize(
    "op", [activation.SWIGLU, norm.GATED_RMS_NORM, rope.ROPE, matmul.SCALED_MATMUL, matmul.QUANTIZE]
)
def test_a_call_with_an_option_shrinks_to_valid_calls(draw, op):
    for switch in op.options.values():
        smaller = list(axes.smaller(op.sample(draw, **op.dtypes[0] | switch)))
        assert len(smaller) > 2
        for call in smaller:
            judge(Direct(CpuBackend), call)
