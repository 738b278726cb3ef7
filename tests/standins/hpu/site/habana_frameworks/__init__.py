"""A stand-in for Intel's Gaudi bridge, written from its documented behaviour. It computes on the host."""
