import torch


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        return torch.ops.hpu.rms_norm(x, weight, eps)[0]
