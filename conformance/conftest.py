import pytest

from conformance import name_clash


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if clash := name_clash():
        raise pytest.UsageError(clash)
    from conformance.harness import plugin

    pluginmanager.register(plugin, "conformance")
