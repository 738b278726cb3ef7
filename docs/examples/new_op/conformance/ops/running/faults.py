from typing import Any

from torch import Tensor

from conformance.faults import Replacement, fault, variant


@fault("step", "convention")
def state_first(plain: Replacement, x: Tensor, last: Tensor) -> Any:
    return plain(x, last.copy_(x))


@variant("step")
def in_float32(_: Replacement, x: Tensor, last: Tensor) -> Any:
    total, product = x.float() + last, x.float() * last
    last.copy_(x)
    return total.to(x.dtype), product.to(x.dtype)
