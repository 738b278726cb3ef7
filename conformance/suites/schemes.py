"""Cases whose rows name a scheme of quantization."""

from collections.abc import Iterable
from typing import Any

import pytest

from conformance.harness.catalogue import Group, Row, cases
from conformance.ops.formats.inputs import with_dtypes


def quantized(rows: Iterable[Row], *marks: pytest.MarkDecorator, **settings: Any) -> Group:
    """Like `cases`, but a card without the fp8 type that a scheme needs is not given its rows."""
    return cases(map(with_dtypes, rows), *marks, **settings)
