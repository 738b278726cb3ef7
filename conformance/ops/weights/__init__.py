"""Dummy loading, and copies between host and device."""
