"""Allure results through allure-pytest, rewritten from the record's own rows just before they reach the disk."""

from pathlib import Path

import allure_commons
import pytest
from allure_commons.model2 import TestResult
from allure_pytest.listener import AllureListener

from reports import allure
from reports.record import Case, Stack


class Logger:
    def __init__(self, directory: Path, stack: Stack, rows: list[Case]) -> None:
        self.directory, self.stack, self.rows = directory, stack, rows

    @allure_commons.hookimpl  # type: ignore[untyped-decorator]
    def report_result(self, result: TestResult) -> None:
        # Rows without a result here, such as those that never ran, get one when the run ends.
        if self.rows:
            allure.describe(result, self.rows[0], self.stack)
            allure.write(result, self.directory)


def attach(config: pytest.Config, directory: Path, stack: Stack, rows: list[Case]) -> None:
    """`rows` holds those of the case that has just run."""
    plugins: list[object] = [Logger(directory / allure.RESULTS, stack, rows)]
    if not config.getoption("allure_report_dir", None):
        plugins.append(AllureListener(config))
        config.pluginmanager.register(plugins[-1], "conformance-allure")
    for plugin in plugins:
        allure_commons.plugin_manager.register(plugin)
        config.add_cleanup(lambda plugin=plugin: allure_commons.plugin_manager.unregister(plugin))  # type: ignore[misc]
