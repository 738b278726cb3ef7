"""What tests send to a device process. Each takes the backend first; none imports pytest or judges a value."""
