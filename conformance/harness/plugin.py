"""The pytest plugin that conftest.py loads: it reads the options and gives this process its role."""

from dataclasses import replace

import pytest

import markers
from backends.spec import DTYPES
from conformance.harness import catalogue, provenance
from conformance.harness.nursery import Nursery
from conformance.harness.options import Options, declare
from conformance.harness.runtime import HOST_ENVIRONMENT, die_with_parent
from conformance.harness.setting import Setting
from conformance.harness.survey import survey
from conformance.harness.verdict import HostFault
from conformance.models import source
from reports.outcome import UsageError
from reports.record import AREAS, DEPTHS

#: Set by `conformance run`, which has parsed the options itself and started the nursery early.
PRESET = pytest.StashKey[tuple[Options, Nursery]]()
SETTLED = pytest.StashKey[tuple[Setting, Nursery]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    # pytest-timeout, where it is installed, owns --timeout.
    declare(parser.getgroup("conformance").addoption, "--case-timeout")


def settle(config: pytest.Config) -> tuple[Setting, Nursery]:
    if SETTLED not in config.stash:
        options, nursery = config.stash.get(PRESET, None) or (Options.parse(config.option), Nursery())
        config.add_cleanup(nursery.close)
        try:
            provenance.refuse_used(options.out)
            options = replace(options, target=source.load(options.model, options.tp))
            sites = survey(nursery.scratch, options)
            setting = Setting(
                options, sites, nursery.scratch, provenance.stack_of(sites), sealed=PRESET in config.stash
            )
            if not config.option.collectonly:
                setting.directory = provenance.claim_directory(options.out, sites)
        except (UsageError, HostFault) as error:
            if PRESET in config.stash:
                raise
            raise pytest.UsageError(str(error)) from None
        config.stash[SETTLED] = setting, nursery
    return config.stash[SETTLED]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int:
    return 0 if config.option.collectonly else settle(config)[0].useful_workers


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, text in (markers.DESCRIPTIONS | catalogue.DESCRIPTIONS).items():
        config.addinivalue_line("markers", name + text)
    if config.option.help or config.option.markers or config.option.version:
        return
    if hasattr(config, "workerinput"):
        die_with_parent()
        setting = Setting.load(config.workerinput["conformance"])
    else:
        setting, nursery = settle(config)
        # The nursery has the user's own environment by now. Nothing else may load a vendor's plugin.
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        for name, value in HOST_ENVIRONMENT.items():
            patch.setenv(name, value)
        setting.workers = len(config.getoption("tx", None) or [None])
        setting.save()
        if setting.directory:
            from conformance.harness.controller import Controller

            config.pluginmanager.register(Controller(config, setting, nursery), "conformance-controller")
    device_types = {"cpu", "cuda", "hpu", "npu", "sim"} | {site.device_type for site in setting.sites} - {""}
    for name in (*AREAS, *DEPTHS, *sorted(DTYPES), *sorted(device_types)):
        config.addinivalue_line("markers", f"{name}: set on each case of this area, least depth, dtype or device type")
    if not config.pluginmanager.has_plugin("dsession"):
        from conformance.harness.worker import Worker

        config.pluginmanager.register(Worker(config, setting), "conformance-worker")
