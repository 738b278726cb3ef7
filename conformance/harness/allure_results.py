"""Have allure-pytest write, for each case that runs, a result that says what its row in the record says."""

from collections.abc import Callable
from functools import partial

import allure_commons
import pytest
from allure_commons.model2 import TestResult
from allure_pytest.listener import AllureListener

from conformance.harness.context import RunContext
from reports import allure
from reports.record import Case


def attach(config: pytest.Config, context: RunContext, row_in_hand: Callable[[], Case | None]) -> None:
    # With --alluredir, allure-pytest has registered its own listener and writer.
    has_alluredir = bool(config.getoption("allure_report_dir", None))
    plugins: list[object] = [Writer(context, row_in_hand, has_alluredir)]
    if not has_alluredir:
        listener = ResultsOnly(config)
        config.pluginmanager.register(listener, "conformance-allure")
        plugins.append(listener)
    for plugin in plugins:
        allure_commons.plugin_manager.register(plugin)
        config.add_cleanup(partial(allure_commons.plugin_manager.unregister, plugin))


class ResultsOnly(AllureListener):  # type: ignore[misc]
    """allure-pytest without its record of each fixture, which takes time and which a run does not write."""

    pytest_fixture_setup = pytest_fixture_post_finalizer = None

    def _update_fixtures_children(self, item: pytest.Item) -> None:
        pass


class Writer:
    def __init__(self, context: RunContext, row_in_hand: Callable[[], Case | None], has_alluredir: bool) -> None:
        self.context, self.row_in_hand, self.has_alluredir = context, row_in_hand, has_alluredir

    @allure_commons.hookimpl  # type: ignore[untyped-decorator]
    def report_result(self, result: TestResult) -> None:
        # Rows without a result here, such as those that never ran, get one when the run ends.
        if (row := self.row_in_hand()) and self.context.directory:
            allure.write(result, row, self.context.stack, self.context.directory / allure.RESULTS)
            if self.has_alluredir:
                allure.describe(result, row, self.context.stack)
