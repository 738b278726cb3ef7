"""vLLM's Triton kernels: on a GPU over `cuda` or `rocm`, and elsewhere in Triton's interpreter over `cpu`.

`--backend triton` needs vLLM 0.32 and Triton 3.7. Without either it is skipped, and another version stops the run. On a
GPU it builds on `cuda` or `rocm`. That path has never run. Elsewhere, or with `TRITON_INTERPRET=1`, it builds on `cpu`
and runs the kernels' source in Triton's interpreter. Those results are labelled simulated: they show a kernel's logic,
and nothing of the compiler or a card. `--overridden` leaves out the inherited methods.

- `paged_attention` calls `unified_attention`, split into 16 segments in a small decode. It declines any fp8 but the
  platform's e4m3.
- `varlen_attention` calls `context_attention_fwd`, with a chunk's queries padded to one for each key. It declines soft
  caps, `lse`, unequal heads, more queries than keys and a window of 1.
- `merge_attention` calls `merge_attn_states`.
- `write_kv_cache` calls `triton_reshape_and_cache_flash`. It declines other fp8 too, and int8, for which vLLM chooses
  the scales.
- `experts` calls `TritonExperts`, or for int4 `TritonWNA16Experts`. It declines fp4, int8 in blocks, int4 with biases,
  and `alpha` or `beta` without `limit`.

A view is declined if the kernel has no argument for one of its strides. Beside an fp8 cache the queries stay in 16
bits, although vLLM on CUDA quantizes them too. `--mode compiled` is declined, since vLLM hides these kernels from the
compiler.

In the interpreter:

- The backend mends its casts, bfloat16 arithmetic, NaN in `maximum` and `clamp`, float and int64 arguments, and
  `libdevice.round`. It checks each with a tiny kernel at load, and stops the run if one is wrong. A kernel that needs
  more of libdevice, or inline assembly, is `unsupported`.
- Plain torch ops stand in for the compiled ones around the experts' products.
- A call of over 1,000 steps, each a program's start or a tile of its loop, is `unsupported`. So are the cases that
  repeat or time a kernel, and graphs. The five methods' default cases then take about 10 minutes of one core.
"""

import importlib
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

from backends import registry
from backends.spec import Unsupported
from backends.triton.attention import TritonAttention
from backends.triton.experts import TritonMoe
from backends.vllm.platform import OverVendor, blaming_vllm, over_vendor, served_device

#: The release that vLLM's own torch brings, and whose interpreter the mends fit.
RELEASE = "3.7"
#: For one call in the interpreter, where a step takes a millisecond or two. Every core case fits.
MOST_STEPS = 1000


class UnusableTriton(registry.UnknownBackend):
    """It says nothing of a card or a kernel, and so stops the run as a usage error."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. This backend supports Triton {RELEASE}.x")


class Native(TritonAttention, TritonMoe, OverVendor):
    """The kernels as Triton compiles them for a GPU."""

    serving_modes: tuple[str, ...] = ("graph",)

    @classmethod
    def traces(cls) -> list[str]:
        found = find_spec("triton")
        # Triton's cache, or any other mere folder of that name, has no origin.
        return super().traces() if found and found.origin else []

    def load(self) -> None:
        try:
            self.triton_version = importlib.import_module("triton").__version__
        except Exception as error:
            raise UnusableTriton(f"the installed Triton does not import ({type(error).__name__}: {error})") from error
        if not self.triton_version.startswith(f"{RELEASE}."):
            raise UnusableTriton(f"Triton {self.triton_version} is installed")
        super().load()
        with blaming_vllm("vLLM's Triton kernels cannot be loaded"):
            self.import_kernels()

    def configure_vllm(self) -> None:
        """These kernels read no config."""

    def stack(self) -> dict[str, str]:
        versions = super().stack()
        return versions | {"kernels": f"{versions['kernels']}, Triton {self.triton_version}"}

    def compile(self, fn: Callable[..., Any]) -> NoReturn:
        raise Unsupported("vLLM hides its Triton kernels from torch's compiler, as custom ops")


class Interpreted(Native):
    """The kernels' source, run on the host. That shows their logic, and nothing of a compiler or a card."""

    simulated = True
    serving_modes = ()
    around_products = "torch ops standing in for vLLM's compiled sort, activation and sum"

    @classmethod
    def environment(cls) -> dict[str, str]:
        return super().environment() | {"TRITON_INTERPRET": "1", "VLLM_TARGET_DEVICE": "cpu"}

    def load(self) -> None:
        super().load()
        from backends.triton import interpreter, probes

        interpreter.mend()
        if wrong := probes.failures():
            raise UnusableTriton(f"the interpreter of Triton {self.triton_version} is wrong in {', '.join(wrong)}")

    def import_kernels(self) -> None:
        from backends.triton import stand_ins

        stand_ins.install()
        super().import_kernels()

    def stack(self) -> dict[str, str]:
        return super().stack() | {"mode": "interpreter"}

    def afford(self, steps: Callable[..., int], *args: Any) -> None:
        if steps(*args) > MOST_STEPS:
            raise Unsupported(f"the call would take Triton's interpreter over {MOST_STEPS} steps: run it on a GPU")

    def expect_repeats(self, method: str) -> None:
        if method in vars(TritonAttention) | vars(TritonMoe):
            raise Unsupported("Triton's interpreter is too slow to repeat or time a kernel: run it on a GPU")

    def documented_limit(self, error: Exception) -> str | None:
        """The interpreter wraps what is raised inside a kernel, once for each helper on the way."""
        from triton.runtime.errors import InterpreterError

        cause: BaseException | None = error
        while isinstance(cause, InterpreterError):
            cause = cause.__cause__
        is_beyond_it = isinstance(cause, NotImplementedError) and "interpreter" in str(cause)
        return str(cause) if is_beyond_it or isinstance(cause, Unsupported) else None

    def capture(self, fn: Callable[..., Any]) -> NoReturn:
        raise Unsupported("Triton's interpreter writes through raw pointers, which no graph records")


def base() -> Any:
    device = served_device()
    has_gpu = device in ("cuda", "rocm") and bool(registry.load(device).traces())
    if has_gpu and os.environ.get("TRITON_INTERPRET", "0") == "0":
        return over_vendor(device, Native)
    return over_vendor("cpu", Interpreted)


class TritonBackend(base()):  # type: ignore[misc]
    """Whichever of the two this machine allows."""
