"""Timings of each feature through each way in. `nox -s bench` prints the table of docs/benchmarks.md."""
