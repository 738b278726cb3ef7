"""The pytest plugin that conftest.py loads: it reads the options and gives this process its role."""

from dataclasses import replace

import pytest

import markers
from backends.spec import DTYPES
from conformance.harness import packing
from conformance.harness.context import RunContext
from conformance.harness.controller import Controller
from conformance.harness.directory import refuse_used
from conformance.harness.errors import HostFault
from conformance.harness.options import Options, declare
from conformance.harness.runtime import HOST_ENVIRONMENT, die_with_parent, for_keeps
from conformance.harness.stack import stack_of
from conformance.harness.supervisor import Supervisor
from conformance.harness.survey import survey
from conformance.models import source
from reports.outcome import UsageError
from reports.record import AREAS, DEPTHS

#: Set by `conformance run`, which has parsed the options itself and started the supervisor early.
PRESET = pytest.StashKey[tuple[Options, Supervisor]]()
SETTLED = pytest.StashKey[RunContext]()
#: With any of these pytest runs no test, so there is no run to record.
LISTINGS = ("collectonly", "showfixtures", "show_fixtures_per_test", "setupplan", "help", "markers", "version")
DESCRIPTIONS = {"rule": "(id, op, *others): the rule that a test is for, and the backend methods that it tests"}


def pytest_addoption(parser: pytest.Parser) -> None:
    # pytest-timeout, where it is installed, owns --timeout.
    declare(parser.getgroup("conformance").addoption, "--case-timeout")


def only_lists(config: pytest.Config) -> bool:
    return any(getattr(config.option, name, False) for name in LISTINGS)


def settle(config: pytest.Config) -> RunContext:
    """What the run is to test. Anything that would stop it shows here, before it has a directory."""
    if SETTLED not in config.stash:
        if PRESET in config.stash:
            options, supervisor = config.stash[PRESET]
        else:
            options, supervisor = Options.parse(config.option), Supervisor()
        config.add_cleanup(supervisor.close)
        try:
            options.check()
            refuse_used(options.out)
            options = replace(options, targets=source.load_all(options.model, options.tp, options.expert_parallel))
            installations = survey(supervisor.scratch, options)
            context = RunContext(options, installations, supervisor.scratch, stack_of(installations))
            if not only_lists(config):
                config.pluginmanager.register(Controller(config, context, supervisor), "conformance-controller")
        except (UsageError, HostFault) as error:
            if PRESET in config.stash:
                raise
            raise pytest.UsageError(str(error)) from None
        config.stash[SETTLED] = context
    return config.stash[SETTLED]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int:
    return 0 if only_lists(config) else settle(config).useful_workers


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, text in (markers.DESCRIPTIONS | DESCRIPTIONS).items():
        config.addinivalue_line("markers", name + text)
    if config.option.help or config.option.markers or config.option.version:
        return
    config.pluginmanager.register(packing, "conformance-packing")
    if hasattr(config, "workerinput"):
        die_with_parent()
        context = RunContext.load(config.workerinput["conformance"])
    else:
        context = take_control(config)
    device_types = {"cpu", "cuda", "rocm", "hpu", "npu", "sim"}
    device_types |= {each.device_type for each in context.installations} - {""}
    for name in (*AREAS, *DEPTHS, *sorted(DTYPES), *sorted(device_types)):
        config.addinivalue_line("markers", f"{name}: set on each case of this area, least depth, dtype or device type")
    if not config.pluginmanager.has_plugin("dsession"):
        with for_keeps():
            from conformance.harness.collector import Collector
            from conformance.harness.worker import Worker

        config.pluginmanager.register(Collector(context), "conformance-collector")
        config.pluginmanager.register(Worker(config, context), "conformance-worker")


def take_control(config: pytest.Config) -> RunContext:
    context = settle(config)
    # The supervisor has the user's own environment by now. Nothing else may load a vendor's plugin.
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name, value in HOST_ENVIRONMENT.items():
        patch.setenv(name, value)
    context.workers = len(config.getoption("tx", None) or [None])
    context.save()
    return context
