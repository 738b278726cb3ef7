"""torch's fused attention kernels, on CUDA and on ROCm: how one is chosen, and how each is called."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.kernels import TorchKernels
from backends.spec import Unsupported

FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
#: The flash kernel gained windows and block tables release by release.
FLASH_ARGUMENTS = {argument.name for argument in torch.ops.aten._flash_attention_forward.default._schema.arguments}
FLASH_PAGE = 256
MOST_SEQUENCES = 65535  #: They are an axis of each kernel's grid.
UNMASKED, BOTTOM_RIGHT = 0, 2  #: The efficient kernel's `custom_mask_type`.
BIAS_ALIGNMENT = 16  #: The rows of its bias start at multiples of so many elements.


def choose(kernels: Sequence[SDPBackend], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> SDPBackend:
    """The one of `kernels` that torch picks for this call; `Unsupported`, in torch's words, if all decline."""
    with warnings.catch_warnings(record=True) as said, sdpa_kernel(list(kernels)):
        warnings.simplefilter("always")
        try:
            return SDPBackend(torch._fused_sdp_choice(q, k, v, **options))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
    reasons = (str(warning.message).partition(" (Triggered internally")[0] for warning in said)
    # torch also accounts for the kernels that were switched off.
    reason = " ".join(text for text in reasons if "not used because" not in text and "runtime disabled" not in text)
    raise Unsupported(reason or "torch has no such attention kernel for this call")


def longest(totals: Tensor) -> int:
    return int(totals.diff().max())


def most_queries(totals: Tensor, tokens: int) -> int:
    """Flash's `max_q`, an upper bound. It takes 1 to mean that every sequence has a query."""
    most = longest(totals)
    if most == 1 and tokens < len(totals) - 1:
        return 2
    return most


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    totals: tuple[Tensor, Tensor] | tuple[None, None],
    lengths: tuple[int, int],
    scale: float,
    causal: bool,
    window: int | None,
    **paging: Tensor,
) -> tuple[Tensor, Tensor]:
    """The flash op itself, with the heads on the last axis but one. Its log-sum-exp has the tokens last."""
    band = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *totals, *lengths, 0.0, causal, False, scale=scale, **band, **paging
    )
    return out, log_sums


def empty_as_negative(log_sums: Tensor) -> Tensor:
    """FlashAttention's log-sum-exp is +inf for a query that sees no key, where the specification has -inf."""
    return log_sums.masked_fill(log_sums == torch.inf, -torch.inf)


def as_bias(visible: Tensor, q: Tensor) -> Tensor:
    """A mask as the efficient kernel takes it: added to the scores, in q's dtype, with aligned rows."""
    keys = visible.shape[3]
    bias = q.new_zeros(*visible.shape[:3], keys + -keys % BIAS_ALIGNMENT)[..., :keys]
    return bias.masked_fill_(~visible, -torch.inf).expand(*q.shape[:3], keys)


def in_parts(
    attend: Callable[..., Any],
    most: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    mask: Tensor | None,
    **options: Any,
) -> Any:
    """`attend` for `most` sequences at a time."""
    masks = None
    if mask is not None:
        missing_axes = (1,) * (4 - mask.dim())
        masks = mask.view(*missing_axes, *mask.shape).expand(len(q), -1, -1, -1)
    results = []
    for start in range(0, len(q), most):
        part = slice(start, start + most)
        seen = None if masks is None else masks[part]
        results.append(attend(q[part], k[part], v[part], scale, causal, window, seen, **options))
    if not options["lse"]:
        return torch.cat(results)
    outs, log_sums = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(log_sums)


class FusedAttention(TorchKernels):
    """The steps that are the same on CUDA and on ROCm."""

    def dense_flash(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None
    ) -> tuple[Tensor, Tensor]:
        self.ran("_flash_attention_forward", fused=True)
        lengths = q.shape[2], k.shape[2]
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out, log_sums = flash(q, k, v, (None, None), lengths, scale, causal, window)
        return out.transpose(1, 2), log_sums

    def finished(self, out: Tensor, log_sums: Tensor, sinks: Tensor | None, lse: bool) -> Any:
        """The result of a call, from a kernel's. Both layouts of `log_sums` have the heads on their second axis."""
        if sinks is not None:
            # No kernel of torch's takes sinks. One only lowers the share of the keys, which their log-sum-exp gives.
            self.ran("sigmoid, mul", fused=False)
            by_head = sinks if log_sums.dim() == 2 else sinks[:, None]
            share = torch.sigmoid(log_sums - by_head)
            out = (out * share[..., None]).to(out.dtype)
            log_sums = torch.logaddexp(log_sums, by_head)
        return (out, log_sums) if lse else out
