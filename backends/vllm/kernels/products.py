"""What the products and experts of the CPU and of CUDA share."""

from typing import Any

import torch
from torch import Tensor

from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.common import words

#: The limit, alpha and beta that are built into vLLM's activation `swigluoai`.
GPT_OSS = (7.0, 1.702, 1.0)
BLOCK = [128, 128]


def checkpoint_tensor(t: Tensor, **axes: int) -> Any:
    """A parameter `[N,...]` of vLLM's kind. Its constructor is left out, which asks for a process group."""
    from vllm.model_executor.parameter import BasevLLMParameter

    parameter = BasevLLMParameter.__new__(BasevLLMParameter, t.clone(memory_format=torch.contiguous_format))
    vars(parameter).update(output_dim=0, input_dim=1, **axes)
    return parameter


def int4_layer(dtype: torch.dtype, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> tuple[Any, Any]:
    """The kernel that the engine chooses for a compressed-tensors checkpoint, and the layer as it has loaded it."""
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig, choose_mp_linear_kernel
    from vllm.scalar_type import scalar_types

    require("vLLM's int4 checkpoint format", codes, multiple_of=8)
    shape = tuple(codes.T.shape)
    group = codes.shape[1] // scales.shape[1] if scales.shape[1] > 1 else -1  # -1 is a scale for each channel.
    kind = scalar_types.uint4b8 if zeros is None else scalar_types.uint4
    config = MPLinearLayerConfig(shape, shape, kind, dtype, group, zeros is not None)
    try:
        kernel = choose_mp_linear_kernel(config)(config, "weight", "scales", "zeros")
    except ValueError as reasons:
        raise Unsupported(" ".join(str(reasons).split())) from None
    layer: Any = torch.nn.Module()
    layer.weight = checkpoint_tensor(words(codes), packed_dim=1)
    layer.scales = checkpoint_tensor(scales)
    layer.bias = None
    if zeros is not None:
        layer.zeros = checkpoint_tensor(words(zeros.T).T, packed_dim=0)
    kernel.process_weights_after_loading(layer)
    return kernel, layer


def activation_name(activation: str, limit: float | None, alpha: float, beta: float) -> str | None:
    """vLLM's name, or None for a clamp that is not gpt-oss's."""
    if (limit, alpha, beta) == (None, 1, 0):
        return "relu2_no_mul" if activation == "relu2" else activation
    return "swigluoai" if (limit, alpha, beta) == GPT_OSS else None


def in_turns(t: Tensor | None) -> Any:
    """`[E,2I,...]` with the rows of gate and up alternating, as `swigluoai` reads them."""
    return None if t is None else t.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def local_choice(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels take no id of -1, so another rank's expert becomes the first, with no weight."""
    return weights.masked_fill(ids < 0, 0).contiguous(), ids.clamp(min=0).contiguous()
