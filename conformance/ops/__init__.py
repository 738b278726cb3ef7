"""The ops under test, one package to a family. docs/adding-an-op.md says what a package holds."""
