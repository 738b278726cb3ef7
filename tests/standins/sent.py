"""The calls that a case sends to its device, found with no reference and, for a declared op, with no kernel."""

import contextlib
import inspect
import math
import zlib
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from backends.base import METHODS, Backend
from backends.collectives import TorchCollectives
from backends.cpu import CpuBackend
from conformance.device import calling, placing
from conformance.device.watched import Watched
from conformance.models.decoder.programs import serve
from conformance.ops import judge
from conformance.ops.declaration import Call, Lengths, Totals, declared
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations
from conformance.oracle.tensors import dense

#: In bytes. A reserved or sparse tensor over this size is a meta tensor: it has a shape, and no memory.
HOLLOW_OVER = 1 << 25
#: These always have values, since adapters read them and index by them.
INDICES = (torch.int32, torch.int64)
COPIES = {"to_device", "to_host"}
REPEATING = (calling.alternate, calling.in_steps, calling.queue, calling.stopwatch)


class Enough(BaseException):
    """The rest of the program, or of the case, would only judge or repeat."""


class Sent(NamedTuple):
    """One call. Its tensors are on the host, with the strides and offsets that the device would get."""

    method: str
    args: tuple
    kwargs: dict[str, Any]


@cache
def parameter_names(method):
    return list(inspect.signature(getattr(Backend, method)).parameters)[1:]


def form(value, holds_lengths=False):
    if isinstance(value, tuple | list):
        return tuple(map(form, value))
    if not isinstance(value, Tensor):
        return "a generator" if isinstance(value, torch.Generator) else value
    layout = tuple(value.shape), value.stride(), value.storage_offset(), value.dtype
    if value.is_meta or value.dtype not in (*INDICES, torch.bool):
        return layout
    if holds_lengths:
        return *layout, zlib.crc32(value.contiguous().numpy())
    # Padding, and rows that are switched off, often get a route of their own.
    is_off = ~value if value.dtype == torch.bool else value < 0
    return *layout, bool(is_off.any()), bool(is_off.all())


def signature(sent):
    """All that an adapter may choose a route by."""
    op = declared().get(sent.method)
    arguments = op.arguments if op else {}
    named = dict(zip(parameter_names(sent.method), sent.args, strict=False)) | sent.kwargs
    forms = [(name, form(value, isinstance(arguments.get(name), Lengths | Totals))) for name, value in named.items()]
    return sent.method, *forms


class Listener(CpuBackend):
    """Notes each call. It computes only while a program needs the results to go on."""

    def __init__(self, under_test):
        super().__init__()
        self.device, self.under_test = torch.device("cpu"), under_test
        self.calls = {}
        self.computes = False
        self.is_within_call = False

    def reserve_tensor(self, shape, dtype):
        is_hollow = dtype not in INDICES and math.prod(shape) * dtype.itemsize > HOLLOW_OVER
        return torch.zeros(shape, dtype=dtype, device="meta" if is_hollow else "cpu")

    def hear(self, sent):
        kernel = getattr(CpuBackend, sent.method)
        if self.is_within_call or (sent.method in COPIES and sent.method != self.under_test):
            return kernel(self, *sent.args, **sent.kwargs)
        key = signature(sent)
        is_repeat = key in self.calls and sent.method == self.under_test
        self.calls.setdefault(key, sent)
        if is_repeat or not self.computes:
            raise Enough
        with mock.patch.object(self, "is_within_call", True):
            return kernel(self, *sent.args, **sent.kwargs)


def heard(method):
    return lambda self, *args, **kwargs: self.hear(Sent(method, args, kwargs))


for name in METHODS - vars(TorchCollectives).keys():
    setattr(Listener, name, heard(name))


def send_sparse(backend, t):
    buffer = backend.reserve_tensor(t.shape, t.dtype)
    return buffer if buffer.is_meta else buffer.copy_(dense(t))


class NoResults(dict):
    """Has the states that a call was given, so a case can pass them on. A case that asks for more is over."""

    def __missing__(self, name):
        raise Enough

    def items(self):
        raise Enough


def calls_in(value):
    if isinstance(value, list | tuple):
        return [call for item in value for call in calls_in(item)]
    return [value] if isinstance(value, Call) else []


class Listening:
    """The `device` of one case."""

    def __init__(self, spec):
        self.listener, self.backend = Listener(spec.op), Watched()
        self.backend.watch(self.listener)
        self.observed, self.judged = Observations(), []

    def check(self, *args, **kwargs):
        pass

    def run(self, program, *args, **kwargs):
        if program in REPEATING:
            for call in calls_in(args):
                self.launch(calling.exercise, call.without_views() if program is calling.alternate else call)
            raise Enough
        if len(args) == 1 and isinstance(args[0], Call):
            return self.launch(program, args[0])
        self.listener.computes = True
        result = program(self.backend, *args, **kwargs)
        if program is serve or any(sent.method == self.listener.under_test for sent in self.listener.calls.values()):
            raise Enough
        return result

    keep = run

    def launch(self, program, call):
        self.listener.computes = False
        with contextlib.suppress(Enough):
            program(self.backend, call)
        self.backend.forget()
        return calling.Outcome([NoResults({name: call[name] for name in call.op.in_place})], [])


def sent_by(spec):
    """The case's distinct calls, by signature."""
    device = Listening(spec)
    fixtures = {"device": device, "draw": Draw(0, spec.id), "observed": device.observed}
    with (
        mock.patch.object(placing, "send_sparse", send_sparse),
        mock.patch.object(judge, "check_results", device.check),
        contextlib.suppress(Enough),
    ):
        spec.test(**{name: fixtures[name] for name in spec.fixtures}, **spec.arguments)
    return device.listener.calls
