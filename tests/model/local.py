"""A `device` whose programs run in the test's own process, which is quick enough to try many seeds."""

from conformance.checks.decoder import judge_serving
from conformance.harness.server import Watched
from conformance.harness.verdict import Verdict
from conformance.inputs import decoder
from conformance.inputs.draw import Draw


class Local:
    def __init__(self, backend):
        self.backend, self.verdict = Watched(), Verdict()
        self.backend.raw, self.check = backend(), self.verdict.check

    def run(self, program, *args):
        return program(self.backend, *args)

    keep = run


def serve(backend, dtype, seed=0, **shape):
    """The verdict on a decoder that is smaller than the suite's."""
    device, draw = Local(backend), Draw(seed, "decoder")
    shape = {"hidden": 128, "intermediate": 128, "vocabulary": 128, "head": 32} | shape
    judge_serving([device], draw, decoder.typical(draw, decoder.Shape(dtype, **shape)))
    return device.verdict
