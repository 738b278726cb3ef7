"""Hardware-in-the-loop conformance suite for the accelerators that serve LLMs."""
