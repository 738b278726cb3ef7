"""Dummy loading as vLLM's `--load-format dummy` does it, and copies between host and device."""

import torch
from torch import Tensor

from conformance.device.placing import Placed, fetch, framed
from conformance.device.watched import Watched
from conformance.oracle.grids import serving_dtype
from conformance.oracle.tensors import poison, same_bits

LOW, HIGH, SEED = -1e-3, 1e-3, 1234
#: Gaudi 2 would read vLLM's other fp8 recipe, random bytes, as inf and NaN; so this is the one with a range.
FP8_VIA = torch.float16

LAYERS, VOCABULARY, HIDDEN, QKV, INTERMEDIATE = 2, 1001, 256, 384, 896
LINEAR = {
    "qkv_proj": (QKV, HIDDEN),
    "o_proj": (HIDDEN, HIDDEN),
    "gate_up_proj": (2 * INTERMEDIATE, HIDDEN),
    "down_proj": (HIDDEN, INTERMEDIATE),
}


def narrow_dtype(backend: Watched) -> torch.dtype:
    return serving_dtype(backend.traits())


def llama(backend: Watched, dtype: torch.dtype) -> torch.nn.Module:
    """A decoder's parameters, with linear weights in `dtype`, each filled with what a load must replace."""
    is_quantized = dtype.itemsize == 1
    plain = narrow_dtype(backend) if is_quantized else dtype
    shapes: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "embed_tokens": ((VOCABULARY, HIDDEN), plain),
        "norm": ((HIDDEN,), plain),
        "lm_head": ((VOCABULARY, HIDDEN), plain),
    }
    for layer in range(LAYERS):
        for name, matrix in LINEAR.items():
            shapes[f"layer{layer}_{name}"] = matrix, dtype
        for name in ("input", "post_attention"):
            shapes[f"layer{layer}_{name}_layernorm"] = (HIDDEN,), plain
        if is_quantized:
            shapes[f"layer{layer}_qkv_proj_scale"] = (QKV, 1), torch.float32
    module = torch.nn.Module()
    for name, (shape, kind) in shapes.items():
        blank = backend.to_device(poison(shape, kind))
        module.register_parameter(name, torch.nn.Parameter(blank, requires_grad=False))
    module.register_buffer("positions", backend.to_device(torch.arange(64, dtype=torch.int32)))
    return module


def dummy_load(backend: Watched, dtype: torch.dtype, backwards: bool = False, stock: bool = False) -> dict[str, Tensor]:
    """Every tensor gets a new generator with the same seed. With `stock`, the calls are torch's, not the adapter's."""
    tensors = llama(backend, dtype).state_dict()
    order = reversed(tensors.values()) if backwards else tensors.values()
    for t in order:
        generator = backend.stock_generator() if stock else backend.generator()
        generator.manual_seed(SEED)
        if t.dtype == torch.int8:
            backend.random_(t, -128, 128, generator=generator)
        elif t.is_floating_point() and t.element_size() == 1:
            wide = backend.uniform_(backend.cast(t, FP8_VIA), LOW, HIGH, generator=generator)
            t.copy_(backend.cast(wide, t.dtype))
        elif t.is_floating_point():
            fill = Tensor.uniform_ if stock else backend.uniform_
            fill(t, LOW, HIGH, generator=generator)
    return {name: fetch(backend, t) for name, t in tensors.items()}


def round_trip(backend: Watched, t: Tensor, layout: str | None, side: str) -> Tensor:
    """To the device and back, with the source of the copy to that `side` as a view."""
    if side == "host" or layout is None:
        return fetch(backend, Placed(backend, t, layout).tensor)
    buffer, view = framed(t, layout)
    source = view(buffer)
    if side == "device-detached":
        # Strided, though torch knows of no tensor that it is a view of, as when it comes from NumPy or a file.
        source = source.detach()
    return fetch(backend, backend.to_device(source))


def copies_overtaken(backend: Watched, first: Tensor, second: Tensor) -> list[str]:
    """Overwrite each side straight after a copy, with nothing waited for between. Says what that wrongly changed."""
    raw, source = backend.raw, first.clone()
    backend.note("to_device", "to_host")
    on_device = raw.to_device(source)
    source.copy_(second)
    other = raw.to_device(source)
    fetched = raw.to_host(on_device)
    at_once = fetched.clone()
    findings = {
        "a copy to the device, when its source was overwritten": not same_bits(fetch(backend, on_device), first),
        "a copy to the host, which was read as soon as it returned": not same_bits(at_once, first),
    }
    on_device.copy_(other)
    latest = raw.to_host(on_device)
    findings["a copy to the host, which ran ahead of a write to its source"] = not same_bits(latest, second)
    findings["a copy to the host, when its source was overwritten or another made"] = not same_bits(fetched, first)
    latest.copy_(first)
    findings["a device tensor, when its host copy was overwritten"] = not same_bits(fetch(backend, on_device), second)
    return [what for what, wrong in findings.items() if wrong]
