"""Backends that go wrong in one way each, for `--backend tests.harness.misbehaving:NAME`."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from backends import Backend, Unsupported
from backends.cpu import CpuBackend
from backends.sim import ExclusiveSimBackend


def hang_holding_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(100)


class Mishaps(CpuBackend):
    """The number of tokens decides what happens."""

    poisoned = False

    def swiglu(self, x):
        tokens = len(x)
        os.write(2, f"native note {tokens} \xff\x1b[31m\n".encode("latin-1"))
        if self.poisoned or tokens == 9:
            self.poisoned = True
            raise RuntimeError("device-side assert triggered")
        mishap = {
            2: lambda: ctypes.string_at(0),
            3: os.abort,
            5: lambda: os._exit(0),
            7: hang_holding_the_gil,
            15: lambda: sys.exit(0),
        }
        mishap.get(tokens, lambda: None)()
        if tokens == 17:
            raise Unsupported("17 tokens are too many")
        return None if tokens == 16 else super().swiglu(x)


class Lost(ExclusiveSimBackend):
    """Its card never comes back from the first crash."""

    release_seconds = 0.2

    def acquire(self, index):
        with open("acquires", "a") as log:
            log.write("x")
        if Path("lost").exists():
            raise RuntimeError("the card fell off the bus")
        super().acquire(index)

    def swiglu(self, x):
        if len(x) == 3:
            Path("lost").touch()
            os.abort()
        return super().swiglu(x)


class Stuck(ExclusiveSimBackend):
    """Hangs on one case, beside a helper process, and says which processes those are."""

    def swiglu(self, x):
        if len(x) == 5:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            helper = subprocess.Popen(["sleep", "300"])
            Path("pids.new").write_text(f"{os.getpid()} {helper.pid}")
            Path("pids.new").rename("stuck")
            hang_holding_the_gil()
        return super().swiglu(x)


class SlowToAcquire(CpuBackend):
    def acquire(self, index):
        time.sleep(3)


class Unusable(CpuBackend):
    def load(self):
        raise OSError from ImportError("libhccl.so: cannot open shared object file: No such file or directory")


class NoCards(CpuBackend):
    def cards(self):
        return []


class DeclinesNarrowFloats(CpuBackend):
    dtypes = CpuBackend.dtypes - {"bfloat16", "float16"}


class DeclinesAttention(CpuBackend):
    def attend(self, *args):
        raise Unsupported("no such kernel")


class SlowToComeBack(ExclusiveSimBackend):
    """Refuses for a while after each acquire, whichever mode asks."""

    release_seconds = 20.0

    def acquire(self, index):
        if Path("taken").exists() and time.time() - Path("taken").stat().st_mtime < 8:
            raise RuntimeError("the card is in reset")
        Path("taken").touch()
        super().acquire(index)


class OtherMode(SlowToComeBack):
    pass


class FallsBack(CpuBackend):
    def swiglu(self, x):
        os.write(2, b"CAUTION: aten::silu will fall back\n")
        return super().swiglu(x)

    def host_fallbacks(self, stderr):
        return ["aten::silu"] if "fall back" in stderr else []


class Indiscreet(CpuBackend):
    def stack(self):
        return {"driver": "1.2", **os.environ}


class NeedsOwnEnvironment(Backend):
    """Not forked, as a vendor's backend is not: it must get the user's variables, and not the suite's."""

    device_type = "cpu"

    @classmethod
    def traces(cls):
        return ["it is a test"]

    @classmethod
    def environment(cls):
        return {"VENDOR_MODE": "eager"}

    def swiglu(self, x):
        assert os.environ["VENDOR_MODE"] == "eager"
        assert "TORCH_DEVICE_BACKEND_AUTOLOAD" not in os.environ
        assert "pytest" not in sys.modules
        return super().swiglu(x)


class ReadsItsModeOnImport(CpuBackend):
    """Forkable, but for a variable that has to be there from the start."""

    @classmethod
    def environment(cls):
        return {"VENDOR_MODE": "eager"}

    def swiglu(self, x):
        assert b"VENDOR_MODE=eager" in Path("/proc/self/environ").read_bytes()
        return super().swiglu(x)


class NeedsItsDriversThread(CpuBackend):
    def swiglu(self, x):
        assert sys.modules["sitecustomize"].driver.is_alive()
        return super().swiglu(x)


class ThroughNumpy(CpuBackend):
    """Wrong in code that no trace of torch's ops can see."""

    def swiglu(self, x):
        return torch.from_numpy(super().swiglu(x).float().numpy() * 2).to(x.dtype)
