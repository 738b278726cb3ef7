"""For the interpreter, what vLLM's launchers expect of a GPU: a card, and the compiled ops around the experts."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from backends.kernels import TorchKernels
from backends.kernels.moe import activated

#: The launchers choose some tiles by it, and refuse fp8 below 8.9.
CAPABILITY = 9, 0
ACTIVATIONS = {"gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}


def align(
    ids: Tensor,
    count: int,
    block: int,
    order: Tensor,
    owners: Tensor,
    total: Tensor,
    expert_map: Tensor | None,
    _: None,
) -> None:
    """Lists the choices by expert, each expert's padded to whole blocks, and each block's expert."""
    chosen = ids.flatten() if expert_map is None else expert_map[ids.flatten()]
    order.fill_(len(chosen))
    owners.fill_(-1)
    blocks = 0
    for expert in chosen[chosen >= 0].unique().tolist():
        for members in (chosen == expert).nonzero()[:, 0].split(block):
            start = blocks * block
            order[start : start + len(members)] = members
            owners[blocks] = expert
            blocks += 1
    total.fill_(blocks * block)


def add_up(parts: Tensor, out: Tensor, ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    if expert_map is not None:
        parts = parts.masked_fill(expert_map[ids][..., None] < 0, 0.0)
    out.copy_(parts.float().sum(1))


def activate(kernel: Any, gate: Any, out: Tensor, hidden: Tensor) -> None:
    name, config = ACTIVATIONS.get(gate.value, "silu"), kernel.activation_config
    out.copy_(activated(hidden.float(), name, config.clamp_limit, config.alpha, config.beta))


def quantize_tokens(x: Tensor, scale: None, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
    return TorchKernels().quantize(x, torch.float8_e4m3fn)


def activate_and_quantize(hidden: Tensor, group_size: int, quant_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return TorchKernels().quantize(activated(hidden.float(), "silu", None, 1.0, 0.0), quant_dtype, group=group_size)


@cache
def install() -> None:
    from vllm import triton_utils

    # With no GPU driver vLLM hands out placeholders, so this comes before any kernel is imported.
    triton_utils.triton, triton_utils.tl = triton, triton.language

    from vllm import _custom_ops as ops
    from vllm.platforms.interface import DeviceCapability

    from backends.triton import engine

    platform = engine.current_platform
    type(platform).get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(*CAPABILITY))
    torch.cuda.get_device_capability = lambda device=None: CAPABILITY
    # The config allows experts without a gate only on a GPU.
    engine.moe_config.current_platform = SimpleNamespace(is_cuda_alike=lambda: True, fp8_dtype=platform.fp8_dtype)
    ops.moe_align_block_size, ops.moe_sum = align, add_up
    ops.scaled_fp8_quant, ops.silu_and_mul_per_block_quant = quantize_tokens, activate_and_quantize
    engine.TritonExperts.activation = activate
