"""Reports cross from a worker to the controller as one pickle each.

xdist's own encoding walks every field in Python, three times a case, which costs as much as a small kernel's check.
"""

import pickle
from collections.abc import Generator
from typing import Any

import pytest

Serialized = dict[str, Any] | None


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable(config: pytest.Config) -> Generator[None, Serialized, Serialized]:
    data = yield
    return {"packed": pickle.dumps(data)} if data and hasattr(config, "workerinput") else data


@pytest.hookimpl(wrapper=True)
def pytest_report_from_serializable(data: dict[str, Any]) -> Generator[None, object, object]:
    if "packed" in data:
        data.update(pickle.loads(data.pop("packed")))
    return (yield)
