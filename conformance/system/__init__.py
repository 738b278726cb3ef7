"""Cards and processes: acquire, sharing, collectives and power."""
