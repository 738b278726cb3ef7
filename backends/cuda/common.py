"""What NVIDIA's and AMD's GPUs share, since torch drives both through `torch.cuda`."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch

from backends.base import Backend
from backends.graphs import capture_on
from backends.opaque import compile_around


class CudaLikeBackend(Backend):
    """Graphs, compiled code and collectives on `torch.cuda`."""

    collective_library = "nccl"  # Also torch's name for RCCL, which reads NCCL's variables too.
    serving_modes: tuple[str, ...] = ("graph", "compiled")
    #: The reason to give, by what torch or Triton says where it cannot work. That is no fault of a kernel.
    stated_limits: ClassVar[dict[str, str]] = {
        "working triton installation": "torch.compile needs Triton on a GPU: install the build that this torch names",
        "Failed to find C compiler": "Triton needs a C compiler: install gcc, or name one in CC",
    }

    @property
    def runtime(self) -> Any:
        return torch.cuda

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return compile_around(self, ("attention", "paged_attention"), fn)

    @cached_property
    def idle_streams(self) -> list[Any]:
        """Those whose graphs have gone. torch has only 32, and then hands out the first again."""
        return []

    def capture(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        # A stream for each graph: when one goes, torch frees its stream's cuBLAS workspace, whoever else still uses it.
        stream = self.idle_streams.pop() if self.idle_streams else self.runtime.Stream()
        graph = self.runtime.CUDAGraph()
        weakref.finalize(graph, self.idle_streams.append, stream)
        return capture_on(self, stream, graph, fn)

    def documented_limit(self, error: Exception) -> str | None:
        return next((reason for text, reason in self.stated_limits.items() if text in str(error)), None)
