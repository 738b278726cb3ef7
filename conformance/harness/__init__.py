"""The device process, leases, the journal and the pytest wiring."""
