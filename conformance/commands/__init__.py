"""One module per subcommand of `conformance`."""
