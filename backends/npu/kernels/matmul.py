"""Quantizing to int8, and int8 products."""

import torch
from torch import Tensor

from backends.npu.kernels.common import HALF, NpuCommon
from backends.spec import Unsupported


class NpuMatmul(NpuCommon):
    def quantize(
        self, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        is_per_token_int8 = dtype == torch.int8 and group is None and not power_of_two
        if not (is_per_token_int8 and x.dtype in HALF and x.numel() and self.has("npu_dynamic_quant")):
            return super().quantize(x, dtype, group=group, power_of_two=power_of_two)
        codes, scales = self.fused("npu_dynamic_quant", x)
        return codes, scales[:, None]

    def scaled_matmul(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        *,
        out_dtype: torch.dtype,
        block: int | None = None,
    ) -> Tensor:
        if block is not None:
            raise Unsupported("npu_quant_matmul is documented for int8 scales per token and per channel, not per block")
        if a.dtype != torch.int8 or out_dtype not in HALF:
            raise Unsupported("npu_quant_matmul is documented for int8 inputs and 16-bit results only")
        if not (a.numel() and b.numel()) or max(b.shape) > 65535:
            raise Unsupported("npu_quant_matmul takes no empty tensor, and K and N up to 65535")
        if self.is_a2_or_later:
            scale, per_token = scale_b, scale_a.flatten().expand(len(a)).contiguous()
        elif self.is_310p and scale_a.numel() == 1:
            scale, per_token = scale_a * scale_b, None
        else:
            raise Unsupported("npu_quant_matmul needs an A2 or later, or a 310P and one scale for all tokens")
        out: Tensor = self.fused(
            "npu_quant_matmul", a, b, scale.flatten(), pertoken_scale=per_token, output_dtype=out_dtype
        )
        return out
