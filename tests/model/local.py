"""A small decoder in the test's own process, which is quick enough to try many seeds."""

from benchmarks.direct import Direct
from conformance.models.decoder import inputs
from conformance.models.decoder.judge import judge_serving
from conformance.oracle.draw import Draw


def serve(backend, dtype, seed=0, mode="eager", **shape):
    """What is observed of a decoder that is smaller than the suite's."""
    device, draw = Direct(backend), Draw(seed, "decoder")
    device.backend.mode = mode
    shape = {"hidden": 128, "intermediate": 128, "vocabulary": 128, "head": 32} | shape
    judge_serving([device], draw, inputs.typical(draw, inputs.Shape(dtype, **shape)))
    return device.observed
