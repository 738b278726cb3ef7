import pytest

from tests.standins.hpu.server import build_guard


@pytest.fixture(scope="session")
def gaudi(tmp_path_factory):
    """Install a `Server`, and return the environment of a process on it."""
    guard = build_guard(tmp_path_factory.mktemp("guard"))
    return lambda server: server.install(tmp_path_factory.mktemp("gaudi"), guard)
