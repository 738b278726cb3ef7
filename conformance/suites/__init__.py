"""The parametrized pytest suites, one file per area."""
