"""`conformance run --ray`: the one-host run on every accelerator node of a Ray cluster, and one matrix of them all."""
