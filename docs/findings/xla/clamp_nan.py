"""`clamp` turns NaN into a limit, so the clamped SwiGLU and the write to an fp8 cache lose it.

`range.nan`, degraded.
"""

import torch, torch_xla

print(torch.full((256,), torch.nan).to("xla").clamp(-7, 7).isnan().any().item())  # False, not True
