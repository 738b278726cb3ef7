"""Turning a failing kernel case into a small folder that a vendor can run."""
