"""The named assertions that the suites share."""
