"""The references of sinks, soft caps and unequal head sizes against transformers' own attention."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from conformance.ops.attention import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32

pytestmark = pytest.mark.heavy("weights")


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt_oss", {"sinks": True}), ("gemma2", {"softcap": 5.0}), ("deepseek_v3", {"head": 192, "value": 128})],
)
def test_the_reference_is_the_familys_eager_attention(family, options):
    attend = import_module(f"transformers.models.{family}.modeling_{family}").eager_attention_forward
    call = inputs.dense(Draw(0, family), FP32, "peaked", 2, (4, 2), 9, 30, window=12, **options)
    behind = torch.arange(21, 30)[:, None] - torch.arange(30)
    mask = torch.where((behind >= 0) & (behind < 12), 0.0, -torch.inf)[None, None]
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=call.kwargs.get("sinks"))
    want, _ = attend(module, *call.args.values(), mask, scaling=call["scale"], softcap=options.get("softcap"))
    torch.testing.assert_close(call.expected().values().float(), want.transpose(1, 2), atol=1e-4, rtol=1e-4)
