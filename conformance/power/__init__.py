"""The opt-in power area. Importing this package, or its ledger, does not import torch."""
