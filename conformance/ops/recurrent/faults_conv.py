"""Faults and correct variants of the causal convolution."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.recurrent import by_length
from conformance.faults import Deserves, Replacement, add, fault
from conformance.ops.faults import with_options

with_options("causal_conv", "bias_dropped", lambda **_: {"bias": None})
with_options("causal_conv", "always_silu", lambda **_: {"silu": True})


@fault("causal_conv", "convention")
def newest_tap_first(plain: Replacement, x: Tensor, weight: Tensor, *args: Tensor, **options: Any) -> Tensor:
    return plain(x, weight.flip(1), *args, **options)


@fault("causal_conv", "dtype")
def weight_read_in_the_inputs_dtype(plain: Replacement, x: Tensor, w: Tensor, *args: Tensor, **options: Any) -> Tensor:
    return plain(x, w.contiguous().view(x.dtype).flatten()[: w.numel()].view(w.shape), *args, **options)


@fault("causal_conv", "convention")
def bias_after_silu(plain: Replacement, *args: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    out = plain(*args, **options)
    return out if bias is None else (out + bias).to(out.dtype)


@fault("causal_conv", "convention")
def gelu(plain: Replacement, *args: Tensor, silu: bool = True, **options: Any) -> Tensor:
    out = plain(*args, silu=False, **options)
    return F.gelu(out) if silu else out


def stepwise(history: Tensor, weight: Tensor) -> Tensor:
    """Every product and every partial sum is in the inputs' dtype."""
    terms = history.unfold(1, weight.shape[1], 1) * weight.to(history.dtype)
    return sum(terms.unbind(-1), torch.zeros_like(terms[..., 0]))


def convolving(
    stored: Callable[[Tensor, Tensor], Tensor], convolve: Callable[[Tensor, Tensor], Tensor] = stepwise
) -> Replacement:
    """A kernel whose sums are `convolve(history, weight)`, and whose next state is `stored(state, x)`."""

    def kernel(
        _: Replacement, x: Tensor, weight: Tensor, *rest: Tensor, bias: Tensor | None = None, silu: bool = True
    ) -> Tensor:
        def layer(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            total = convolve(torch.cat([state, x], 1), weight)
            if bias is not None:
                total = total + bias.to(total.dtype)
            out = total * total.sigmoid() if silu else total
            return out, stored(state, x)

        return by_length(layer, [x], *rest)

    return kernel


def shifted(state: Tensor, x: Tensor) -> Tensor:
    return torch.cat([state, x], 1)[:, x.shape[1] :]


def zero_filled(state: Tensor, x: Tensor) -> Tensor:
    """A short prefill forgets what came before it."""
    return shifted(state if x.shape[1] == 1 else torch.zeros_like(state), x)


def rounded_products(history: Tensor, weight: Tensor) -> Tensor:
    """As Triton multiplies in the inputs' dtype and adds in float32."""
    return (history.unfold(1, weight.shape[1], 1) * weight).float().sum(-1)


def grouped_conv1d(history: Tensor, weight: Tensor) -> Tensor:
    return F.conv1d(history.mT.float(), weight[:, None].float(), groups=len(weight)).mT


def tiles_without_halo(history: Tensor, weight: Tensor) -> Tensor:
    total = rounded_products(history, weight)
    tokens = history[:, weight.shape[1] - 1 :]
    total[:, 256::256] = tokens[:, 256::256] * weight[:, -1].float()
    return total


def conv(name: str, kind: str, deserves: Deserves, kernel: Replacement) -> None:
    add(name, kind, deserves, {"causal_conv": kernel})


conv("short_prefill_forgets", "state", "failed", convolving(zero_filled))
conv("state_newest_first", "convention", "failed", convolving(lambda state, x: shifted(state, x).flip(1)))
conv("state_one_token_old", "state", "failed", convolving(lambda state, x: shifted(state, x[:, :-1])))
conv("tiles_without_halo", "shape", "failed", convolving(shifted, tiles_without_halo))
conv("rounded_products", "exact", "passed", convolving(shifted, rounded_products))
conv("conv1d", "exact", "passed", convolving(shifted, grouped_conv1d))
conv("all_stored", "MUST only", "passed-or-degraded", convolving(shifted))
