"""GELU is computed in bfloat16, where `1 + tanh` or `1 + erf` cancels for a negative gate.

`precision.float32`, degraded.
"""

import torch, torch_xla

x = torch.tensor([-3.5], dtype=torch.bfloat16)
print(torch.nn.functional.gelu(x.to("xla"), approximate="tanh").item())  # -0.0, not -0.0006
