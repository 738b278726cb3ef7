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
        has_310p_kernel = self.is_310p and self.has_cann((9, 1)) and x.shape[1] % 32 == 0
        has_kernel = has_310p_kernel or self.has("npu_dynamic_quant")
        if not (is_per_token_int8 and x.dtype in HALF and x.numel() and has_kernel):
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
            raise Unsupported("the adapter gives npu_quant_matmul scales per token and per channel, not per block")
        if a.dtype != torch.int8 or out_dtype not in HALF:
            raise Unsupported("the adapter gives npu_quant_matmul int8 inputs and 16-bit results only")
        if not (a.numel() and b.numel()) or max(b.shape) > 65535:
            raise Unsupported("npu_quant_matmul takes no empty tensor, and K and N up to 65535")
        if not (self.is_a2_or_later or (self.is_310p and self.has_cann((9, 0)))):
            raise Unsupported("npu_quant_matmul with a scale for each token needs an A2, or a 310P and CANN 9.0")
        if self.tiles_weight(b):
            # Weights in NZ select another kernel. The 310P's reads them as [N, K].
            self.ran("copy the weight into NZ", fused=False)
            b = self.tiled(b.T).T if self.is_310p else self.tiled(b)
        # Without a scale for each token, torch-npu would cut the weight's scale to 10 bits.
        per_token = scale_a.flatten().expand(len(a)).contiguous()
        per_channel = scale_b.flatten().expand(b.shape[1]).contiguous()
        out: Tensor = self.fused(
            "npu_quant_matmul", a, b, per_channel, pertoken_scale=per_token, output_dtype=out_dtype
        )
        return out
