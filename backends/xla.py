"""torch-xla: a lazy device, which also runs on a CPU."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backends.base import Backend
from backends.spec import Card, Memory, Unsupported


@dataclass
class XlaGenerator:
    """A device has one stream, whose whole state is a seed. A generator is a seed that takes its turn there."""

    state: int = 0

    def manual_seed(self, seed: int) -> None:
        self.state = seed

    def get_state(self) -> int:
        return self.state

    def set_state(self, state: int) -> None:
        self.state = state


class XlaBackend(Backend):
    device_type = "xla"
    plugins = ("torch_xla",)

    @classmethod
    def environment(cls) -> dict[str, str]:
        # Each compiled shape holds dozens of memory mappings, and at the default size a run uses up a process's.
        variables = {"XLA_COMPILATION_CACHE_SIZE": "256"}
        # Otherwise torch-xla asks the cloud's metadata server about TPUs, which only a TPU host needs.
        return variables | ({} if os.environ.get("PJRT_DEVICE") == "TPU" else {"TPU_SKIP_MDS_QUERY": "1"})

    def load(self) -> None:
        import torch_xla
        import torch_xla.core.xla_model
        import torch_xla.debug.metrics

        self.xla, self.model, self.metrics = torch_xla, torch_xla.core.xla_model, torch_xla.debug.metrics

    def cards(self) -> list[Card]:
        name = f"XLA {self.xla.runtime.device_type()}"
        return [Card(index, str(index), name) for index in range(self.xla.device_count())]

    def stack(self) -> dict[str, str]:
        return {"plugin": self.xla.__version__, "mode": self.xla.runtime.device_type()}

    def acquire(self, index: int) -> None:
        self.check_index(index)
        self.device = self.xla.device(index)

    def memory(self) -> Memory:
        if self.xla.runtime.device_type() == "CPU":
            raise Unsupported("XLA's CPU runtime keeps no memory statistics")
        info = self.model.get_memory_info(self.device)
        return Memory(info["bytes_used"], info["bytes_limit"] - info["bytes_used"], info["bytes_limit"])

    def reserve_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        raise Unsupported("XLA makes a whole new tensor for each write, so it cannot touch just a few blocks of one")

    def release_cache(self) -> None:
        pass

    def flush(self) -> None:
        self._step(wait=False)

    def synchronize(self) -> None:
        self._step(wait=True)

    def _step(self, *, wait: bool) -> None:
        # Every step moves the device's seed on. The suite's own steps must not.
        state = self.model.get_rng_state()
        self.xla.sync(wait=wait)
        self.model.set_rng_state(state)

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        raise Unsupported("XLA compiles every call already, so the mode eager tests its compiler")

    def capture(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        raise Unsupported("XLA makes a new tensor for each write, so it has no graph to replay on the same ones")

    def host_fallbacks(self, stderr: str) -> list[str]:
        ops = list(self.metrics.executed_fallback_ops())
        self.metrics.clear_all()
        return ops

    def attends_grouped(self) -> bool:
        return False

    def generator(self) -> XlaGenerator:
        return XlaGenerator()

    def manual_seed(self, seed: int) -> None:
        self.xla.manual_seed(seed)

    @contextlib.contextmanager
    def drawing_from(self, generator: XlaGenerator | None) -> Iterator[None]:
        """A CPU generator would be accepted too, but would move the draw to the host."""
        default = self.model.get_rng_state()
        self.model.set_rng_state(generator.state if generator else default)
        try:
            yield
        finally:
            if generator:
                generator.state = self.model.get_rng_state()
                self.model.set_rng_state(default)

    def uniform_(self, t: Tensor, low: float, high: float, *, generator: Any) -> Tensor:
        with self.drawing_from(generator):
            return super().uniform_(t, low, high, generator=None)

    def normal_(self, t: Tensor, mean: float, std: float, *, generator: Any) -> Tensor:
        with self.drawing_from(generator):
            return super().normal_(t, mean, std, generator=None)

    def exponential_(self, t: Tensor, *, generator: Any) -> Tensor:
        with self.drawing_from(generator):
            return super().exponential_(t, generator=None)

    def random_(self, t: Tensor, low: int, high: int, *, generator: Any) -> Tensor:
        with self.drawing_from(generator):
            return super().random_(t, low, high, generator=None)

    def multinomial(self, probs: Tensor, *, generator: Any) -> Tensor:
        with self.drawing_from(generator):
            return super().multinomial(probs, generator=None)

    def sample(self, logits: Tensor, *, generator: Any, **filters: Tensor | None) -> Tensor:
        with self.drawing_from(generator):
            return super().sample(logits, generator=None, **filters)
