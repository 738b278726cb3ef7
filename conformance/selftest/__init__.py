"""Scoring the suite: the real cases, run against each specimen in `conformance.faults`."""
