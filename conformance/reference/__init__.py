"""float64 CPU kernels, each beside its error bound. docs/bounds.md derives them."""
