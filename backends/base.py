"""The base class: any torch device, through `torch.<device_type>`."""

import pickle
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from multiprocessing import current_process
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from backends.collectives import TorchCollectives
from backends.kernels import TorchKernels
from backends.spec import USUAL_DTYPES, Card, Finding, Memory, Reading, Traits, Unsupported


class Backend(TorchKernels, TorchCollectives):
    """An adapter onto one kind of device, built with no arguments in a device process.

    Setting `device_type` is enough for a device whose torch module follows CUDA's. Class methods must work without
    the vendor's plugin, which a process loads only in `load`. Nothing before `acquire` may take a card.
    """

    #: Raise it when the adapter calls other kernels, or calls them otherwise. Sign-off then doubts a fall.
    revision = 1
    #: Importable packages that register the device with torch. Their presence is a trace of it.
    plugins: tuple[str, ...] = ()
    #: The variable that confines a process to a list of cards, if the runtime has one.
    visibility_variable: str | None = None
    dtypes = USUAL_DTYPES
    #: Results are labelled, and sign nothing off.
    simulated = False
    #: The device is the host: it needs no lease, and its cases are split across workers.
    is_host = False
    #: Device processes may be forked from one that has imported torch without any plugin.
    forkable = False
    #: How long loading the plugin and acquiring a card may take.
    acquire_seconds = 120.0
    #: How long after its holder's death a card may stay unavailable.
    release_seconds = 10.0
    #: The collective library keeps to the time limit that `join` is given. If not, no case kills a rank.
    group_times_out = True
    #: Which of `graph` and `compiled` engines serve with on this hardware. `--all-modes` adds them.
    serving_modes: tuple[str, ...] = ()

    @classmethod
    def traces(cls) -> list[str]:
        """Signs of this hardware, its driver or its plugin. With none, cases skip; with any, they never do."""
        if cls.plugins:
            return [f"the {name} package is installed" for name in cls.plugins if find_spec(name)]
        # A device that torch does not know came with an adapter that someone installed for it.
        module = getattr(torch, cls.device_type, None)
        return [f"torch.{cls.device_type} reports a device"] if module is None or module.is_available() else []

    @classmethod
    def environment(cls) -> dict[str, str]:
        """Variables that a device process needs before it imports torch."""
        return {}

    @classmethod
    def modes(cls) -> list[str]:
        """The backend names that `--all-modes` puts in this one's place on the installed stack."""
        return []

    @property
    def runtime(self) -> Any:
        return getattr(torch, self.device_type)

    def load(self) -> None:
        """Import the plugin."""
        for name in self.plugins:
            __import__(name)

    def cards(self) -> list[Card]:
        """The cards that this process can see."""
        name = getattr(self.runtime, "get_device_name", lambda index: self.device_type)
        return [Card(index, str(index), name(index)) for index in range(self.runtime.device_count())]

    def stack(self) -> dict[str, str]:
        """Versions for the record, under the keys of `reports.record.STACK_KEYS`; others are dropped."""
        return {}

    def preflight(self) -> list[Finding]:
        """What is wrong with the installation, seen without running a kernel."""
        return []

    def pin(self, cards: Sequence[Card]) -> dict[str, str]:
        """Variables under which a new process sees only `cards`, numbered from 0. Empty where there are none."""
        if self.visibility_variable is None:
            return {}
        return {self.visibility_variable: ",".join(card.id for card in cards)}

    def rank_environment(self, cards: Sequence[Card], rank: int) -> dict[str, str]:
        """Variables for one process of a group that spans `cards`; it then acquires the index `rank`."""
        return self.pin(cards)

    def check_index(self, index: int) -> None:
        """torch ignores a negative index, and wraps a large one round to another card."""
        count = len(self.cards())
        if index not in range(count):
            raise RuntimeError(f"invalid device index {index}: this process sees {count} of type {self.device_type}")

    def acquire(self, index: int) -> None:
        """Take the visible card `index`, for the life of this process."""
        self.check_index(index)
        if hasattr(self.runtime, "set_device"):
            self.runtime.set_device(index)
        self.device = torch.device(self.device_type, index)
        torch.empty(1, device=self.device)

    def held(self) -> str:
        """The id of the card that this process really holds, read back from the runtime."""
        return self.cards()[torch.empty(1, device=self.device).device.index or 0].id

    def traits(self) -> Traits:
        """What the acquired card offers."""
        capabilities = {"shared", "e4m3-448"}
        if self.visibility_variable:
            capabilities.add("visibility")
        if self.collective_library:
            capabilities.add("collectives")
        if self.device.type == "cpu":
            capabilities.add("ipc")
        try:
            total = self.memory().total
        except Unsupported:
            import psutil

            total = psutil.virtual_memory().total
        card = self.cards()[self.device.index or 0]
        return Traits(card.name, total, self.dtypes, frozenset(capabilities))

    def memory(self) -> Memory:
        if not hasattr(self.runtime, "mem_get_info"):
            raise Unsupported(f"torch.{self.device_type} has no mem_get_info")
        free, total = self.runtime.mem_get_info(self.device.index)
        return Memory(self.runtime.memory_allocated(self.device.index), free, total)

    def reserve(self, size: int) -> torch.Tensor:
        """This many bytes on the card, never written, and with no copy on the host."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def reserve_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor of many gigabytes, such as a cache, of which only a few blocks will be written or read."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def share(self, t: torch.Tensor) -> bytes:
        """A handle for one `attach` in another process, made as `torch.multiprocessing` makes it."""
        return pickle.dumps((bytes(current_process().authkey), bytes(ForkingPickler.dumps(t))))

    def attach(self, handle: bytes) -> torch.Tensor:
        """The memory behind another process's `share`."""
        current_process().authkey, reduced = pickle.loads(handle)
        t: torch.Tensor = pickle.loads(reduced)
        return t

    def release_cache(self) -> None:
        """Hand freed blocks back to the card, where the allocator keeps any."""
        if hasattr(self.runtime, "empty_cache"):
            self.runtime.empty_cache()

    def synchronize(self) -> None:
        """Wait for all queued work, and raise its errors."""
        self.runtime.synchronize()

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, compiled as this hardware's engine compiles a model."""
        from backends.compiling import compile_whole

        return self.statically(compile_whole(fn))

    def capture(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        """Record `fn()`. Gives `replay()`, which runs the same device work on what its tensors hold by then."""
        raise Unsupported(f"the {self.device_type} adapter has no `capture`, so it cannot replay a graph")

    def telemetry(self, card: Card) -> Reading:
        """A sample from any card, acquired or not."""
        raise Unsupported(f"the {self.device_type} adapter reads no telemetry")

    def documented_limit(self, error: Exception) -> str | None:
        """The reason, if this error is the vendor's documented way of declining a call."""
        return None

    def expect_repeats(self, method: str) -> None:
        """Comes before a case that calls this method many times over. A slow simulator may raise `Unsupported`."""

    def host_fallbacks(self, stderr: str) -> list[str]:
        """The ops that ran on the host since the last call, given what the process wrote meanwhile."""
        return []


#: Public methods that the kernels and collectives build on, and that no case judges.
HELPERS = ("ran", "statically", "flush", "attend", "attends_grouped", "join", "subgroup")
#: The methods under test: every kernel and collective.
METHODS = frozenset(
    name
    for family in (*TorchKernels.__mro__, TorchCollectives)
    for name, member in vars(family).items()
    if callable(member) and not name.startswith("_") and name not in HELPERS
)
