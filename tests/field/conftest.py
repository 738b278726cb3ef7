import pytest


@pytest.fixture(autouse=True)
def own_machine(cli, monkeypatch):
    """A ledger and simulated cards of this test's own, in this process and in the commands that it starts."""
    cli.env["CONFORMANCE_SIM"] = "cards=2"
    for name in ("CONFORMANCE_STATE_DIR", "CONFORMANCE_LEASE_DIR"):
        monkeypatch.setenv(name, cli.env[name])
