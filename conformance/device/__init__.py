"""What runs inside a device process: placing arguments, calling, and tracing."""
